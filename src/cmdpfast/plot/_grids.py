"""A policy or an occupancy on a grid of states."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import scipy.sparse as sp
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.image import AxesImage
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from cmdpfast._core.array_types import BoolArray, FloatArray
from cmdpfast._core.array_validation import check_shape, to_integer_array
from cmdpfast._core.scalar_validation import validate_count
from cmdpfast._model.inputs.outcome_table import IdColumn
from cmdpfast._model.model import Model
from cmdpfast._policies.policy import BasePolicy, Policy, TimedPolicy
from cmdpfast._problem.criteria import Average, FiniteHorizon, Total
from cmdpfast._results.evaluation import Evaluation
from cmdpfast._results.solution import Solution
from cmdpfast.plot._canvas import LEGEND_RIGHT, draw_legend, escape_label, slice_colormap, to_axes

DIRECTIONS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
DIRECTIONS |= dict(zip(["north", "south", "west", "east"], DIRECTIONS.values(), strict=True))

MAX_CELLS = 1 << 24
MAX_ARROW_CELLS = 2_500  # with more cells, arrows would be too small to read, so colours are used
MAX_DOTS = 400  # more would hide the colours, so the legend only gives their count
MIN_DRAWN_PROBABILITY = 1e-3  # a less probable action is not drawn

_TAB20 = mpl.color_sequences["tab20"]
_COLOURS = [colour for colour in _TAB20[::2] + _TAB20[1::2] if len(set(colour)) > 1]  # no grey
_LEGEND_ABOVE = LEGEND_RIGHT | {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 2}

type Shape = tuple[int, int]
type PolicySource = Solution | Evaluation | BasePolicy
type ActionTable = sp.csr_array[np.float64]  # (cells, actions) of probabilities


def policy(
    source: Solution | Evaluation | BasePolicy,
    ax: Axes | None = None,
    *,
    shape: tuple[int, int] | None = None,
    cells: ArrayLike | None = None,
    step: int | None = None,
    actions: Sequence[str] | Mapping[Hashable, str] | None = None,
) -> Axes:
    """Draw a policy on a grid, with row 0 on top.

    Actions named as directions are arrows, with lengths that follow their probabilities. Otherwise
    a cell has the colour of its most probable action, and a dot if the policy randomises there.

    A policy that depends on more than the cell is drawn by how often it takes each action there,
    and cells that it never visits are blank. That needs a solution or an evaluation.

    Parameters
    ----------
    source : Solution, Evaluation or policy
    ax : Axes, optional
    shape : (int, int), optional
        The rows and columns, if state ``row * columns + column`` is a cell.
    cells : (states, 2) array_like of int, optional
        Or each state's row and column, which states may share. By default, the states' labels.
    step : int, optional
        Only this step of a finite horizon.
    actions : sequence or mapping, optional
        A name for each action, by number or by label. "up", "down", "left", "right" and the four
        points of the compass are directions.
    """
    if not isinstance(source, Solution | Evaluation | BasePolicy):
        expected = "a solution, an evaluation or a policy"
        raise TypeError(f"source must be {expected}, not {type(source).__name__}")
    model = (source if isinstance(source, BasePolicy) else source.policy).model
    grid = _CellGrid(model, shape, cells)
    pairs = np.flatnonzero(model.allowed & ~model.terminal[model.state])
    ids, action = np.unique(model.action[pairs], return_inverse=True)
    # Actions with one name are drawn as one.
    named = IdColumn.from_values(_parse_action_names(model, ids.tolist(), actions))
    names = [str(name) for name in named.labels or ()]
    coordinates = grid.state_to_cell[model.state[pairs]], named.codes[action]
    weights = _compute_pair_weights(source, grid, step)[pairs]
    table = sp.csr_array((weights, coordinates), (grid.size, len(names)))
    totals: FloatArray = table.sum(axis=1)
    table.data /= np.where(totals > 0, totals, 1.0).repeat(np.diff(table.indptr))
    table.data[table.data < min(MIN_DRAWN_PROBABILITY, 1 / (len(names) + 1))] = 0
    table.eliminate_zeros()

    ax = to_axes(ax, *grid.figure_size)
    handles = grid.draw_terminal_cells(ax, totals > 0)
    if grid.size <= MAX_ARROW_CELLS and all(name.lower() in DIRECTIONS for name in names):
        _draw_arrows(ax, grid, table, names)
    else:
        is_numbered = actions is None and model.action_labels is None and ids.dtype.kind in "iu"
        handles[:0] = _draw_action_colours(ax, grid, table, names, ids if is_numbered else None)
    draw_legend(ax, handles, **_LEGEND_ABOVE if ax.images[-1].colorbar else LEGEND_RIGHT)
    return ax


def occupancy(
    source: Solution | Evaluation,
    ax: Axes | None = None,
    *,
    shape: tuple[int, int] | None = None,
    cells: ArrayLike | None = None,
    step: int | None = None,
    log: bool = False,
) -> Axes:
    """Draw a policy's state occupancy under the problem's criterion.

    Terminal cells are dark, and cells that are never visited are blank.

    Parameters
    ----------
    source : Solution or Evaluation
    ax, shape, cells, step
        As in `policy`.
    log : bool
        Whether colours follow the logarithm, over at most six powers of ten.
    """
    if not isinstance(source, Solution | Evaluation):
        raise TypeError(f"source must be from cf.solve or cf.evaluate, not {type(source).__name__}")
    model, criterion = source.problem.model, source.problem.criterion
    grid = _CellGrid(model, shape, cells)
    by_state = np.bincount(model.state, _get_pair_occupancy(source, step), model.n_states)
    by_cell = grid.sum_by_cell(np.where(model.terminal, 0.0, by_state))
    is_infinite = by_cell == np.inf
    is_finite = (by_cell > 0) & ~is_infinite
    vmax = by_cell[is_finite].max() if is_finite.any() else 1.0
    vmin = max(by_cell[is_finite].min(initial=vmax / 10), 1e-6 * vmax) if log else 0.0

    ax = to_axes(ax, *grid.figure_size)
    handles = grid.draw_terminal_cells(ax, by_cell > 0)
    if is_infinite.any():
        handles += grid.draw_mask(ax, is_infinite, "C3", "visited for ever")
    greens, norm = slice_colormap("Greens", 0.1, 0.85), "log" if log else "linear"
    image = grid.draw_image(ax, by_cell, is_finite, cmap=greens, norm=norm, vmin=vmin, vmax=vmax)
    undiscounted = isinstance(criterion, Total | FiniteHorizon) and criterion.discount == 1
    label = "expected visits" if undiscounted else "discounted visits"
    _add_colour_bar(ax, image, "share of steps" if isinstance(criterion, Average) else label)
    draw_legend(ax, handles, **_LEGEND_ABOVE)
    return ax


class _CellGrid:
    """The mapping from a model's states to the cells of a grid, which are numbered row by row."""

    def __init__(self, model: Model, shape: Shape | None, cells: ArrayLike | None) -> None:
        coordinates = _parse_coordinates(model, shape, cells)
        self.top, self.left = coordinates.min(axis=0).tolist()
        bottom, right = coordinates.max(axis=0).tolist()
        self.rows, self.columns = bottom - self.top + 1, right - self.left + 1
        self.size = self.rows * self.columns
        if self.size > MAX_CELLS:
            span = f"{self.rows:,} x {self.columns:,} cells, over the limit of {MAX_CELLS:,}"
            raise ValueError(f"the states span {span}; aggregate them with cells=")
        row, column = (coordinates.astype(np.int64) - [self.top, self.left]).T
        self.state_to_cell = row * self.columns + column
        self.figure_size = 7.5, float(np.clip(6 * self.rows / self.columns + 0.6, 2.4, 6))  # inches
        self._terminal = model.terminal

    def sum_by_cell(self, by_state: FloatArray | BoolArray) -> FloatArray:
        return np.bincount(self.state_to_cell, by_state, self.size).astype(float)

    def compute_centres(self, cells: NDArray[Any]) -> NDArray[Any]:
        """(2, cells) The x and y coordinates of the centres of `cells`."""
        return np.array([cells % self.columns + self.left, cells // self.columns + self.top])

    def draw_image(self, ax: Axes, data: ArrayLike, visible: BoolArray, **style: Any) -> AxesImage:
        for axis in ax.xaxis, ax.yaxis:
            axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        image = np.ma.array(data, mask=~visible).reshape(self.rows, self.columns)
        left, top = self.left - 0.5, self.top - 0.5
        style["extent"] = left, left + self.columns, top + self.rows, top
        style["aspect"] = "equal" if max(image.shape) <= 12 * min(image.shape) else "auto"
        return ax.imshow(image, origin="upper", interpolation="nearest", **style)

    def draw_mask(self, ax: Axes, mask: BoolArray, colour: str, label: str) -> list[Artist]:
        """Fill the cells of `mask`, and return their legend entry if there are any."""
        self.draw_image(ax, mask, mask, cmap=ListedColormap([colour]))
        return [Patch(color=colour, label=label)] if mask.any() else []

    def draw_terminal_cells(self, ax: Axes, occupied: BoolArray) -> list[Artist]:
        is_terminal = self.sum_by_cell(self._terminal) > 0
        return self.draw_mask(ax, is_terminal & ~occupied, "0.3", "terminal")


def _parse_coordinates(model: Model, shape: Shape | None, cells: ArrayLike | None) -> NDArray[Any]:
    """(states, 2) Each state's row and column. A terminal copy has those of its original."""
    if shape is not None and cells is not None:
        raise TypeError(f"shape={shape!r} and cells are mutually exclusive; omit one")
    copied_states = np.array(model._names.twins, np.intp)
    original_count = model.n_states - len(copied_states)
    if shape is not None:
        if np.shape(shape) != (2,):
            raise TypeError(f"shape must be (rows, columns), not {shape!r}")
        rows, columns = (validate_count(size, "each size in shape", 1) for size in shape)
        if rows * columns != original_count:
            sizes = f"{rows * columns:,} cells, but the model has {original_count:,} states"
            raise ValueError(f"shape={shape!r} has {sizes}; correct shape=, or pass cells=")
        coordinates = np.column_stack(np.divmod(np.arange(original_count), columns))
    elif cells is not None:
        coordinates = to_integer_array(cells, "cells")
    else:
        labels = model.state_labels or ()
        if not labels or not all(isinstance(label, tuple) and len(label) == 2 for label in labels):
            hint = "otherwise pass shape=(rows, columns) or cells="
            raise ValueError(f"state_labels must be (row, column) tuples; {hint}")
        coordinates = to_integer_array(labels, "state labels that serve as cells")
    if coordinates.shape == (original_count, 2):
        coordinates = np.vstack([coordinates, coordinates[copied_states]])
    check_shape(coordinates, (model.n_states, 2), "cells", "pass each state's row and column")
    return coordinates


def _compute_pair_weights(source: PolicySource, grid: _CellGrid, step: int | None) -> FloatArray:
    """(pairs,) Weights proportional, within each cell, to the probability of each pair."""
    drawn = source if isinstance(source, BasePolicy) else source.policy
    model = drawn.model
    if grid.sum_by_cell(~model.terminal).max() <= 1:
        if isinstance(drawn, Policy):
            return drawn.probabilities
        if isinstance(drawn, TimedPolicy) and step is not None:
            return model._to_pairs(drawn._rows[[_validate_step(step, drawn.steps)]].toarray()[0])
    if isinstance(source, BasePolicy):
        hint = "pass its solution or cf.evaluate(problem, policy), or step= for a TimedPolicy"
        raise ValueError(f"source is a {type(source).__name__}, not a stationary policy; {hint}")
    pair_occupancy, cell = _get_pair_occupancy(source, step), grid.state_to_cell[model.state]
    infinite_mask = np.isinf(pair_occupancy)  # these dominate their cell, with equal weights
    return np.where(np.isin(cell, cell[infinite_mask]), infinite_mask, pair_occupancy)


def _validate_step(step: int, steps: int) -> int:
    if validate_count(step, "step", 0) >= steps:
        raise ValueError(f"step={step} is out of range; expected 0 to {steps - 1}")
    return step


def _get_pair_occupancy(source: Solution | Evaluation, step: int | None) -> FloatArray:
    """(pairs,) The occupancy at `step`, or summed over all steps if it is None."""
    by_step = np.atleast_2d(source.occupancy)
    if step is not None and source.occupancy.ndim == 1:
        raise ValueError(f"{step=} requires FiniteHorizon, not {source.problem.criterion}; omit it")
    selected = by_step.sum(0) if step is None else by_step[_validate_step(step, len(by_step))]
    return np.asarray(selected)


def _parse_action_names(model: Model, ids: list[Any], input_names: Any) -> list[str]:
    labels = [model._names.get_action_id(action) for action in ids]
    if input_names is None:
        return [label if isinstance(label, str) else f"action {label}" for label in labels]
    by_label = isinstance(input_names, Mapping)
    name_lookup = input_names if by_label else dict(enumerate(input_names))
    try:
        return [str(name_lookup[key]) for key in (labels if by_label else ids)]
    except KeyError as error:
        raise ValueError(f"actions has no name for action {error.args[0]!r}; add one") from None


def _draw_arrows(ax: Axes, grid: _CellGrid, table: ActionTable, names: list[str]) -> None:
    used = table.tocoo()
    directions = np.array([DIRECTIONS[name.lower()] for name in names]).reshape(-1, 2)[used.col]
    # A deterministic action's arrow spans its cell; randomised ones start at the centre.
    deterministic = np.diff(table.indptr)[used.row] == 1
    lengths = np.where(deterministic, 0.6, 0.14 + 0.36 * used.data)[:, None] * directions
    tails = grid.compute_centres(used.row) - deterministic * lengths.T / 2
    colours = np.where(deterministic, "C0", "C1").tolist()
    scales: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "xy"}
    heads: dict[str, Any] = {"width": 0.06, "headwidth": 3.5, "headlength": 3, "headaxislength": 3}
    ax.quiver(*tails, *lengths.T, color=colours, **scales, **heads)
    if not deterministic.all():
        ax.plot([], [], color="C1", label="several actions")
    x = grid.left - 0.5 + np.arange(grid.columns + 1)
    y = grid.top - 0.5 + np.arange(grid.rows + 1)
    ax.hlines(y[1:-1], x[0], x[-1], color="0.88", linewidth=0.6, zorder=0.5)
    ax.vlines(x[1:-1], y[0], y[-1], color="0.88", linewidth=0.6, zorder=0.5)


def _draw_action_colours(
    ax: Axes, grid: _CellGrid, table: ActionTable, names: list[str], numbers: NDArray[Any] | None
) -> list[Artist]:
    """Colour each cell by its most probable action, and return the legend entries."""
    action_counts = np.diff(table.indptr)
    visible = action_counts > 0
    entries = table.tocoo()
    order = np.lexsort((-entries.data, entries.row))  # SciPy's own argmax runs Python for each row
    modal_actions = np.zeros(grid.size, np.intp)
    modal_actions[visible] = entries.col[order[table.indptr[:-1][visible]]]
    used = np.unique(modal_actions[visible])
    handles: list[Artist] = []
    if len(used) > 5 and numbers is not None:
        image = grid.draw_image(ax, numbers[modal_actions], visible)
        _add_colour_bar(ax, image, "action").locator = MaxNLocator(integer=True)
    elif len(used) > len(_COLOURS):
        counts = f"{len(used)} named actions, but the palette has {len(_COLOURS)} colours"
        raise ValueError(f"the policy uses {counts}; merge action names with actions=")
    else:
        # If the palette covers all actions, each has the same colour under every policy.
        listed = np.arange(len(names)) if len(names) <= len(_COLOURS) else used
        palette, indices = ListedColormap(_COLOURS), listed.searchsorted(modal_actions)
        grid.draw_image(ax, indices, visible, cmap=palette, vmin=-0.5, vmax=len(_COLOURS) - 0.5)
        for action, index in zip(used, listed.searchsorted(used), strict=True):
            handles.append(Patch(color=_COLOURS[index], label=escape_label(names[action])))
    x, y = grid.compute_centres(np.flatnonzero(action_counts > 1))
    if len(x) > MAX_DOTS:
        handles.append(Patch(visible=False, label=f"several actions in {len(x):,} cells"))
    elif len(x):
        (dots,) = ax.plot(x, y, "o", color="black", label="several actions")
        dots.set(markersize=4, markeredgecolor="white", markeredgewidth=0.5)
    return handles


def _add_colour_bar(ax: Axes, image: Any, label: str) -> Any:
    """Add a colour bar as tall as the axes, which a fixed aspect ratio may have shrunk."""
    return ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.035, 1)), label=label)
