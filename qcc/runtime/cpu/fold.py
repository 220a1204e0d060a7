"""A compiled kernel that folds a large constant."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qcc.runtime.cpu.native import Native
from qcc.runtime.executable import Executable
from qcc.support.arrays import long_lived_zeros
from qcc.symbolic.dtypes import Array
from qcc.targets import host


@dataclass(frozen=True)
class NativeFold:
    """It reads the weights where they lie and writes them where they will stay, on every core."""

    executable: Executable
    """Its one result is flat, in stored order."""

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeFold, (self.executable,)

    @cached_property
    def _native(self) -> Native:
        return Native(self.executable, host.usable_cores())

    def __call__(self, *sources: Array) -> Array:
        signature = self.executable.signature
        pairs = zip(sources, signature.inputs, strict=True)
        (result,) = signature.results
        out = long_lived_zeros(result.shape_at({}), result.dtype)  # it skips rows of padding
        return self._native([array.reshape(p.shape_at({})) for array, p in pairs], out)
