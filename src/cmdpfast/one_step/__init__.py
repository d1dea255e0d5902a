"""Problems of one decision: a context is drawn, an action is chosen, and budgets bind on average.

Each is an ordinary `Problem` at discount 0, whose states are the contexts.
"""

from cmdpfast.one_step._problems import ranking, safe_rlhf
from cmdpfast.one_step._scores import Scores, fit_scores

__all__ = ["Scores", "fit_scores", "ranking", "safe_rlhf"]
