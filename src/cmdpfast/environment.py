"""Any model as a Gymnasium environment. It needs ``cmdpfast[gymnasium]``."""

from cmdpfast._model.environment import ModelEnv

__all__ = ["ModelEnv"]
