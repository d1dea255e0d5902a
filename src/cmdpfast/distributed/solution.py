"""What `distributed.solve` returns, and the assembly of a global solution from its parts."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from cmdpfast._backends.dynamics import Dynamics
from cmdpfast._core.array_types import FloatArray
from cmdpfast._core.scalar_validation import validate_count
from cmdpfast._model.model import Model
from cmdpfast._model.signals import RowSignal
from cmdpfast._policies.policy import BasePolicy, Policy, TimedPolicy
from cmdpfast._problem.criteria import get_final, map_final
from cmdpfast._problem.problem import Problem
from cmdpfast._results.evaluation import EvaluatedPolicy
from cmdpfast._results.solution import Solution
from cmdpfast._transforms.concatenation import concatenate_coefficients, concatenate_dynamics
from cmdpfast.distributed._backend import MpiBackend
from cmdpfast.distributed._halo import Halo
from cmdpfast.distributed._ranks import Traffic
from cmdpfast.distributed.problem import SplitProblem


class SplitSolution:
    """A solution whose policy and certificate are spread over the ranks, as the model is.

    Attributes
    ----------
    problem : SplitProblem
    status, value, bound, gap, rtol, achieved, multipliers, rounds, work
        As in `Solution`, and the same on every rank.
    termination_reason : TerminationReason
        "converged", or why the status is "stopped": "stalled" if a linear system was too large for
        rank 0 and its iteration across the ranks failed.
    conflict : Conflict or None
        The cause of infeasibility. Its policy and relaxations are available only after `gather`.
    values : (local states,) ndarray or None
        This rank's part of the certificate's values.
    traffic : Traffic
        What this rank sent.
    """

    def __init__(self, problem: SplitProblem, local: Solution, traffic: Traffic) -> None:
        self.problem, self._local_solution, self.traffic = problem, local, traffic
        self.status, self.termination_reason = local.status, local.termination_reason
        self.value, self.bound = local.value, local.bound
        self.gap, self.rtol = local.gap, local.rtol
        self.achieved, self.multipliers = local.achieved, local.multipliers
        self.rounds, self.work = local.rounds, local.work
        self.values = local.certificate.values
        # The conflict has no problem, since a relaxation would be solved on this rank alone.
        self.conflict = local.conflict and replace(
            local.conflict, policy=None, _problem=None, _is_policy_least=False
        )

    @property
    def probabilities(self) -> FloatArray:
        """(local pairs,) or (steps, local pairs) Each pair's action probability.

        Raises `NoPolicyError` if there is no feasible policy.
        """
        policy = self._local_solution.policy
        assert isinstance(policy, Policy | TimedPolicy)
        return policy.probabilities

    def occupancy(self) -> FloatArray:
        """(local pairs,) or (steps, local pairs) Each pair's occupancy. Collective."""
        local, halo = self._local_solution, self.problem.block._halo
        if local._occupancy is not None:
            return local.occupancy
        policy = local.policy

        def compute_occupancy(_: object) -> FloatArray:
            with closing(MpiBackend(halo, 1)) as backend:
                evaluated = EvaluatedPolicy.from_policy(local.problem, policy, backend)
                return evaluated.compute_occupancy()

        return halo.ranks.run_collective(compute_occupancy)

    def gather(self, root: int = 0) -> Solution | None:
        """The whole problem's ordinary solution on rank `root`, and None elsewhere. Collective.

        The whole model must fit on that rank. Its pairs come in the order of the ranks, unless the
        problem was made by `split`: then the solution is of the problem that was given.
        """
        halo, global_problem = self.problem.block._halo, self.problem._global_problem
        local, ranks = self._local_solution, halo.ranks

        def gather_solution(_: object) -> Solution | None:
            if validate_count(root, "root", 0) >= ranks.size:
                raise ValueError(f"root must be a rank from 0 to {ranks.size - 1}, not {root}")
            ranks.check_consistent("root", str(root))
            shard = _Shard.from_solution(local, halo, with_model=global_problem is None)
            shards = ranks.gather_objects(shard, root)
            return None if shards is None else _assemble_solution(local, shards, global_problem)

        return ranks.run_collective(gather_solution)

    def _build_claims(self) -> Solution:
        """This rank's solution, with the attributes at their current values."""
        names = "status", "value", "bound", "rtol", "achieved", "multipliers", "rounds", "work"
        local_solution, conflict = self._local_solution, self.conflict and replace(self.conflict)
        claims: dict[str, Any] = {name: getattr(self, name) for name in names}
        certificate = replace(local_solution.certificate, values=self.values)
        return replace(local_solution, certificate=certificate, conflict=conflict, **claims)

    def __repr__(self) -> str:
        return repr(self._local_solution).replace("Solution", "SplitSolution")

    def __str__(self) -> str:
        return str(self._build_claims())  # whose conflict has no policy to evaluate on one block


@dataclass(frozen=True, eq=False)
class _Shard:
    """One rank's part of a solution, as sent to the root."""

    values: FloatArray | None
    policy: Any  # by row: the feasible one, or else the least violating
    model: Model | None  # its successors are global state indices
    final: dict[str, FloatArray]

    @classmethod
    def from_solution(cls, local: Solution, halo: Halo, with_model: bool) -> _Shard:
        policy = local._policy if local.conflict is None else local.conflict.policy
        assert isinstance(policy, Policy | TimedPolicy | None)
        model, final = None, dict[str, FloatArray]()
        if with_model:
            block = local.problem.model._dynamics
            successors = halo.to_global_indices(block.successors)
            dynamics = Dynamics(block.state_ptr, block.row_ptr, successors, block.probabilities)
            model = replace(local.problem.model, _dynamics=dynamics)
            final = dict(get_final(local.problem.criterion))
        return cls(local.certificate.values, policy and policy._rows, model, final)


def _assemble_solution(local: Solution, shards: list[_Shard], problem: Problem | None) -> Solution:
    """The global solution. Without a global `problem`, the shards must have their models."""
    if problem is None:
        finals = {name: np.hstack([s.final[name] for s in shards]) for name in shards[0].final}
        criterion = map_final(local.problem.criterion, lambda name, _: finals[name])
        model = _assemble_model([shard.model for shard in shards if shard.model is not None])
        problem = replace(local.problem, model=model, criterion=criterion)
    policy = _assemble_policy(problem.model, [shard.policy for shard in shards])
    values = [shard.values for shard in shards if shard.values is not None]
    certificate = replace(local.certificate, values=np.concatenate(values) if values else None)
    conflict = local.conflict and replace(local.conflict, policy=policy, _problem=problem)
    solution = replace(local, problem=problem, certificate=certificate, conflict=conflict)
    return replace(solution, _policy=local._policy and policy, _occupancy=None)


def _assemble_policy(model: Model, parts: list[Any]) -> BasePolicy | None:
    if parts[0] is None:
        return None
    if isinstance(parts[0], np.ndarray):
        return Policy._from_rows(model, np.concatenate(parts))
    return TimedPolicy._from_rows(model, sp.hstack(parts, format="csr"))


def _assemble_model(parts: list[Model]) -> Model:
    dynamics = concatenate_dynamics([part._dynamics for part in parts], renumber=False)
    signals = {name: _assemble_signal(name, parts) for name in parts[0]._signals}
    initial, terminal = [part.initial for part in parts], [part.terminal for part in parts]
    model = Model._from_dynamics(dynamics, signals, np.hstack(initial), np.hstack(terminal))
    states, pairs, first_state, first_pair = [], [], 0, 0
    for part in parts:
        states.append(first_state + part.state)
        pairs.append(part._to_rows(first_pair + np.arange(part.n_pairs), -1))
        first_state, first_pair = first_state + part.n_states, first_pair + part.n_pairs
    pair_of_row = np.hstack(pairs) if any(p._pair_of_row is not None for p in parts) else None
    action = np.concatenate([part.action for part in parts if part.n_pairs] or [parts[0].action])
    return replace(model, _given=(np.hstack(states), action), _pair_of_row=pair_of_row)


def _assemble_signal(name: str, parts: list[Model]) -> RowSignal:
    """A signal may depend on the outcome, or on the step, on only some ranks."""
    signals = [part._signals[name] for part in parts]
    expected = concatenate_coefficients([signal.expected for signal in signals])
    if all(signal.outcomes is None for signal in signals):
        return RowSignal(expected)
    outcomes = [
        s.expected.repeat(np.diff(part._dynamics.row_ptr), -1) if s.outcomes is None else s.outcomes
        for s, part in zip(signals, parts, strict=True)
    ]
    return RowSignal(expected, concatenate_coefficients(outcomes))
