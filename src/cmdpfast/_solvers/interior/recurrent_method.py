"""Extracts policies from an interior point under `Average`, on a model with one end component.

A stationary policy reproduces an occupancy only if the flow equations hold to a small fraction of
the least flow between its metastable sets. So the point is always projected, and
sets that exchange too little flow even then get policies of their own.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from cmdpfast._certification.average import AverageCertifier
from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._solvers.interior.interior_point import Rounding
from cmdpfast._solvers.interior.metastable_sets import MetastableSets, find_cores
from cmdpfast._solvers.interior.occupancy_method import OccupancyMethod
from cmdpfast._solvers.interior.standard_lp import StandardLp
from cmdpfast._solvers.oracles.base import CandidatePolicy, LpOracle

METASTABLE_FLOW = 1e-6  # an occupancy that larger flows connect needs no special treatment

ATTEMPTS = (
    (1e-2, (1e-7, 1e-9, 1e-12)),
    (math.inf, (1e-7, 1e-9, 1e-12)),
    (1e-2, (1e-8, 1e-10, 1e-6)),
    (math.inf, (1e-8, 1e-10, 1e-14)),
)
"""For successive certifications: the relative reduced cost above which actions are removed, and the
flows below which sets are separated, tried in turn. A cut must be small against both the allowed
gap and the flows that remain, and which cut is depends on the model."""


def create_occupancy_method(oracle: LpOracle, lp: StandardLp) -> OccupancyMethod:
    certifier = oracle.certifier
    if isinstance(certifier, AverageCertifier) and certifier.components.count == 1:
        return RecurrentMethod(oracle, certifier, lp)
    return OccupancyMethod(oracle, lp)


class RecurrentMethod(OccupancyMethod):
    def __init__(self, oracle: LpOracle, certifier: AverageCertifier, lp: StandardLp) -> None:
        super().__init__(oracle, lp)
        self._certifier, self._rows = certifier, np.flatnonzero(certifier.components.rows)

    def _to_pair_occupancy(self, x: FloatArray) -> FloatArray:
        occupancy = np.zeros(self._certifier.layout.row_count)
        occupancy[self._rows] = self._lp.extract_occupancy(x)
        return occupancy

    def iter_roundings(self, reward_scale: float, attempt: int) -> Iterator[Rounding]:
        dynamics = self._certifier.dynamics
        if find_cores(dynamics, self._to_pair_occupancy(self.point.x), METASTABLE_FLOW).max() < 1:
            yield from super().iter_roundings(reward_scale, attempt)
            if not attempt:
                return
        ratio, link_flows = ATTEMPTS[attempt % len(ATTEMPTS)]
        x = self._remove_unlikely_actions(self.point.z > ratio * reward_scale)
        occupancy, tried_counts = self._to_pair_occupancy(x), {0}
        for link_flow in link_flows:
            cores = find_cores(dynamics, occupancy, link_flow)
            if (count := int(cores.max()) + 1) not in tried_counts:
                tried_counts.add(count)
                sets = MetastableSets(self._certifier, occupancy, cores)
                yield Rounding(x, partial(self._build_mixture, sets))

    def _build_mixture(self, sets: MetastableSets, x: FloatArray) -> CandidatePolicy:
        return CandidatePolicy(sets.build_policy(self._to_pair_occupancy(x)))

    def _remove_unlikely_actions(self, is_removed: BoolArray) -> FloatArray:
        """Remove actions, except each state's likeliest, and restore the equations."""
        likeliest = self._certifier.layout.argmax_by_state(self._to_pair_occupancy(self.point.x))
        is_removable = np.pad(
            ~np.isin(self._rows, likeliest), (0, len(is_removed) - len(self._rows))
        )
        return self._project_point(np.where(is_removed & is_removable, 0.0, self.point.x))
