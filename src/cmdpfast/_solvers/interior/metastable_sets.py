"""Realises a long-run occupancy that lies on several metastable sets as a mixture of policies.

Limits on many regions divide the optimal occupancy among sets that exchange almost no flow. A
stationary policy would divide its time by the ratios of those flows, which are rounding noise. So
each set gets a policy that follows the occupancy inside it, and leads to it from elsewhere.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components, dijkstra

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._certification.average import AverageCertifier
from cmdpfast._core.array_types import BoolArray, FloatArray, IndexArray
from cmdpfast._core.tolerances import EPSILON
from cmdpfast._policies.policy import MixedPolicy, Policy

MIN_MASS_RATIO = 1e3  # a core's mass exceeds this multiple of the least flow within it
MIN_FLOW = 1e-14  # a smaller flow is rounding noise


def find_cores(dynamics: Dynamics, occupancy: FloatArray, min_flow: float) -> IndexArray:
    """(states,) Labels from 0 of the cores that flows above `min_flow` connect; else -1."""
    labels = _label_components(_compute_flows(dynamics, occupancy) > min_flow)
    masses = np.bincount(labels, dynamics.sum_by_state(occupancy))
    has_min_mass = masses > MIN_MASS_RATIO * min_flow
    return np.where(has_min_mass, has_min_mass.cumsum() - 1, -1).astype(np.int32)[labels]


class MetastableSets:
    """A partition of the states around `cores`, which stays fixed as the occupancy is refined."""

    def __init__(
        self, certifier: AverageCertifier, occupancy: FloatArray, cores: IndexArray
    ) -> None:
        self._certifier, dynamics = certifier, certifier.dynamics
        flows = _compute_flows(dynamics, occupancy)
        flows = flows * (flows > MIN_FLOW)
        self._basins, edges = _find_basins(flows, cores), flows.tocoo()
        edges.data = edges.data * (self._basins[edges.row] == self._basins[edges.col])
        labels = _label_components(edges.tocsr() > 0)
        self._sets: list[tuple[BoolArray, IndexArray]] = []
        """Each set's states, and the rows that lead to it from the others."""
        for core in range(cores.max() + 1):
            certifier.backend.check_interrupt()
            is_inside = labels == labels[(cores == core).argmax()]
            self._sets.append((is_inside, dynamics.compute_attractor(is_inside)[1][~is_inside]))
        self._min_occupancy = EPSILON * occupancy  # so that no state is left without an action

    def build_policy(self, occupancy: FloatArray) -> Policy | MixedPolicy:
        dynamics, model = self._certifier.dynamics, self._certifier.form.model
        occupancy = np.maximum(occupancy, self._min_occupancy)
        state_occupancy, policies = dynamics.sum_by_state(occupancy), []
        probabilities = occupancy / state_occupancy[dynamics.row_to_state]
        for is_inside, access_rows in self._sets:
            rows = np.where(is_inside[dynamics.row_to_state], probabilities, 0.0)
            rows[access_rows] = 1
            policies.append(Policy._from_rows(model, rows))
        masses = np.bincount(self._basins + 1, state_occupancy)[1:]
        return policies[0] if len(policies) == 1 else MixedPolicy(masses / masses.sum(), policies)


def _compute_flows(dynamics: Dynamics, occupancy: FloatArray) -> sp.csr_array:
    """(states, states) The flow per step of a (rows,) `occupancy`."""
    arrays = occupancy, np.arange(dynamics.row_count), dynamics.state_ptr
    return sp.csr_array(arrays) @ dynamics.matrix


def _label_components(graph: sp.csr_array) -> IndexArray:
    labels: IndexArray = connected_components(graph, connection="strong")[1]
    return labels


def _find_basins(flows: sp.csr_array, cores: IndexArray) -> IndexArray:
    """(states,) The core to which each state's likeliest path leads, or -1 as in `cores`."""
    probabilities = flows.data / flows.sum(axis=1).repeat(np.diff(flows.indptr))
    lengths = sp.csr_array(
        (EPSILON - np.log(probabilities.clip(max=1)), flows.indices, flows.indptr), flows.shape
    )
    core_states = np.flatnonzero(cores >= 0)
    sources = dijkstra(lengths.T, indices=core_states, return_predecessors=True, min_only=True)[2]
    return np.where(sources >= 0, cores[sources.clip(0)], -1)
