"""Tells whether two Python values are sure to trace alike."""

import dataclasses
import sys
from collections.abc import Hashable
from types import MethodType
from typing import Any

import numpy as np

_LIBRARIES = sys.stdlib_module_names | {"qcc", "numpy", "scipy", "torch", "ml_dtypes", "xdsl"}


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_library(module: Any) -> bool:
    """Whether a module's code is taken to have no state of its own."""
    return package_of(module) in _LIBRARIES


class _Identity:
    """Keeps an object alive, and is equal only to the `_Identity` of that same object."""

    def __init__(self, value: Any):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def key_of(value: Any) -> Hashable:
    """Immutable values have equal keys if they are alike. Other objects go by their identity."""
    kind: type[Any] = type(value)
    if value is None or kind in (int, bool, str):
        return kind, value
    if isinstance(value, float | complex | np.generic):  # 0.0 equals -0.0, and NaN equals nothing
        return kind, repr(value)
    if isinstance(value, tuple):
        return kind, *_keys_of(value)
    if isinstance(value, MethodType):
        return value
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        return kind, *(key_of(getattr(value, field.name)) for field in dataclasses.fields(value))
    if kind.__hash__ and not kind.__dictoffset__ and is_library(kind.__module__):
        return kind, value
    return _Identity(value)


def _keys_of(items: tuple[Any, ...]) -> list[Hashable]:
    """A model's configuration may repeat one large value for each of its layers."""
    keys = {number: key_of(item) for number, item in {id(item): item for item in items}.items()}
    return [keys[id(item)] for item in items]


def argument_key(value: Any) -> Hashable:
    """Also lets objects stand for each other that claim to be equal, if their attributes agree."""
    key = key_of(value)
    if (
        type(key) is not _Identity
        or not type(value).__hash__
        or type(value).__eq__ is object.__eq__
    ):
        return key
    state = object.__getstate__(value)  # a dict, or one for `__dict__` and one for the slots
    parts: Any = state if isinstance(state, tuple) else (state,)
    return type(value), value, *(key_of(tuple(part.items())) for part in parts if part)
