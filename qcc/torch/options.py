"""The options of the back end."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from qcc import targets
from qcc.api import driver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.precision import FAST, Precision


@dataclass(frozen=True)
class BackendOptions:
    freeze: bool = False
    fallback: bool = True
    precision: str = "exact"
    weights: Any = None
    threads: int | None = None
    target: str | None = None
    """By default the tensors decide: "host" or "cuda"."""
    simulate: bool = False

    def __post_init__(self) -> None:
        for name in "freeze", "fallback":
            if not isinstance(value := getattr(self, name), bool):
                raise InvalidType(f"the option {name!r} must be True or False, got {value!r}")
        driver.checked_precision(self.precision, self.weights)
        driver.check_options(self.threads, self.simulate)
        if self.simulate and not (self.target and targets.find(self.target).is_gpu):
            raise InvalidValue("the option 'simulate' needs a GPU as the option 'target'")
        if self.target not in (None, "cuda"):
            targets.find(self.target)

    @staticmethod
    def of(given: Mapping[str, Any] | None, mode: str | None) -> "BackendOptions":
        known = [field.name for field in fields(BackendOptions)]
        if mode not in (None, "default"):
            raise InvalidValue(f"qcc has no mode {mode!r}; its options are {', '.join(known)}")
        for name in (name for name in given or () if name not in known):
            raise InvalidValue(f"qcc has no option {name!r}; it has {', '.join(known)}")
        return BackendOptions(**given or {})

    @property
    def fast(self) -> bool:
        return self.precision == FAST

    @property
    def allowed(self) -> Precision:
        return driver.checked_precision(self.precision, self.weights)

    @property
    def freezes(self) -> bool:
        """Only constant weights can be rounded."""
        return self.freeze or self.weights is not None
