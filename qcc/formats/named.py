"""The formats that `weights=` names, and which of them suits a matrix."""

from collections.abc import Mapping
from typing import Any, cast

from qcc.formats import gguf
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.precision import EVERY_WEIGHT, Rules

HALVES = "bfloat16", "float16"
_OF_ANY_WIDTH = "int8", "int4", *HALVES, "FP8"
_FOR_OTHER_WIDTHS = {
    "Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}  # fmt: skip
"""What llama.cpp uses where a row is not whole blocks of 256."""


def checked_name(name: Any) -> str:
    """Takes a name in any case, or a member of the `gguf` package's enumeration."""
    if isinstance(name, Mapping):
        raise InvalidType("weights= is one format's name here, and cannot be a dict")
    text, known = str(getattr(name, "name", name)), (*_OF_ANY_WIDTH, *gguf.FORMATS)
    for candidate in known:
        if candidate.upper() == text.upper():
            return candidate
    if text.upper() in gguf.TYPES:
        raise InvalidValue(f"qcc reads the type {text.upper()}, but cannot round to it")
    raise InvalidValue(f"the type {text!r} is not supported; qcc has {', '.join(known)}, or None")


def for_width(name: str, k: int) -> str | None:
    """Returns the format for rows of k elements, or None if they are not whole blocks of any."""
    if name in _OF_ANY_WIDTH:
        return name
    candidates = name, _FOR_OTHER_WIDTHS.get(name, name)
    return next((n for n in candidates if k % gguf.FORMATS[n].elements == 0), None)


def checked_rules(weights: Any) -> Rules:
    if weights is None:
        return ()
    if not isinstance(weights, Mapping):
        return ((EVERY_WEIGHT, checked_name(weights)),)
    rules = cast(Mapping[Any, Any], weights).items()
    for pattern in (pattern for pattern, _ in rules if not isinstance(pattern, str)):
        raise InvalidType(f"weights: a pattern is a string such as '*.dense.*', got {pattern!r}")
    return tuple((key, None if name is None else checked_name(name)) for key, name in rules)
