"""Validate scalar parameters."""

import math
from numbers import Integral, Real
from typing import Any


def validate_real(value: Any, parameter_name: str) -> float:
    """Return `value` as a float; reject NaN and non-real types."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not isinstance(number, (float, int, Real)):
        raise TypeError(f"{parameter_name} must be a number, not {value!r}")
    if math.isnan(number):
        raise ValueError(f"{parameter_name} is NaN; expected a real number")
    return float(number)


def validate_count(value: Any, parameter_name: str, minimum: int) -> int:
    """Return `value` as an int; reject non-integer types and values below `minimum`."""
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{parameter_name} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{parameter_name} must be at least {minimum}, not {value}")
    return int(value)
