"""A sandwich whose intervals are refined on several threads, each with its own oracle."""

import math
from collections.abc import Callable
from functools import partial

from cmdpfast._api.frontiers.samplers import MultiplierSampler, Sample
from cmdpfast._api.frontiers.sandwich import Sandwich
from cmdpfast._backends.runtime import SolveContext
from cmdpfast._backends.worker_pool import Job, WorkerPool


class ConcurrentSandwich(Sandwich):
    """Intervals are assigned by their predicted sample counts, so timing affects no result."""

    def __init__(
        self, pool: WorkerPool, samplers: dict[SolveContext, MultiplierSampler], rtol: float
    ) -> None:
        self._pool, self._contexts, self._samplers = pool, list(samplers), list(samplers.values())
        super().__init__(self._samplers[0], rtol)

    def _run_on_workers[Result](self, jobs: list[Job[Result]]) -> list[Result]:
        return self._pool.run_jobs(list(zip(self._contexts, jobs, strict=False)))

    def _sample_endpoints(self) -> list[Sample]:
        first, second = self._samplers[:2]
        jobs: list[Job[list[Sample]]] = [
            lambda _: first.sample_loose_endpoints(),
            lambda _: [second.sample_tight_endpoint()],
        ]
        loose, tight = self._run_on_workers(jobs)
        return tight + loose

    def _narrow_endpoints(self) -> None:
        """Each worker continues at the end that it has sampled."""
        loose, tight = self._create_part(0, list(self.samples)), self._create_part(1, self.samples)

        def estimate_value_range(_context: SolveContext) -> list[Sample]:
            tight._estimate_value_range(0)
            tight._estimate_value_range(-1)
            return []

        near_peak, _ = self._run_on_workers(
            [lambda _: loose._sample_near_peak(), estimate_value_range]
        )
        self.samples[-1:-1], self._value_range = near_peak, tight._value_range

    def _create_part(self, worker: int, samples: list[Sample]) -> Sandwich:
        """A serial sandwich that inserts the samples of `worker` into `samples`."""
        part = Sandwich(self._samplers[worker], self._rtol)
        part.samples = samples
        part._value_range, part._budget_range = self._value_range, self._budget_range
        return part

    def _refine_intervals(self, max_gap: float, should_stop: Callable[[], bool]) -> None:
        gaps = [self._compute_open_gap(k, max_gap) for k in range(len(self.samples) - 1)]
        loads, assignments = [0.0] * len(self._samplers), [list[int]() for _ in self._samplers]
        for k in sorted(range(len(gaps)), key=gaps.__getitem__, reverse=True):
            worker = loads.index(min(loads))
            loads[worker] += math.sqrt(gaps[k])
            assignments[worker].append(k)
        intervals = [self.samples[k : k + 2] for k in range(len(gaps))]

        def refine_assigned(worker: int, _context: SolveContext) -> None:
            for k in sorted(assignments[worker], reverse=True):
                self._create_part(worker, intervals[k])._refine_intervals(max_gap, should_stop)

        try:
            self._run_on_workers([partial(refine_assigned, k) for k in range(len(loads))])
        finally:  # a timeout keeps the samples so far
            self.samples[1:] = [sample for interval in intervals for sample in interval[1:]]
