"""Taint tracking: which characters of a string came from the caller, and which from the template.

A string's shadow is as long as the string, and has "?" where the caller's characters are:

    string  <|im_start|>user Hi <|im_end|><|im_end|>
    shadow  <|im_start|>user ?? ??????????<|im_end|>

The template sees only the strings, so it renders exactly what it would without tracking. Most
operations are simply repeated on the shadows. Those whose result depends on the characters, such as
`strip` and `split`, are methods of `Traced`. What neither can account for counts as the caller's.
"""

import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from functools import cached_property
from types import NoneType
from typing import Any

from jinja2 import Environment, Undefined
from jinja2.nodes import EvalContext
from jinja2.runtime import Context, LoopContext
from markupsafe import Markup, escape

_HIDDEN = re.compile(r"""[^\s"'\\]""")
"""Blanks, quotes and backslashes stay, so that indenting or escaping keeps a shadow in step."""
_WITHOUT_CALLERS_TEXT = int, float, NoneType, range, Undefined, Environment, Context, EvalContext


def _cutting(name: str) -> Callable[..., Any]:
    """Makes a method of `Traced` out of one of `str` that returns substrings, in their order."""

    def method(self: "Traced", *args: Any, **kwargs: Any) -> Any:
        result = getattr(super(Traced, self), name)(*args, **kwargs)
        if isinstance(result, str):
            start = self.rfind(result) if name == "removeprefix" else self.find(result)
            return _traced(result, self._shadow[start : start + len(result)])
        separator = args[0] if args else kwargs.get("sep")
        gap = len(separator or "") if name.endswith("split") else 0
        pieces, start = [], 0
        for piece in result:
            start = self.find(piece, start)
            pieces.append(_traced(piece, self._shadow[start : start + len(piece)]))
            start += len(piece) + gap
        return type(result)(pieces)

    method.__name__ = name
    return method


class Traced(str):
    """A string with a shadow. Unless it is given one, all of it is the caller's."""

    @cached_property
    def _shadow(self) -> str:
        return _HIDDEN.sub("?", self)

    def __str__(self) -> str:
        return self

    def __getitem__(self, key: Any) -> str:
        return _traced(super().__getitem__(key), self._shadow[key])

    def __iter__(self) -> Iterator[str]:
        return map(_traced, super().__iter__(), self._shadow)

    def replace(self, old: str, new: str, count: Any = -1) -> str:
        result = super().replace(old, new, count)
        if not old:
            return result
        return _traced(result, shadow(new).join(map(shadow, self.split(old, count))))

    strip, lstrip, rstrip = map(_cutting, ("strip", "lstrip", "rstrip"))
    removeprefix, removesuffix = map(_cutting, ("removeprefix", "removesuffix"))
    split, rsplit, splitlines = map(_cutting, ("split", "rsplit", "splitlines"))
    partition, rpartition = map(_cutting, ("partition", "rpartition"))


class _TracedMarkup(Traced, Markup):  # pyright: ignore[reportIncompatibleMethodOverride]
    """What the filters `safe` and `escape` give, which escapes whatever is added to it."""


class _Key(str):
    """The shadow of a dict's key. It is still found by the key, and differs from other keys."""

    key: str

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self.key == other


def _traced(text: str, its_shadow: Any) -> Traced:
    made = (_TracedMarkup if isinstance(text, Markup) else Traced)(text)
    if isinstance(its_shadow, str) and len(its_shadow) == len(text):
        made._shadow = str.__str__(its_shadow)
    return made


def shadow(value: Any) -> Any:
    """Returns a value with shadows in place of its strings, or None if it is opaque."""
    if isinstance(value, Traced):
        return Markup(value._shadow) if isinstance(value, Markup) else value._shadow
    if isinstance(value, dict):
        return {_key_shadow(key): shadow(item) for key, item in value.items()}
    if isinstance(value, list | tuple | KeysView | ValuesView | ItemsView):
        return (tuple if isinstance(value, tuple) else list)(map(shadow, value))
    return value if isinstance(value, (str, *_WITHOUT_CALLERS_TEXT)) else None


def _key_shadow(key: Any) -> Any:
    if not isinstance(key, Traced):
        return shadow(key)
    made = _Key(key._shadow)
    made.key = key
    return made


def _reusable(value: Any) -> Any:
    is_used_up = isinstance(value, Iterator) and not isinstance(value, LoopContext)
    return list(value) if is_used_up else value


def apply(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls an operation. If it makes a string, calls it on the shadows too, for that string's."""
    args = tuple(map(_reusable, args))
    result = operation(*args, **kwargs)
    if not isinstance(result, str) or "_shadow" in getattr(result, "__dict__", ()):
        return result
    try:
        its_shadow = operation(*shadow(args), **{k: shadow(v) for k, v in kwargs.items()})
    except MemoryError:
        raise
    except Exception:  # it depends on the caller's characters
        its_shadow = None
    return result if its_shadow == result else _traced(result, its_shadow)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else apply(str, value)


def concatenate(values: Iterable[Any]) -> str:
    texts = list(map(as_text, values))
    return _traced("".join(texts), "".join(map(shadow, texts)))


def add(left: Any, right: Any) -> Any:
    if not (isinstance(left, str) and isinstance(right, str)):
        return left + right
    if isinstance(left, Markup) or isinstance(right, Markup):
        return _traced(left + right, _escaped_shadow(left) + _escaped_shadow(right))
    return concatenate([left, right])


def _escaped_shadow(text: str) -> str:
    """Returns the shadow of a string as that is added to `Markup`."""
    if isinstance(text, Markup):
        return str(shadow(text))
    pairs = zip(str.__iter__(text), shadow(text), strict=True)
    return "".join(mark * len(escape(letter)) for letter, mark in pairs)
