"""The options of `qcc.compile` that change how a model is imported."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from qcc.runtime.signature import checked_size_value
from qcc.support import notices
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.precision import FAST, Precision


class Occasion(NamedTuple):
    """A call that a model is imported again for."""

    shapes: tuple[tuple[int, ...], ...] = ()
    broadcasts_late: bool = False
    aliases: tuple[tuple[int, int], ...] = ()
    """Each output that is written over an input, with that input."""


@dataclass(frozen=True)
class ImportOptions:
    per_token: bool
    """Whether dynamic quantizers get a scale for each row."""
    precision: Precision
    fixed: Mapping[str, int]
    """Static sizes for some of the model's dimensions."""
    occasion: Occasion = Occasion()  # noqa: RUF009

    @staticmethod
    def of(activation_scales: Any, precision: Precision, sizes: Any) -> "ImportOptions":
        """Checks the arguments of `qcc.compile` that have these names."""
        fixed = _checked_sizes(sizes)
        return ImportOptions(_is_per_token(activation_scales), precision, fixed)

    @property
    def fast(self) -> bool:
        """Whether products by block-quantized weights may round their activations."""
        return self.precision.level == FAST

    def warn_if_unused(self, has_row_scales: bool) -> None:
        if self.per_token and not has_row_scales:
            notices.warn(
                'activation_scales="per_token" changes nothing: no product in this model has a '
                "dynamically quantized left operand"
            )


def _is_per_token(scales: Any) -> bool:
    if not isinstance(scales, str | None) or scales not in (None, "per_token"):
        raise InvalidValue(f"activation_scales must be 'per_token' or None, got {scales!r}")
    return scales == "per_token"


def _checked_sizes(sizes: Any) -> dict[str, int]:
    """Returns them in order of name, since they are part of a key in the cache."""
    if not isinstance(sizes, Mapping | None):
        raise InvalidType(f"sizes must be a dict such as {{'batch': 1}}, got {sizes!r:.60}")
    given: dict[str, Any] = dict(sizes or {})  # pyright: ignore[reportUnknownArgumentType]
    checked = {name: checked_size_value(f"size {name}", value) for name, value in given.items()}
    return dict(sorted(checked.items()))
