"""A format is data: where in a block of bytes its codes and scales lie, and how they combine.

Q4_0 has a float16 scale, and then 32 codes of 4 bits, of which those 16 apart share a byte:

    Format(18, Field(packed(2, 4, 32, apart=16)), [Field(packed(0, 16), "float16")], zero=8)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.frontend.builders import views
from qcc.frontend.builders.blocks.fields import Codebook, Field
from qcc.frontend.builders.blocks.weights import Decoded, Grouped, Weight
from qcc.frontend.graph import Node, kept
from qcc.runtime.arguments import as_array
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import I8, U8

_TABLE = 16


@dataclass(frozen=True, eq=False)
class Format:
    """An element is `product(scales) * (code - zero) + sign * product(offsets)`."""

    size: int
    """The bytes of a block."""
    codes: Field | Codebook
    scales: Sequence[Field]
    zero: int = 0
    offsets: Sequence[Field] = ()
    sign: int = 1

    def __post_init__(self) -> None:
        if not (isinstance(self.scales, Sequence) and isinstance(self.offsets, Sequence)):
            raise InvalidValue("a format's scales and offsets are lists of fields")
        for part in self.codes, *self.scales, *self.offsets:
            inside = 0 <= part.places.min() <= part.places.max() < 8 * self.size
            if not inside or self.elements % part.count:
                raise InvalidValue("each field must lie in the block, and share its codes evenly")
            if part.table is not None and len(part.table) != 1 << part.bits:
                raise InvalidValue(f"a table for {part.bits} bits has {1 << part.bits} entries")
        if not self.scales or self.sign not in (1, -1):
            raise InvalidValue("a format has at least one scale, and a sign of 1 or -1")
        if (table := self.codes.table) is not None:
            if len(table) > _TABLE or not np.array_equal(np.array(table).astype(I8), table):
                raise InvalidValue(f"a table of codes has up to {_TABLE} integers from -128 to 127")

    @property
    def elements(self) -> int:
        return self.codes.count

    @property
    def groups(self) -> int:
        """How many runs of a block have a scale of their own."""
        return int(np.lcm.reduce([part.count for part in (*self.scales, *self.offsets)]))

    def read(self, blocks: Any, name: str = "this format") -> Weight:
        """Makes a weight of uint8 rows, each of which is whole blocks. Three axes give a stack."""
        data = as_array(blocks, "blocks")
        if data.dtype != U8:
            raise InvalidType(f"blocks must be uint8, got {data.dtype}")
        if data.ndim not in (2, 3) or data.shape[-1] % self.size:
            raise InvalidValue(
                f"{name} takes rows of whole blocks of {self.size} bytes, got shape {data.shape}"
            )
        shape = *data.shape[:-1], data.shape[-1] // self.size * self.elements
        return Weight(shape, self, (kept(data),), data.nbytes)

    def decode(self, k: int, *tensors: Node) -> Decoded:
        rows, count = tensors[0].shape[:-1], k // self.elements
        blocks = views.reshape(tensors[0], [*rows, count, self.size])

        def grouped(part: Field) -> Grouped:
            values = views.reshape(part.decode(blocks), [*rows, count * part.count])
            return Grouped(values, self.elements // part.count)

        codes, zero = self._codes(blocks)
        scales, offsets = ([*map(grouped, parts)] for parts in (self.scales, self.offsets))
        codes = views.reshape(codes, [*rows, k])
        return Decoded(codes, scales, zero, offsets, self.sign, self.codes.bits)

    def _codes(self, blocks: Node) -> tuple[Node, int]:
        """Returns the codes and their zero point. A table of small integers is made unsigned, for
        which there are faster instructions."""
        if (table := self.codes.table) is None:
            return self.codes.decode(blocks), self.zero
        low = int(min(table)) if max(table) - min(table) < 128 else 0
        entries = tuple(int(entry) - low for entry in np.resize(table, _TABLE))
        raw = self.codes.raw(blocks)
        return Node("lookup", (raw,), I8, raw.shape, {"table": entries}), self.zero - low
