"""Split a block's policy, returns and occupancy by model."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap

import numpy as np

from cmdpfast._backends.cpu import SparsePolicy
from cmdpfast._backends.protocols import Backend
from cmdpfast._backends.step_blocks import split_steps
from cmdpfast._certification.dispatch import create_certifier
from cmdpfast._certification.finite_horizon import FiniteHorizonCertifier
from cmdpfast._core.array_types import FloatArray, Int64Array
from cmdpfast._core.array_validation import compute_offsets
from cmdpfast._coupled.certifier import CoupledPolicy
from cmdpfast._coupled.model_block import ModelBlock
from cmdpfast._coupled.problem import Coupled
from cmdpfast._model.model import Model
from cmdpfast._policies.policy import BasePolicy, MixedPolicy, Policy, TimedPolicy, TwoPhasePolicy


def iter_model_policies(problem: Coupled, policy: CoupledPolicy) -> Iterator[BasePolicy]:
    for members, part in zip(policy.members, policy.parts, strict=True):
        yield from _split_policy(part, problem.models[members.start : members.stop])


def _split_policy(policy: BasePolicy, models: Sequence[Model]) -> Iterator[BasePolicy]:
    offsets = compute_offsets(np.array([model.n_states for model in models]))
    states = starmap(slice, pairwise(offsets))
    rows = starmap(slice, pairwise(policy.model._dynamics.state_ptr[offsets].tolist()))
    if isinstance(policy, MixedPolicy):
        parts = [_split_policy(component, models) for component in policy.components]
        for components in zip(*parts, strict=True):
            yield MixedPolicy(policy.weights, components)
    elif isinstance(policy, TwoPhasePolicy):
        phases = [_split_stationary_policy(phase, models) for phase in (policy._first, policy.then)]
        for span, first, then in zip(states, *phases, strict=True):
            yield TwoPhasePolicy(first.model, first.probabilities, policy.switch[span], then)
    elif isinstance(policy, TimedPolicy):
        table = policy._rows.tocsc()
        for model, span in zip(models, rows, strict=True):
            yield TimedPolicy._from_rows(model, table[:, span].tocsr())
    else:
        assert isinstance(policy, Policy)
        yield from _split_stationary_policy(policy, models)


def _split_stationary_policy(policy: Policy, models: Sequence[Model]) -> Iterator[Policy]:
    states, choices = slice(0, 0), policy._choices
    assert choices.rows is not None
    for model in models:
        states = slice(states.stop, states.stop + model.n_states)
        first_row = int(policy.model._dynamics.state_ptr[states.start])
        if choices.ptr is None or choices.probabilities is None:
            part = SparsePolicy(choices.rows[states] - first_row)
        else:
            ptr = choices.ptr[states.start : states.stop + 1]
            used = slice(ptr[0], ptr[-1])
            probabilities = choices.probabilities[used].copy()
            part = SparsePolicy(choices.rows[used] - first_row, ptr - ptr[0], probabilities)
        yield Policy._from_choices(model, part)


def compute_returns(block: ModelBlock, backend: Backend, policy: BasePolicy) -> FloatArray:
    """(models, terms) The returns of one copy of each model, in a block with unit counts."""
    certifier = create_certifier(block.form, backend)
    if isinstance(certifier, FiniteHorizonCertifier):
        return block.total_count * _sum_over_steps(certifier, policy, block.state_offsets[:-1])
    occupancy, first_rows = _compute_block_occupancy(block, backend, policy), block.row_offsets[:-1]
    # Under `Total`, a row with a zero coefficient may have infinite occupancy.
    by_row = (np.where(t.coefficients, occupancy * t.coefficients, 0) for t in block.form.terms)
    return np.column_stack([np.add.reduceat(returns, first_rows) for returns in by_row])


def _sum_over_steps(
    certifier: FiniteHorizonCertifier, policy: BasePolicy, first_states: Int64Array
) -> FloatArray:
    returns = np.zeros((len(first_states), len(certifier.form.terms)))
    schedule, final_mass = certifier._build_schedule(policy), certifier.form.model.initial
    single_steps = split_steps(certifier.layout, certifier.steps, 1)
    for step, distribution in enumerate(certifier.iter_distributions(schedule, single_steps)):
        _, choices, mass, final_mass = distribution
        assert choices.ptr is not None
        assert choices.probabilities is not None
        occupancy = mass.repeat(np.diff(choices.ptr)) * choices.probabilities
        by_row = [occupancy * signal[choices.rows] for signal in certifier.get_signals(step).arrays]
        by_model = np.add.reduceat(by_row, choices.ptr[first_states], axis=1)
        returns += by_model[certifier.term_to_signal].T * certifier.step_weights[:, step]
    for k, term in enumerate(certifier.form.terms):
        if term.final is not None:
            final_returns = np.add.reduceat(final_mass * term.final, first_states)
            returns[:, k] += certifier.step_weights[k, -1] * final_returns
    return returns


def compute_occupancy(block: ModelBlock, backend: Backend, policy: BasePolicy) -> list[FloatArray]:
    """(..., rows) The occupancy of each model, in a block with unit counts."""
    occupancy = _compute_block_occupancy(block, backend, policy)
    return np.split(occupancy, block.row_offsets[1:-1], axis=-1)


def _compute_block_occupancy(block: ModelBlock, backend: Backend, policy: BasePolicy) -> FloatArray:
    evaluation = create_certifier(block.form, backend).evaluate_policy(policy)
    if not evaluation.expectations.accurate:
        raise ArithmeticError(f"policy evaluation is ill-conditioned under {block.form.criterion}")
    return block.total_count * evaluation.occupancy()
