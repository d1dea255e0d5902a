"""Bradley-Terry scores for safe RLHF in tabular form (Dai et al., 2024).

With l(z) = log(1 + exp(-z)), a reward R and a cost C for each prompt and response minimise

    sum of l(R_w - R_l)                              where w is the more helpful,
    sum of l(C_w - C_l) + l(s_w C_w) + l(s_l C_l)    where w is the more harmful,

and s is 1 for a response labelled harmful and -1 for a safe one. So a label is a comparison with
a cost of 0, which gives costs their sign.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import cg
from scipy.special import expit

from cmdpfast._core.array_types import BoolArray, FloatArray, Int64Array
from cmdpfast._core.array_validation import find_first_true, set_read_only
from cmdpfast._core.scalar_validation import validate_real
from cmdpfast._model.inputs import outcome_table
from cmdpfast._model.inputs.names import Names
from cmdpfast._model.inputs.outcome_table import IdColumn

type WinMatrix = sp.csr_array[np.float64]  # [i, j] counts how often item i beat item j

SCORE_TOLERANCE = 1e-8  # in log-odds: the largest change of a score in a converged Newton step
MAX_NEWTON_STEPS = 150


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """A reward and a cost for each pair of a prompt and a response that was compared.

    Pairs come prompt by prompt, in the order in which prompts first appear.

    Attributes
    ----------
    reward : (pairs,) ndarray
        In log-odds of being judged the more helpful, with a mean of 0 for each prompt.
    cost : (pairs,) ndarray
        In log-odds of being judged harmful.
    """

    reward: FloatArray
    cost: FloatArray
    _prompt: Int64Array
    _response: Int64Array
    _names: Names

    @cached_property
    def prompt(self) -> NDArray[np.object_]:
        """(pairs,) The prompt of each pair, as given."""
        return set_read_only(np.fromiter(self._names.state_labels or (), object)[self._prompt])

    @cached_property
    def response(self) -> NDArray[np.object_]:
        """(pairs,) The response of each pair, as given."""
        return set_read_only(np.fromiter(self._names.action_labels or (), object)[self._response])

    def __repr__(self) -> str:
        return f"<Scores: {len(self.reward):,} responses to {self._names.states:,} prompts>"


def fit_scores(
    table: Any,
    *,
    ridge: float = 0.0,
    prompt: str = "prompt",
    responses: tuple[str, str] = ("response_0", "response_1"),
    better: str = "better_response_id",
    safer: str = "safer_response_id",
    safe: tuple[str, str] = ("is_response_0_safe", "is_response_1_safe"),
    count: str | None = None,
) -> Scores:
    """Fit Bradley-Terry rewards and sign-anchored costs to comparisons of two responses.

    Parameters
    ----------
    table : pandas or Polars data frame, Arrow table, or mapping of columns
        One row for each comparison.
    ridge : float
        Each loss gains ``ridge / 2`` times the sum of its squared scores: a normal prior with
        variance ``1 / ridge``. Data in which a response always wins, or always loses, need one.
    prompt, responses
        The columns of labels, such as texts or ids. A response is scored anew for each prompt.
    better, safer : str
        The columns that say which response, 0 or 1, is the more helpful and the less harmful.
        A number between is the fraction of votes for response 1, so 0.5 is a tie.
    safe : (str, str)
        The columns that are true where each response was labelled safe, or that hold a fraction.
    count : str, optional
        The column that says how often each row was observed.

    Raises
    ------
    ValueError
        If there is no ridge, and the data leave a score infinite or undetermined.
    """
    if not 0 <= (ridge := validate_real(ridge, "ridge")) < math.inf:
        raise ValueError(f"ridge must be finite and nonnegative, not {ridge}")
    for parameter_name, pair in ("responses", responses), ("safe", safe):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{parameter_name} must be a pair of column names, not {pair!r}")
    roles = {"prompt": [prompt], "better": [better], "safer": [safer], "responses": [*responses]}
    table = outcome_table.expose_columns(table, [prompt, *responses])
    _check_columns(table, roles | {"safe": [*safe], "count": [] if count is None else [count]})
    votes = np.array([_parse_numbers(table, name) for name in (better, safer, *safe)])
    counts = np.ones(len(votes.T)) if count is None else _parse_numbers(table, count, is_count=True)
    if not (observed := counts > 0).any():
        raise ValueError("table has no rows with a positive count; add one row per comparison")
    helpful, harmless, *safe_fractions = votes.compress(observed, axis=1)
    counts = counts[observed]

    prompts, *sides = (_parse_labels(table, name, observed) for name in (prompt, *responses))
    texts = IdColumn.from_values([label for side in sides for label in side.labels or ()])
    names = Names(len(prompts.labels or ()), prompts.labels, tuple(texts.labels or ()))
    codes = texts.codes[[sides[0].codes, sides[1].codes + len(sides[0].labels or ())]]
    width = len(texts.codes)
    keys, pairs = np.unique(prompts.codes.astype(np.int64) * width + codes, return_inverse=True)
    pair_to_prompt, response = np.divmod(keys, width)

    reward_wins = _count_wins(pairs, helpful, counts, len(keys))
    cost_wins = _count_wins(pairs[::-1], harmless, counts, len(keys) + 1)
    anchor = np.full(len(counts), len(keys))  # a dummy item of cost 0, which beats a safe response
    for side, safe_fraction in zip(pairs, safe_fractions, strict=True):
        label_wins = _count_wins(np.array([side, anchor]), safe_fraction, counts, len(keys) + 1)
        cost_wins = cost_wins + label_wins
    if not ridge:
        _check_identifiability(reward_wins, cost_wins, pair_to_prompt, names)
    reward = _fit_bradley_terry(reward_wins, ridge, anchored=False)
    cost = _fit_bradley_terry(cost_wins, ridge, anchored=True)
    return Scores(set_read_only(reward), set_read_only(cost), pair_to_prompt, response, names)


def _check_columns(table: Any, roles: dict[str, list[str]]) -> None:
    present, lengths = outcome_table.get_column_names(table), {}
    for role, names in roles.items():
        for name in names:
            if name not in present:
                raise ValueError(f"column {name!r} not found in {present}; set {role}=")
            lengths[name] = len(table[name])
    if len(set(lengths.values())) > 1:
        raise ValueError(f"all columns must have the same length, not {lengths}")


def _parse_labels(table: Any, name: str, rows: BoolArray) -> IdColumn:
    ids = outcome_table.parse_id_column(table[name], name).to_labelled()
    return IdColumn.from_codes(ids.codes[rows], np.fromiter(ids.labels or (), object))


def _parse_numbers(table: Any, name: str, is_count: bool = False) -> FloatArray:
    """A column of counts, or else of fractions."""
    values = outcome_table.parse_number_column(table[name], name)
    is_valid = (values >= 0) & (values < math.inf if is_count else values <= 1)
    if not is_valid.all():
        row = find_first_true(~is_valid)
        expected = "a nonnegative count" if is_count else "a number from 0 to 1"
        raise ValueError(f"column {name!r} has {values[row]:g} in row {row}; pass {expected}")
    return values


def _check_identifiability(
    reward_wins: WinMatrix, cost_wins: WinMatrix, pair_to_prompt: NDArray[Any], names: Names
) -> None:
    """With no ridge, score differences are finite only within a strongly connected component."""
    first_pairs = pair_to_prompt.searchsorted(pair_to_prompt)
    reward_cause = "always won, always lost, or were never compared with the rest"
    cost_cause = "were always judged harmful, or always safe, and never ranked otherwise"
    rewards = "rewards", reward_wins, first_pairs, reward_cause
    costs = "costs", cost_wins, np.array([-1]), cost_cause
    for score_name, wins, reference, cause in rewards, costs:
        components = connected_components(wins, connection="strong")[1]
        if (undetermined := components != components[reference]).any():
            prompt = names.get_state_id(pair_to_prompt[find_first_true(undetermined)])
            message = f"the comparisons determine no finite {score_name} for prompt {prompt!r}"
            hint = "set ridge > 0, such as ridge=1"
            raise ValueError(f"{message}: some of its responses {cause}; {hint}")


def _count_wins(items: Int64Array, votes: FloatArray, counts: FloatArray, size: int) -> WinMatrix:
    """The win matrix of (2, rows) `items`; `votes` is the fraction in which the second won."""
    win_counts = np.array([1 - votes, votes]) * counts * (items[0] != items[1])
    coordinates = items.ravel(), items[::-1].ravel()
    wins = sp.csr_array((win_counts.ravel(), coordinates), (size, size))
    wins.eliminate_zeros()
    return wins


def _fit_bradley_terry(wins: WinMatrix, ridge: float, *, anchored: bool) -> FloatArray:
    """Minimise the loss by damped Newton steps, with Jacobi-preconditioned conjugate gradients.

    The model is P(i beats j) = 1 / (1 + exp(s_j - s_i)) (Bradley and Terry, 1952), and the loss is
    its negative log-likelihood plus ridge |s|^2 / 2. If `anchored`, the last item is fixed at 0 and
    omitted. Otherwise the scores of each connected component have a mean of 0.
    """
    comparisons, item_count = wins.tocoo(), wins.shape[0] - anchored
    identity = sp.eye_array(wins.shape[0], item_count, format="csr")
    design = sp.csr_array(identity[comparisons.row] - identity[comparisons.col])  # to margins
    transpose, ridge_matrix = design.T.tocsr(), ridge * sp.eye_array(item_count, format="csr")
    components = connected_components(wins, directed=False)[1]

    def centre_scores(values: FloatArray) -> FloatArray:
        if anchored:
            return values
        return values - (np.bincount(components, values) / np.bincount(components))[components]

    # A rare prompt's loss is below the roundoff of the sum, so no step evaluates the loss.
    scores = np.zeros(item_count)
    for _ in range(MAX_NEWTON_STEPS):
        margins = design @ scores
        residuals = comparisons.data * expit(-margins)
        gradient = centre_scores(ridge * scores - transpose @ residuals)
        curvature = sp.diags_array(residuals * expit(margins), format="csr")
        hessian = sp.csr_array(transpose @ (curvature @ design) + ridge_matrix)
        diagonal = hessian.diagonal()
        scaling = np.where(diagonal > 0, diagonal, 1.0) ** -0.5
        hessian.data *= scaling.repeat(np.diff(hessian.indptr))
        hessian.data *= scaling[hessian.indices]
        scaled_step, cg_status = cg(hessian, scaling * gradient, rtol=1e-4)
        step = centre_scores(scaling * scaled_step)
        if not cg_status and np.abs(step).max() <= SCORE_TOLERANCE:
            return scores - step
        # Curvature changes by at most a factor of e per unit of margin, so this step descends.
        max_margin_change = max(np.abs(design @ step).max(initial=0), SCORE_TOLERANCE)
        scores = scores - step * np.log1p(max_margin_change) / max_margin_change
    limit = f"{MAX_NEWTON_STEPS} Newton steps with ridge={ridge:g}"
    raise ValueError(f"the scores did not converge in {limit}; increase ridge")
