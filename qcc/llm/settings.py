"""A checkpoint's settings, whichever kind of file they came from."""

from collections.abc import Mapping
from typing import Any

from qcc.support.errors import InvalidFile, InvalidValue

MOST_LAYERS = 512
LONGEST_CONTEXT = 2**32
_LARGEST_SIZE = 2**24
_LARGEST_HEAD_DIM = 2**12

Names = Mapping[str, str | tuple[str, ...]]
"""What a file calls some settings or tensors. Of several names, the first that it has counts."""


def alternatives(names: Names, key: str) -> tuple[str, ...]:
    found = names.get(key, key)
    return (found,) if isinstance(found, str) else found


def as_count(value: Any) -> Any:
    """Some tools write a whole number as 8.0. Any other value is returned as it is."""
    return int(value) if type(value) is float and value.is_integer() else value


class FileSettings:
    """A file's settings, each checked as it is read. None counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", names: Names | None = None):
        """`names` has what the file calls some of the keys."""
        self._values, self._prefix, self._names = values, prefix, names or {}
        self.asked: set[str] = set()

    def name(self, key: str) -> str:
        spellings = [self._prefix + name for name in alternatives(self._names, key)]
        return next((n for n in spellings if self._values.get(n) is not None), spellings[0])

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        value = self._values.get(self.name(key))
        return default if value is None else value

    def count(self, key: str, default: int = 0) -> int:
        """Reads a size that may be 0."""
        return self.size(key, default) if self.get(key, default) else 0

    def per_layer(self, key: str, layers: int) -> list[Any] | None:
        """Reads a list with an entry for each layer, if the setting is a list."""
        if not isinstance(values := self.get(key), list):
            return None
        if len(values) < layers:
            raise InvalidFile(f"{self.name(key)} has {len(values)} entries, for {layers} layers")
        return values[:layers]

    def of_layer(self, key: str, number: int) -> "FileSettings":
        """Returns the settings with one that may be a list replaced by a layer's entry."""
        values = self.per_layer(key, number + 1)
        own = {self.name(key): values[number]} if values else {}
        return FileSettings({**self._values, **own}, self._prefix, self._names)

    def size(self, key: str, default: int | None = None, most: int = _LARGEST_SIZE) -> int:
        value = as_count(self.get(key, default))
        if type(value) is not int or not 0 < value <= most:
            raise self._refusal(key, f"an integer from 1 to {most}", value)
        return value

    def head_dim(self, key: str, default: int) -> int:
        if (value := self.size(key, default, _LARGEST_HEAD_DIM)) % 2:
            raise self._refusal(key, "even", value)
        return value

    def window(self, key: str) -> int:
        """Some files turn a window off by making it huge."""
        return min(self.size(key, most=2**63), _LARGEST_SIZE)

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 <= value < 2**100:
            raise self._refusal(key, "a number that is not negative", value)
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            raise self._refusal(key, "positive", value)
        return value

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.get(key, {}), dict):
            raise self._refusal(key, "an object", value)
        return value

    def only(self, key: str, *allowed: Any) -> Any:
        """Refuses a setting that qcc would not honour. The first allowed value is the default."""
        if (value := self.get(key, allowed[0])) not in allowed:
            known = ", ".join(map(repr, allowed))
            raise InvalidValue(
                f"{self.name(key)} = {value!r:.80} is not supported; qcc has {known}"
            )
        return value

    def _refusal(self, key: str, wanted: str, value: Any) -> InvalidFile:
        problem = "is missing" if value is None else f"must be {wanted}, got {value!r:.80}"
        return InvalidFile(f"the setting {self.name(key)} {problem}")
