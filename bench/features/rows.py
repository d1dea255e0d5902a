"""Benchmark rows, their shared baselines, and counts of the Python lines that a row executes."""

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cmdpfast as cf

TINY = 12


@dataclass(frozen=True)
class Baseline:
    """A lower bound on a job's time; ``prepare(ring)`` returns the call to time."""

    name: str
    prepare: Callable


@dataclass(frozen=True)
class Row:
    """``prepare(ring)`` returns the call to time, and ``check(result, ring)`` checks its result."""

    names: str  # the public names that it times; the first is its title
    case: str
    prepare: Callable
    check: Callable
    baseline: Baseline
    states: int = 10_000  # the medium size
    allows_loops: bool = False  # whether the caller's own input is a Python object for each state

    @property
    def function(self):
        return self.names.split()[0]

    def __str__(self):
        return ", ".join(filter(None, [self.function, self.case]))


COPY = Baseline("a copy", lambda ring: ring.copy_arrays)
SWEEP = Baseline("a sweep", lambda ring: ring.sweep_with_scipy)


def build_solve_baseline(criterion="Discounted", kind="Expected", name="a solve"):
    return Baseline(name, lambda ring: partial(cf.solve, ring.problem(criterion, kind)))


def is_close(actual, expected, rtol=1e-6):
    return abs(actual - expected) <= rtol * abs(expected)


def measure_loop_lengths(call):
    """What `call` returns, and each line's longest loop, on any thread.

    That is the most times that one call of a function ran the line, or entered Python from it, as
    `map` does. Unlike a total, it does not grow with a solver's rounds.
    """
    longest, frame_counts = Counter(), defaultdict(Counter)

    def count_lines(frame, event, _):
        if event == "line":
            frame_counts[frame][frame.f_lineno, event] += 1
        elif event == "call":
            frame_counts[frame.f_back][frame.f_back.f_lineno, event] += 1
        elif event == "return":
            for (number, _), count in frame_counts.pop(frame, {}).items():
                line = frame.f_code.co_filename, number
                longest[line] = max(longest[line], count)
        return count_lines

    before = sys.gettrace(), threading.gettrace()
    threading.settrace(count_lines)
    sys.settrace(count_lines)
    try:
        result = call()
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])
    return result, longest


def find_state_loops(smaller, larger, states):
    """The loops that grew with a tenfold model, to at least one iteration per two states."""
    return {
        line: (smaller[line], count)
        for line, count in larger.most_common()
        if 2 * count >= max(states, 1000) and count >= 5 * smaller[line]
    }
