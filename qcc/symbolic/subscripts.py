"""One step of an einsum: a letter for each axis of one or two operands, and of the result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F64, FLOATS, I64, Array, DType
from qcc.symbolic.expr import Expr
from qcc.symbolic.shapes import Shape, show

_FORM = re.compile(r"([A-Za-z]*(?:,[A-Za-z]*)?)->([A-Za-z]*)")


@dataclass(frozen=True)
class Equation:
    inputs: tuple[str, ...]
    output: str

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"

    @staticmethod
    @cache
    def parse(text: str) -> "Equation":
        if not (match := _FORM.fullmatch(text)):
            raise InvalidValue(f"expected subscripts such as 'ik,kj->ij', got {text!r}")
        equation = Equation(tuple(match[1].split(",")), match[2])
        if len(set(match[2])) < len(match[2]) or not set(match[2]) <= set(match[1]):
            raise InvalidValue(
                f"in {text!r}, the result's letters must differ and be the operands'"
            )
        if bool(equation.summed) != (len(equation.inputs) == 2):
            raise InvalidValue(
                f"in {text!r}, a letter is summed if and only if there are 2 operands"
            )
        return equation

    @property
    def summed(self) -> str:
        return "".join(dict.fromkeys(c for c in "".join(self.inputs) if c not in self.output))

    def sizes(self, shapes: Sequence[Shape]) -> dict[str, Expr]:
        sizes: dict[str, Expr] = {}
        fits = [len(letters) for letters in self.inputs] == [len(shape) for shape in shapes]
        for letters, shape in zip(self.inputs, shapes, strict=False):
            pairs = zip(letters, shape, strict=False)
            fits = fits and all(sizes.setdefault(c, size) == size for c, size in pairs)
        if not fits:
            raise InvalidValue(f"'{self}' does not fit shapes {' and '.join(map(show, shapes))}")
        return sizes

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(map(self.sizes(shapes).__getitem__, self.output))

    def compute(self, arrays: Sequence[Array], dtype: DType) -> Array:
        """Evaluates the einsum in NumPy, accumulating in 64 bits."""
        if len(arrays) == 1:
            bits = arrays[0].view(f"u{dtype.itemsize}")
            return np.asarray(np.einsum(str(self), bits)).view(dtype)
        wide = [array.astype(F64) for array in arrays]
        sums = np.asarray(np.einsum(str(self), *wide, optimize=True))
        return (sums if dtype in FLOATS else sums.astype(I64)).astype(dtype)
