"""Shared plotting utilities: axes, legends, and label escaping."""

from collections.abc import Iterable
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
lazy import matplotlib.pyplot as plt

REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "0.25", "linestyle": "--", "linewidth": 1}
INFEASIBLE_COLOUR = "0.88"
LEGEND_RIGHT: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False}


def create_axes(count: int, width: float, height: float) -> list[Axes]:
    figure = plt.figure(figsize=(width, height), layout="constrained")
    return list(figure.subplots(1, count, squeeze=False)[0])


def to_axes(ax: Axes | None, width: float = 6.4, height: float = 4.4) -> Axes:
    if ax is None:
        return create_axes(1, width, height)[0]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, not a {type(ax).__name__}")
    return ax


def shade_interval(ax: Axes, start: float, stop: float, label: str) -> None:
    ax.axvspan(start, stop, color=INFEASIBLE_COLOUR, linewidth=0, zorder=0, label=label)


def slice_colormap(name: str, first: float, last: float) -> ListedColormap:
    """A subrange of a colour map, to exclude an end that is invisible against white."""
    return ListedColormap(mpl.colormaps[name](np.linspace(first, last, 256)))


def escape_label(name: object) -> str:
    """Escape `name` so that Matplotlib renders it literally, also in a legend."""
    text = str(name)
    if mpl.rcParams["text.parse_math"]:
        text = text.replace("$", r"\$")
    # Legends skip a label that starts with an underscore.
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def finish_axes(ax: Axes, x_label: str, y_label: str, **legend_options: Any) -> Axes:
    """Label both axes literally, and draw the legend."""
    ax.set(xlabel=escape_label(x_label), ylabel=escape_label(y_label))
    draw_legend(ax, **legend_options)
    return ax


def draw_legend(ax: Axes, extra_handles: Iterable[Artist] = (), **options: Any) -> None:
    """Draw a legend of `extra_handles` and the labelled artists, without duplicate entries."""
    entries = [*extra_handles, *ax.get_legend_handles_labels()[0]]
    if unique_entries := list({_get_legend_key(entry): entry for entry in entries}.values()):
        ax.legend(handles=unique_entries, fontsize="small", **options)


def _get_legend_key(entry: Any) -> tuple[str, str]:
    get_colour = getattr(entry, "get_facecolor" if isinstance(entry, Patch) else "get_color", str)
    return entry.get_label(), str(get_colour())
