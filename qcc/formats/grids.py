"""GGUF's types whose codes come from a grid: IQ1, IQ2 and IQ3. The `gguf` package has the grids.

A run of 4 or 8 weights shares an index into the grid, which gives their magnitudes, and they have
signs beside it. Both are looked up while compiling, so a program holds plain codes of 2 to 4
bits.
"""

from collections.abc import Callable
from importlib import import_module

import numpy as np

from qcc.formats.layout import Format
from qcc.frontend.builders.blocks.fields import Codebook, Field, half, packed
from qcc.support.extras import require
from qcc.symbolic.dtypes import Array


def _grid(name: str) -> tuple[Array, Array]:
    """Returns the values that a grid has, and the number of each of its entries among them."""
    require("llm", f"the type {name}", "gguf")
    kind = getattr(import_module("gguf.quants"), name)
    kind.init_grid()
    values, numbers = np.unique(kind.grid, return_inverse=True)
    return values, numbers.reshape(kind.grid_shape)


def _signed(name: str, index: Array, signs: Array) -> Codebook:
    """Each eight weights have eight bits of signs, or seven whose parity is the eighth."""
    values, numbers = _grid(name)
    bits = np.arange(1 << signs.shape[1])[:, None] >> np.arange(signs.shape[1]) & 1
    bits = np.c_[bits, bits.sum(1) % 2][:, :8]
    room = 1 << (len(values) - 1).bit_length()
    table = np.resize(values, room).astype(int).tolist()
    return Codebook([(index, numbers), (signs, room * bits)], [*table, *(-n for n in table)])


def _odd(places: Array, unit: float) -> Field:
    """A scale that is an odd multiple of a unit."""
    return Field(places, "float16", [unit * (2 * n + 1) for n in range(1 << places.shape[1])])


def _signs_and_scales(words: Array, unit: float) -> tuple[Array, list[Field]]:
    """Each word has the signs of four runs, and then their scale."""
    return words[:, :28].reshape(-1, 7), [half(0), _odd(words[:, 28:], unit)]


def _iq2_xxs() -> Format:
    words = packed(2, 64, 8)
    signs, scales = _signs_and_scales(words[:, 32:], 1 / 8)
    return Format(66, _signed("IQ2_XXS", words[:, :32].reshape(-1, 8), signs), scales)


def _iq2_xs() -> Format:
    words, scales = packed(2, 16, 32), [half(0), _odd(packed(66, 4, 16), 1 / 8)]
    return Format(74, _signed("IQ2_XS", words[:, :9], words[:, 9:]), scales)


def _iq2_s() -> Format:
    index = np.hstack([packed(2, 8, 32), packed(66, 2, 32)])
    codes = _signed("IQ2_S", index, packed(34, 8, 32))
    return Format(82, codes, [half(0), _odd(packed(74, 4, 16), 1 / 8)])


def _iq3_xxs() -> Format:
    signs, scales = _signs_and_scales(packed(66, 32, 8), 1 / 4)
    return Format(98, _signed("IQ3_XXS", packed(2, 8, 64), signs), scales)


def _iq3_s() -> Format:
    index = np.hstack([packed(2, 8, 64), packed(66, 1, 64)])
    codes = _signed("IQ3_S", index, packed(74, 8, 32))
    return Format(110, codes, [half(0), _odd(packed(106, 4, 8), 1)])


def _iq1_s() -> Format:
    """Its values are -1, 0 and 1, and each group shifts them up or down by an eighth."""
    words = packed(34, 16, 8)
    index = np.hstack([packed(2, 8, 32), words[:, :12].reshape(-1, 3)])
    codes = Codebook([(index, _grid("IQ1_S")[1])])
    scales = [half(0), _odd(words[:, 12:15], 1)]
    return Format(50, codes, scales, 1, [*scales, Field(words[:, 15:], "float16", (1 / 8, -1 / 8))])


def _iq1_m() -> Format:
    """Here each run has its own shift, which is too short for a group. So it is in the codes."""
    numbers, words = _grid("IQ1_M")[1], packed(48, 16, 4)
    index = np.hstack([packed(0, 8, 32), packed(32, 4, 32)])
    codes = Codebook([(index, np.vstack([numbers, numbers + 4]))], (-7, 1, 9, 9, -9, -1, 7, 7))
    block_scale = Field(words[:, 12:].reshape(1, 16), "float16")
    return Format(56, codes, [block_scale, _odd(words[:, :12].reshape(-1, 3), 1 / 8)])


GRIDS: dict[str, Callable[[], Format]] = {
    "IQ1_S": _iq1_s, "IQ1_M": _iq1_m, "IQ2_XXS": _iq2_xxs, "IQ2_XS": _iq2_xs, "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs, "IQ3_S": _iq3_s,
}  # fmt: skip
