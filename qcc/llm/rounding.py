"""Reads a model's matrices, and rounds them as `weights=` asks."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from qcc import formats
from qcc.formats import Weight, named
from qcc.formats.gguf import FORMATS
from qcc.llm import trees
from qcc.llm.decoder import Decoder
from qcc.llm.layers import Linear
from qcc.llm.stored import Matrix, Stored
from qcc.runtime import cache
from qcc.support import pages, progress
from qcc.support.arrays import as_bytes, is_mapped
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import U8, Array
from qcc.symbolic.precision import EXACT
from qcc.targets import host

RECIPES = {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K"}
"""llama.cpp's mixtures, with the format that most of their matrices get."""
_SENSITIVE = "attn_v", "attn_qkv", "attn_qkv_gate", "attn_kv_b", "ffn_down", "ffn_down_exps"
_FEWEST_SPILLED_WEIGHTS, _FEWEST_SPILLED_BYTES = 2**30, 2**20


def checked_format(name: Any) -> str | None:
    if isinstance(name, str) and name.upper() in RECIPES:
        return name.upper()
    try:
        return None if name is None else named.checked_name(name)
    except InvalidValue as error:
        raise InvalidValue(f"{error}; or a recipe: {', '.join(RECIPES)}") from None


def format_for(matrix: Stored, asked: str | None, layers: int) -> str | None:
    """A recipe gives six bits to the head, and to the sensitive matrices of half of the layers."""
    if asked is None or matrix.role is None:
        return None
    if asked in RECIPES:
        eighth, number = layers // 8, matrix.layer
        is_favoured = not eighth <= number < 7 * layers // 8 or (number - eighth) % 3 == 2
        gets_more = matrix.role == "output" or (is_favoured and matrix.role in _SENSITIVE)
        asked = "Q6_K" if gets_more else RECIPES[asked]
    return named.for_width(asked, matrix.shape[-1])


def with_weights(
    model: Decoder, asked: str | None, precision: str, layers: int, only_floats: bool = False
) -> Decoder:
    """Returns the model with arrays and `Weight`s in the place of what is stored."""
    matrices = list(dict.fromkeys(trees.parts(model, Stored)))
    is_large = sum(np.prod(matrix.shape) for matrix in matrices) >= _FEWEST_SPILLED_WEIGHTS

    def read(matrix: Stored) -> Matrix:
        value = matrix.read()
        if not (only_floats and isinstance(value, Weight)):
            value = _rounded(value, format_for(matrix, asked, layers))
        keep = _spilled if is_large else np.ascontiguousarray
        if isinstance(value, Weight):
            return replace(value, tensors=tuple(keep(np.asarray(t)) for t in value.tensors))
        return keep(value)

    def at_precision(layer: Linear) -> Linear:
        return layer._replace(precision=precision if layer.weight.role else EXACT)

    values: dict[Stored, Matrix] = {}
    with ThreadPoolExecutor(host.usable_cores()) as pool, progress.bar("qcc: quantizing") as show:
        for matrix, value in zip(matrices, pool.map(read, matrices), strict=True):
            values[matrix] = value
            show(len(values) / len(matrices), asked or "")
    return trees.replaced(trees.replaced(model, Linear, at_precision), Stored, values.__getitem__)


def _rounded(matrix: Matrix, name: str | None) -> Matrix:
    if name is None:
        return matrix
    if not isinstance(matrix, Weight):
        rounded = formats.quantize(matrix, name)
        pages.release(matrix)
        return rounded
    is_done = matrix.encoding is FORMATS.get(name)
    return matrix if is_done else formats.quantize(matrix.dequantize(), name)


def _spilled(array: Array) -> Array:
    """Moves a copy into a file with no name, so that memory need hold only the packed weights."""
    array = np.ascontiguousarray(array)
    if array.nbytes >= _FEWEST_SPILLED_BYTES and not is_mapped(array):
        with suppress(OSError), tempfile.TemporaryFile(dir=cache.folder()) as file:
            file.write(as_bytes(array).data)
            file.flush()
            return np.frombuffer(pages.mapped(file), U8).view(array.dtype).reshape(array.shape)
    return array
