"""The distribution of a sum, with its tail."""

import math

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike, NDArray

from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.formatting import format_bracket
from cmdpfast._core.scalar_validation import validate_count
from cmdpfast._risk.discrete_distribution import Distribution, Tail, parse_tail_sign
from cmdpfast._simulation.simulation import Estimate
from cmdpfast.plot._canvas import finish_axes, to_axes

MAX_OMITTED_FRACTION = 1e-4  # the probability omitted at each end, relative to the tail's


def distribution(
    sums: Distribution | Estimate | ArrayLike,
    ax: Axes | None = None,
    *,
    level: float = 0.95,
    tail: Tail = "upper",
    name: str = "cost",
    bars: int = 60,
) -> Axes:
    """Draw the distribution of a sum, with its mean, value at risk and CVaR.

    The coloured tail holds exactly ``1 - level``, so it may take only part of a bar.

    Parameters
    ----------
    sums : Distribution, Estimate or array_like
        From `risk.distribution`, or samples such as those of `cf.simulate`.
    ax : Axes, optional
    level : float
    tail : {"upper", "lower"}
        Which end of the distribution is unfavourable.
    name : str
        The label of the horizontal axis.
    bars : int
        The maximum number of bars. Values that are too close for a bar each are binned.
    """
    if not isinstance(sums, Distribution):
        sums = Distribution.of_samples(sums.samples if isinstance(sums, Estimate) else sums)
    if not np.isfinite(sums.values).all():
        raise ValueError("sums has infinite values, which cannot be plotted; use a FiniteHorizon")
    value_at_risk, cvar = sums.value_at_risk(level, tail), sums.cvar(level, tail)
    side = parse_tail_sign(tail)
    tail_probabilities = np.diff(np.minimum(sums._sort_tail_values(side)[1], 1 - level))[::-side]
    visible = _select_visible_values(sums, MAX_OMITTED_FRACTION * (1 - level), cvar)
    bins, centres, width = _bin_values(sums.values[visible], validate_count(bars, "bars", 1))
    tail_mass = np.bincount(bins, tail_probabilities[visible])
    body_mass = np.maximum(np.bincount(bins, sums.probabilities[visible]) - tail_mass, 0.0)

    ax = to_axes(ax)
    tail_label = f"worst {100 * (1 - level):.4g}%"
    ax.bar(centres, tail_mass, width, color="C3", alpha=0.6, label=tail_label)
    for patch in ax.bar(centres, body_mass, width, bottom=tail_mass, color="C0", alpha=0.6):
        patch.sticky_edges.y.clear()  # otherwise the axis would end at the base of a stacked bar
    if len(centres) == 1:
        ax.margins(x=4)
    at_risk_text = format_bracket(sums.bracket_value_at_risk(level, tail), ".4g")
    cvar_text = format_bracket(sums.bracket_cvar(level, tail), ".4g")
    ax.axvline(sums.mean, color="0.25", linestyle=":", label=f"mean {sums.mean:.4g}")
    ax.axvline(value_at_risk, color="0.25", linestyle="--", label=f"VaR {at_risk_text}")
    ax.axvline(cvar, color="C3", label=f"CVaR {cvar_text}")
    notes = [] if sums.exact else ["on a grid"]
    if omitted_extremes := [f"{sums.values[end]:.4g}" for end in (0, -1) if not visible[end]]:
        notes.append(f"rare sums out to {' and '.join(omitted_extremes)} not shown")
    return finish_axes(ax, f"{name} ({'; '.join(notes)})" if notes else name, "probability")


def _select_visible_values(sums: Distribution, max_omitted_mass: float, cvar: float) -> BoolArray:
    """Mask out the improbable values at each end, but keep those adjacent to the CVaR."""
    values, probabilities = sums.values, sums.probabilities
    above, below = np.append(values[1:], np.inf), np.append(-np.inf, values[:-1])
    low = (probabilities.cumsum() < max_omitted_mass) & (above <= cvar)
    high = (probabilities[::-1].cumsum()[::-1] < max_omitted_mass) & (below >= cvar)
    return np.asarray(~(low | high))


def _bin_values(values: FloatArray, max_bins: int) -> tuple[NDArray[np.intp], FloatArray, float]:
    """Each value's bin index, the bins' centres, and their width."""
    span = float(values[-1] - values[0])
    if not span:
        return np.zeros(1, np.intp), values, abs(values[0]) / 10 or 0.1
    gap = max(float(np.diff(values).min()), 1e-9 * span)
    # A bin width that is a multiple of the lattice spacing avoids aliasing.
    gaps = math.ceil((round(span / gap) + 1) / max_bins)
    if gaps == 1 or (len(values) <= max_bins and gap >= span / (3 * max_bins)):
        return np.arange(len(values)), values, min(0.85 * gap, span / 10)
    width, left = gaps * gap, values[0] - gap / 2
    bin_indices = ((values - left) // width).astype(np.intp)
    return bin_indices, left + (np.arange(bin_indices[-1] + 1) + 0.5) * width, width
