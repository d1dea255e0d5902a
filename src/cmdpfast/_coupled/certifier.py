"""Returns and bounds of a coupled problem, as weighted sums of the block certifiers' results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from cmdpfast._backends.protocols import Backend
from cmdpfast._certification.base import EvaluatedReturns, mix_expectations
from cmdpfast._certification.certificate import Certificate, DualBound
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.deadline import Deadline
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._coupled.dispatcher import Dispatcher
from cmdpfast._coupled.model_block import ModelBlock, build_block
from cmdpfast._coupled.problem import Coupled
from cmdpfast._policies.policy import BasePolicy
from cmdpfast._problem.standard_form import ExpectedReturns, LagrangianForm

MAX_ROUNDING_OPERATIONS = 8
"""Bounds the number of roundings between a block's dual value and its term in the total."""


@dataclass(frozen=True, eq=False)
class CoupledCertificate(Certificate):
    """One certificate for each block, all at the same weights.

    Attributes
    ----------
    members : tuple of range
        The indices of each block's models.
    parts : tuple of Certificate
        Their arrays run over the states of those models in turn, and are for one copy of each.
    """

    members: tuple[range, ...] = field(default=(), repr=False)
    parts: tuple[Certificate, ...] = field(default=(), repr=False)


@dataclass(frozen=True, eq=False)
class CoupledPolicy:
    """A policy on each block."""

    members: tuple[range, ...]
    parts: tuple[BasePolicy, ...]


@dataclass(frozen=True, eq=False)
class CoupledEvaluation(EvaluatedReturns):
    parts: Sequence[EvaluatedReturns]


class CoupledForm(LagrangianForm):
    def __init__(self, problem: Coupled, blocks: Sequence[ModelBlock]) -> None:
        self.sense = blocks[0].form.sense
        self.lower = np.array([constraint.lower for constraint in problem.subject_to])
        self.upper = np.array([constraint.upper for constraint in problem.subject_to])
        maxima = [block.total_count * block.form.max_abs_coefficients for block in blocks]
        minima = [block.total_count * block.form.min_nonzero_coefficient for block in blocks]
        self._maxima: FloatArray = np.sum(maxima, axis=0)
        self._minimum = min(filter(None, minima), default=0.0)

    @property
    def max_abs_coefficients(self) -> FloatArray:
        return self._maxima

    @property
    def min_nonzero_coefficient(self) -> float:
        return self._minimum


class CoupledCertifier:
    def __init__(self, problem: Coupled, members: Sequence[range], dispatcher: Dispatcher) -> None:
        self.problem, self.members, self.dispatcher = problem, tuple(members), dispatcher
        with dispatcher.context.use_deadline(Deadline()):  # even an empty result needs the blocks
            self.blocks = dispatcher.map_blocks(partial(build_block, problem), members)
        self.total_counts = np.array([block.total_count for block in self.blocks])
        self.form = CoupledForm(problem, self.blocks)

    def combine_returns(self, parts: Sequence[ExpectedReturns]) -> ExpectedReturns:
        total = mix_expectations(list(zip(self.total_counts.tolist(), parts, strict=True)))
        return replace(total, steps=total.steps / self.total_counts.sum())

    def combine_policies(
        self, parts: Sequence[tuple[BasePolicy, EvaluatedReturns]]
    ) -> tuple[CoupledPolicy, CoupledEvaluation]:
        policies, evaluations = zip(*parts, strict=True)
        expectations = self.combine_returns([part.expectations for part in evaluations])
        return CoupledPolicy(self.members, policies), CoupledEvaluation(expectations, evaluations)

    def combine_certificates(self, weights: FloatArray, *parts: Certificate) -> CoupledCertificate:
        """Only `Total` has exclusions and rays, and it has a single block."""
        first, parts = parts[0], tuple(replace(part, weights=weights) for part in parts)
        rays = first.exclusions, first.entry, first.loop
        return CoupledCertificate(weights, None, None, *rays, self.members, parts)

    def combine_bounds(self, weights: FloatArray, bounds: Sequence[float]) -> float:
        """The weighted sum of the blocks' bounds, rounded up."""
        parts = self.total_counts * bounds
        if not np.isfinite(parts).all():
            return -math.inf if parts.max() == -math.inf else math.inf
        magnitude = np.abs(parts).sum() + np.abs(self.form.compute_weighted_limits(weights)).sum()
        return math.fsum(parts) + MAX_ROUNDING_OPERATIONS * EPSILON * float(magnitude)

    def build_infinite_bound(self) -> DualBound:
        weights = self.form.build_objective_weights()
        parts = [Certificate(weights)] * len(self.blocks)
        return DualBound(self.combine_certificates(weights, *parts), math.inf)

    def build_dual_bound(self, weights: FloatArray, parts: Sequence[Certificate]) -> DualBound:
        def compute_block_bound(block: ModelBlock, backend: Backend, part: Certificate) -> float:
            return create_certifier(block.form, backend).compute_bound(part)

        certificate, dispatcher = self.combine_certificates(weights, *parts), self.dispatcher
        arguments = self.blocks, dispatcher.backends, certificate.parts
        bounds = dispatcher.map_blocks(compute_block_bound, *arguments)
        return DualBound(certificate, self.combine_bounds(weights, bounds))
