"""Measures the decoder's matrices, whatever their format."""

from typing import Any

import numpy as np

import qcc
from qcc.symbolic.dtypes import F32, Array

_CHUNK_ELEMENTS = 2**19


def row_norms(matrix: Any, lora: Any, gains: Any = 1) -> Array:
    """Returns the 2-norm of each row of `(matrix + up @ down) * gains`, in float64. Only a few rows
    are dequantized at a time."""
    count, width = matrix.shape
    norms, step = np.empty(count), max(1, _CHUNK_ELEMENTS // width)
    for start in range(0, count, step):
        ids = np.arange(start, min(start + step, count))
        rows = matrix[ids].astype(F32) if isinstance(matrix, np.ndarray) else qcc.take(matrix, ids)
        with np.errstate(all="ignore"):
            rows = (rows + lora.up[ids] @ lora.down if lora else rows) * gains
            norms[ids] = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=float))
    return norms
