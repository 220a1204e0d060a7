"""Tensors that are nested in tuples, lists, dicts and dataclasses, as a loop's state is."""

import dataclasses
from collections.abc import Iterator
from copy import copy
from typing import Any

from qcc.support.errors import InvalidType


def _children(value: Any) -> dict[Any, Any] | None:
    """Returns None for a leaf. `None` itself holds nothing."""
    if isinstance(value, dict):
        return value
    if value is None or isinstance(value, tuple | list):
        return dict(enumerate(value or ()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any) -> list[Any]:
    return leaves_like(value, value, "")


def leaves_like(model: Any, value: Any, problem: str) -> list[Any]:
    """Returns the leaves of a value that must nest as the model does, in the model's order."""
    wanted, found = _children(model), _children(value)
    if wanted is None and found is None:
        return [value]
    if wanted is None or found is None or wanted.keys() != found.keys():
        raise InvalidType(f"{problem}: expected {_described(model)}, got {_described(value)}")
    return [leaf for key in wanted for leaf in leaves_like(wanted[key], found[key], problem)]


def _described(value: Any) -> str:
    children = _children(value)
    if value is None or children is None:
        return "None" if value is None else "one tensor"
    content = len(children) if isinstance(value, tuple | list) else list(children)
    return f"a {type(value).__name__} of {content}"


def rebuilt(model: Any, values: Iterator[Any]) -> Any:
    """Returns a copy of the model, with these leaves."""
    if (children := _children(model)) is None:
        return next(values)
    parts = {key: rebuilt(child, values) for key, child in children.items()}
    if isinstance(model, tuple | list):
        make: Any = getattr(model, "_make", type(model))
        return make(parts.values())
    made = copy(model)
    for key, part in parts.items():
        (type(made).__setitem__ if isinstance(made, dict) else object.__setattr__)(made, key, part)
    return made


def with_new_containers(value: Any) -> Any:
    return rebuilt(value, iter(leaves(value)))
