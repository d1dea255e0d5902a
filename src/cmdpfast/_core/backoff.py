"""Exponential backoff for optional fast paths that can fail."""


class ExponentialBackoff:
    """Multiplies the interval between attempts by `growth_factor` after each failure."""

    def __init__(self, enabled: bool = True, growth_factor: int = 2) -> None:
        self._enabled, self._growth_factor = enabled, growth_factor
        self._remaining_skips, self._retry_interval = 0, 1
        self.last_succeeded = False

    def should_attempt(self) -> bool:
        self._remaining_skips -= 1
        return self._enabled and self._remaining_skips < 0

    def record_outcome(self, success: bool) -> bool:
        self.last_succeeded = success
        if not success:
            self._retry_interval *= self._growth_factor
            self._remaining_skips = self._retry_interval - 1
        return success
