"""What a user allows in place of exact float32 products: `precision=` and `weights=`."""

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from qcc.support.errors import InvalidValue

LEVELS = EXACT, HIGH, FAST = "exact", "high", "fast"
"""Each allows all that those before it do."""
EVERY_WEIGHT = "*"


class _Default(str):
    pass


DEFAULT_LEVEL = _Default(EXACT)
"""Exact, unless the source has made a choice."""

Rules = tuple[tuple[str, str | None], ...]
"""Patterns of weights' names, each with a format, or None for weights that stay as they are."""


def checked_level(level: Any) -> str:
    if not isinstance(level, str) or level not in LEVELS:
        raise InvalidValue(f"precision must be 'exact', 'high' or 'fast', got {level!r}")
    return level


@dataclass(frozen=True)
class Precision:
    level: str = DEFAULT_LEVEL
    rules: Rules = ()

    def __bool__(self) -> bool:
        """Whether it allows anything."""
        return self.level != EXACT or bool(self.rules)

    def __str__(self) -> str:
        options = [f'precision="{self.level}"'] * (self.level != EXACT)
        return ", ".join(options + [self.weights_option] * bool(self.rules))

    @property
    def weights_option(self) -> str:
        shown = dict(self.rules) if self.uses_names else dict(self.rules).get(EVERY_WEIGHT)
        return f"weights={shown!r}".replace("'", '"')

    @property
    def uses_names(self) -> bool:
        return any(pattern != EVERY_WEIGHT for pattern, _ in self.rules)

    def pattern_for(self, name: str) -> str | None:
        """Returns the most specific pattern that matches, which spells out the most characters."""
        matching = (p for p, _ in self.rules if p == name or fnmatchcase(name, p))
        return max(matching, key=lambda p: (p == name, len(re.sub(r"[*?]", "", p))), default=None)

    def overridden_by(self, other: "Precision") -> "Precision":
        """Returns it with those options replaced that the other gives."""
        level = self.level if other.level is DEFAULT_LEVEL else other.level
        return Precision(level, other.rules or self.rules)


LARGEST_VALUE = 4095
"""The largest code of attention's values, which leaves 19 bits for the sum of a row's weights."""


def largest_key(depth: int) -> int:
    """Returns the largest int16 code for keys and queries whose scores must fit int32."""
    return min(math.isqrt((2**31 - 1) // depth), 2**15 - 1)
