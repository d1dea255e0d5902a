"""Type-preserving JSON encoding of state and action labels.

Loading must not import a user-defined class, so its instances load as proxies. Each proxy equals
its original and has the same hash, so either one looks up the state.
"""

import copyreg
import math
from collections import namedtuple
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache, partial
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np

from cmdpfast._io.storage.container import NUMERIC_TYPES, to_json

MAX_LABEL_DEPTH = 50  # of the tuples in one label

_JSON_TYPES = {str, bool, int, float, type(None)}
_BASE_CONVERTERS: dict[Any, Any] = {str: str.__str__, int: int.__int__, float: float.__float__}
_FORMATTERS: dict[Any, Any] = {int: hex, float: str, bytes: bytes.hex, date: date.isoformat}
_PARSERS: dict[str, Any] = {"int": partial(int, base=16), "float": float, "decimal": Decimal}
_PARSERS |= {"bytes": bytes.fromhex, "uuid": UUID}
_PARSERS |= {time_type.__name__: time_type.fromisoformat for time_type in (date, datetime, time)}
# The attributes that equality and hashing use, for labels from `pandas.cut` and `to_period`.
_PANDAS_FIELDS = {"Interval": ["left", "right", "closed"], "Period": ["ordinal", "freqstr"]}


class EnumMemberProxy:
    def __init__(self, class_name: str, name: Hashable, value: Hashable) -> None:
        self._class_name, self.name, self.value = class_name, name, value

    def __eq__(self, other: object) -> bool:
        return _decompose_enum_member(self) == _decompose_enum_member(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return f"{self._class_name}.{self.name}"

    def __repr__(self) -> str:
        return f"<{self}: {self.value!r}>"


def _decompose_enum_member(label: object) -> tuple[str, Hashable, Hashable] | None:
    """The enum name, the member name and the value; None for a label of another type."""
    if isinstance(label, EnumMemberProxy):
        return label._class_name, label.name, label.value
    return (type(label).__name__, label.name, label.value) if isinstance(label, Enum) else None


class DataclassProxy:
    """A proxy for a frozen dataclass instance, or for a pandas Interval or Period."""

    def __init__(self, class_name: str, values: dict[str, Hashable]) -> None:
        self._proxy_name, self._proxy_values = class_name, values

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_proxy_values", ()):  # unset during unpickling
            raise AttributeError(f"the label has no field {name!r}")
        return self._proxy_values[name]

    def __eq__(self, other: object) -> bool:
        return _decompose_dataclass(self) == _decompose_dataclass(other)

    def __hash__(self) -> int:
        return hash(tuple(self._proxy_values.values()))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._proxy_values.items())
        return f"{self._proxy_name}({arguments})"


def _decompose_dataclass(label: Any) -> tuple[str, dict[str, Hashable]] | None:
    """The class name and the values by field; None for a label of another type."""
    label_type = type(label)
    if label_type is DataclassProxy:
        return label._proxy_name, label._proxy_values
    if label_type.__module__.split(".")[0] == "pandas" and label_type.__name__ in _PANDAS_FIELDS:
        compared = _PANDAS_FIELDS[label_type.__name__]
    elif is_dataclass(label_type):
        compared = [field.name for field in fields(label) if field.compare]
    else:
        return None
    return label_type.__name__, {name: getattr(label, name) for name in compared}


class _NamedTupleProxyMeta(type):
    """The metaclass that lets pickle rebuild a dynamically created class."""


@lru_cache(1024)
def build_named_tuple_type(name: str, *field_names: str) -> Any:
    # namedtuple compiles a fixed template, into which it admits only non-keyword identifiers.
    with suppress(ValueError, SyntaxError):
        base = namedtuple(name, field_names, rename=True)  # type: ignore[misc]
        if base._fields == field_names:
            return _NamedTupleProxyMeta(name, (base,), {"__slots__": ()})
    raise ValueError(f"invalid named tuple name or fields: {(name, *field_names)!r:.60}")


def get_named_tuple_spec(label_type: Any) -> list[str] | None:
    """The name and then the fields of a named tuple; None for any other type."""
    is_valid = issubclass(label_type, tuple) and hasattr(label_type, "_fields")
    return [label_type.__name__, *label_type._fields] if is_valid else None


def _reduce_named_tuple_type(label_type: Any) -> tuple[Any, tuple[str, ...]]:
    return build_named_tuple_type, (label_type.__name__, *label_type._fields)


copyreg.pickle(_NamedTupleProxyMeta, _reduce_named_tuple_type)


def encode_labels(labels: Iterable[Hashable]) -> list[Any]:
    label_list: list[Any] = list(labels)
    are_tuples = set(map(type, label_list)) == {tuple}
    parts = list(chain.from_iterable(label_list)) if are_tuples else label_list
    magnitudes = map(abs, filter(int.__instancecheck__, parts))
    if set(map(type, parts)) <= _JSON_TYPES - {float} and max(magnitudes, default=0) < 2**63:
        return label_list
    return list(map(encode_label, label_list))


def decode_labels(stored: list[Any]) -> tuple[Hashable, ...]:
    label_types = set(map(type, stored))
    if label_types <= _JSON_TYPES:
        return tuple(stored)
    if label_types == {list} and set(map(type, chain.from_iterable(stored))) <= _JSON_TYPES:
        return tuple(map(tuple, stored))
    return tuple(map(decode_label, stored))


def encode_label(label: Any, depth: int = 0) -> Any:
    label_type = type(label)
    is_long = label_type is int and abs(label) >= 2**63
    is_nonfinite = label_type is float and not math.isfinite(label)
    if label_type in _JSON_TYPES and not (is_long or is_nonfinite):
        return label
    if label_type in _FORMATTERS:
        return {label_type.__name__: _FORMATTERS[label_type](label)}
    if label_type is Fraction:
        return {"fraction": [encode_label(int(part)) for part in label.as_integer_ratio()]}
    if label_type in (np.str_, np.bytes_):
        return {"numpy": [label_type.__name__.rstrip("_"), encode_label(label.item())]}
    if isinstance(label, np.generic) and label.dtype.name in NUMERIC_TYPES:
        return {"numpy": [label.dtype.name, encode_label(label.item())]}
    if label_type in (tuple, frozenset) or get_named_tuple_spec(label_type):
        _check_depth(depth)
        parts = [encode_label(part, depth + 1) for part in label]
        if label_type is frozenset:
            return {"frozenset": sorted(parts, key=to_json)}
        spec = get_named_tuple_spec(label_type)
        return {"named tuple": [spec, parts]} if spec else parts
    if (stored := _encode_equivalent_label(label, depth)) is not None:
        # A class that overrides __eq__ or __hash__ would no longer look up its state.
        loaded = decode_label(stored)
        if loaded == label and hash(loaded) == hash(label):
            return stored
    cause = f"its type is {label_type.__name__} and no loaded value would equal it"
    scalars = "strings, numbers, None, bytes, dates, times or enums"
    hint = f"use {scalars}, or tuples, frozen sets or frozen dataclasses of them"
    raise TypeError(f"the label {label!r:.60} cannot be saved, because {cause}; {hint}")


def _encode_equivalent_label(label: Any, depth: int) -> Any:
    """Encode a label that may load as another class, such as a pandas Timestamp; else None."""
    for base_type, convert in _BASE_CONVERTERS.items():
        if isinstance(label, base_type):
            return encode_label(convert(label))
    if isinstance(label, datetime | time):
        return {"datetime" if isinstance(label, datetime) else "time": label.isoformat()}
    if isinstance(label, Decimal | UUID):
        return {"uuid" if isinstance(label, UUID) else "decimal": str(label)}
    if isinstance(label, timedelta):
        return {"timedelta": [label.days, label.seconds, label.microseconds]}
    if isinstance(label, complex):
        return {"complex": encode_label((float(label.real), float(label.imag)))}
    if member := _decompose_enum_member(label):
        return {"enum": encode_label(member, depth)}
    if instance := _decompose_dataclass(label):
        name, values = instance
        return {"dataclass": [[name, *values], encode_label(tuple(values.values()), depth)]}
    return None


def decode_label(stored: Any, depth: int = 0) -> Any:
    if not isinstance(stored, list | dict):
        return stored
    _check_depth(depth - 2)  # a tagged NumPy scalar may add one more level
    if isinstance(stored, list):
        return tuple(decode_label(part, depth + 1) for part in stored)
    tag, content = next(iter(stored.items())) if len(stored) == 1 else ("", None)
    match tag, content:
        case _, str() if tag in _PARSERS:
            return _PARSERS[tag](content)
        case "timedelta", [int(), int(), int()]:
            return timedelta(*content)
        case "frozenset", list():
            return frozenset(decode_label(content, depth))
        case "complex" | "fraction", [_, _]:
            return (complex if tag == "complex" else Fraction)(*decode_label(content, depth))
        case "enum", [str(), _, _]:
            return EnumMemberProxy(*decode_label(content, depth))
        case "named tuple", [[name, *keys], list(parts)] if len(keys) == len(parts):
            return build_named_tuple_type(name, *keys)._make(decode_label(parts, depth))
        case "dataclass", [[str(name), *keys], list(parts)] if set(map(type, keys)) <= {str}:
            return DataclassProxy(name, dict(zip(keys, decode_label(parts, depth), strict=True)))
        case "numpy", [name, part] if name in (*NUMERIC_TYPES, "str", "bytes"):
            scalar_type, value = np.dtype(name).type, decode_label(part, depth + 1)
            if type(value) is type(scalar_type().item()):
                return scalar_type(value)
    raise ValueError(f"{stored!r:.60} is not a label")


def _check_depth(depth: int) -> None:
    if depth >= MAX_LABEL_DEPTH:
        raise ValueError(f"a label's tuples exceed the nesting depth limit of {MAX_LABEL_DEPTH}")
