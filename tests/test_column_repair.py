"""Repairing columns from a few gathered rows must agree with a pass over all of them."""

from dataclasses import replace

import numpy as np
import pytest

from cmdpfast import gallery
from cmdpfast._backends.cpu_backend import CpuBackend
from cmdpfast._certification.discounted import DiscountedCertifier
from cmdpfast._problem.standard_form import StandardForm
from cmdpfast._solvers.oracles import discounted


@pytest.mark.parametrize("sense", [1.0, -1.0])
def test_gathered_rows_repair_the_same_states_without_a_pass(sense, monkeypatch):
    form = replace(StandardForm.from_problem(gallery.garnet(8000, constraints=2)), sense=sense)
    backend = CpuBackend()
    oracle = discounted.DiscountedOracle(DiscountedCertifier(form, backend))
    weights = form.build_lagrangian_weights(np.array([0.3, 0.2]))
    dual_bound, (greedy, *_) = oracle.compute_dual_bound(weights, 1e-6, -np.inf)
    actions = greedy.actions.copy()
    actions[::50] = (actions[::50] + 1) % 8
    columns, initial_work = [greedy, replace(greedy, actions=actions, exact=False)], backend.work

    unchanged, repaired = oracle.repair_columns(columns, dual_bound, 0.3)
    assert backend.work == initial_work
    assert unchanged is greedy
    assert 0 < np.count_nonzero(repaired.actions != greedy.actions) < len(actions[::50])

    monkeypatch.setattr(discounted, "GATHER_CALL_COST", np.inf)
    expected = oracle.repair_columns(columns, dual_bound, 0.3)[1]
    assert backend.work > initial_work
    np.testing.assert_array_equal(repaired.actions, expected.actions)
