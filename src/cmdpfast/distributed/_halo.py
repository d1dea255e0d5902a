"""The exchange of boundary values between the ranks' blocks.

A *ghost* is a state of another rank that a local row leads to, and the *border* is the local states
that are ghosts on other ranks. A block numbers its local states from 0 and its ghosts after them.
The solvers' vectors cover only local states; the C kernels see ghosts as states with no rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cmdpfast._backends.dynamics import Communicator, Dynamics
from cmdpfast._core.array_types import AnyArray, FloatArray, IndexArray
from cmdpfast.distributed._ranks import RankGroup


def renumber_successors(successors: AnyArray, states: range) -> tuple[IndexArray, IndexArray]:
    """Map global state indices to local ones; also return the sorted global ghost indices."""
    local_indices = successors.astype(np.int32)
    outside = (local_indices < states.start) | (local_indices >= states.stop)
    ghosts, ghost_indices = np.unique(local_indices[outside], return_inverse=True)
    local_indices -= states.start
    local_indices[outside] = len(states) + ghost_indices
    return local_indices, ghosts


class Halo(Communicator):
    """The exchange of boundary values, and the reductions over states."""

    def __init__(self, ranks: RankGroup, states: range, ghosts: IndexArray) -> None:
        self.ranks, self.states, self.ghosts = ranks, states, ghosts
        stops = ranks.allgather_numbers([states.stop])[:, 0]
        self._ghost_counts = np.diff(ghosts.searchsorted(stops), prepend=0)
        self._border_counts, ones = np.empty_like(self._ghost_counts), np.ones(ranks.size, int)
        ranks.exchange_arrays((self._ghost_counts, ones), (self._border_counts, ones))
        border = np.empty(self._border_counts.sum(), np.int32)
        ranks.exchange_arrays((ghosts, self._ghost_counts), (border, self._border_counts))
        self.border_states: IndexArray = border - states.start
        self.border_buffer: FloatArray = np.empty(len(self.border_states))
        self.ghost_buffer: FloatArray = np.empty(len(ghosts))

    def reduce_sum[Amount: (float, FloatArray)](self, part: Amount) -> Amount:
        # Extended precision keeps the rounding from growing with the number of ranks.
        parts = self.ranks.allgather_numbers(np.atleast_1d(part))
        total: FloatArray = parts.sum(axis=0, dtype=np.longdouble).astype(float)
        return total if isinstance(part, np.ndarray) else float(total[0])

    def reduce_max[Amount: (float, FloatArray)](self, part: Amount) -> Amount:
        maximum: FloatArray = self.ranks.allgather_numbers(np.atleast_1d(part)).max(axis=0)
        return maximum if isinstance(part, np.ndarray) else float(maximum[0])

    def reduce_scalars(self, x: float, y: float, maximum: float) -> tuple[float, float, float]:
        """Reduce sums `x` and `y` and a maximum after a sweep, and check the time limit."""
        table = self.ranks.allgather_numbers((x, y, maximum), timed=True)
        sums = table.sum(axis=0)
        return float(sums[0]), float(sums[1]), float(table[:, 2].max())

    def exchange_buffers(self, transposed: bool) -> None:
        """Fill `ghost_buffer` from the others' `border_buffer`, or if `transposed` the reverse."""
        border = self.border_buffer, self._border_counts
        ghosts = self.ghost_buffer, self._ghost_counts
        send, receive = (ghosts, border) if transposed else (border, ghosts)
        self.ranks.exchange_arrays(send, receive)

    def gather_ghost_values(self, values: FloatArray, out: FloatArray | None = None) -> FloatArray:
        """The local states' values, followed by the ghosts'."""
        values.take(self.border_states, out=self.border_buffer)
        self.exchange_buffers(False)
        return np.concatenate([values, self.ghost_buffer], out=out)

    def accumulate_ghost_values(self, values: FloatArray) -> FloatArray:
        """Add the ghosts' values to their owners' entries; return the local states' totals."""
        local = values[: len(self.states)]
        self.ghost_buffer[:] = values[len(local) :]
        self.exchange_buffers(True)
        np.add.at(local, self.border_states, self.border_buffer)
        return local

    def pad_with_ghosts(self, array: AnyArray, fill: float = 0) -> AnyArray:
        return np.concatenate([array, np.full(len(self.ghosts), fill, array.dtype)])

    def to_global_indices(self, local_indices: IndexArray) -> IndexArray:
        """The inverse of `renumber_successors`."""
        local_states = np.arange(self.states.start, self.states.stop, dtype=np.int32)
        return np.append(local_states, self.ghosts)[local_indices]


@dataclass(frozen=True, eq=False)
class BlockDynamics(Dynamics):
    """A block's rows, whose successors may be ghosts."""

    halo: Halo

    @cached_property
    def communicator(self) -> Communicator:
        return self.halo
