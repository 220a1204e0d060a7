"""MXFP4 and NVFP4 as checkpoints hold them: pairs of E2M1 codes, and scales in another tensor."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qcc.formats.gguf import HALF_E8M0, TWICE_E2M1
from qcc.formats.layout import Format
from qcc.frontend.builders import views
from qcc.frontend.builders.blocks.fields import Field, packed
from qcc.frontend.builders.blocks.weights import Decoded, Grouped, RowScaled, Weight
from qcc.frontend.graph import Node, kept
from qcc.runtime.arguments import as_array
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import E4M3, E8M0, F32, U8, Array, DType

_HALF_E4M3 = (np.arange(256, dtype=U8).view(E4M3).astype(float) / 2).tolist()


@dataclass(frozen=True, eq=False)
class _Fp4:
    group: int
    scale_dtype: DType
    scales: list[float]

    def decode(self, k: int, *tensors: Node) -> Decoded:
        (pairs, scales), scale = tensors, Field(packed(0, 8), "bfloat16", self.scales)
        codes = Field(packed(0, 4, self.group), table=TWICE_E2M1)
        parts = Format(self.group // 2, codes, [scale]).decode(k, pairs)
        values = views.reshaped(scale.decode(views.expand_dims(scales, -1)), scales.shape)
        return replace(parts, scales=[Grouped(values, self.group)])

    def read(self, weight: Any, scale: Any) -> Weight:
        pairs, scales = as_array(weight, "weight"), as_array(scale, "scale")
        if pairs.dtype != U8 or scales.dtype not in (U8, self.scale_dtype):
            raise InvalidType(
                f"the weight must be uint8, and its scales that or {self.scale_dtype}; got "
                f"{pairs.dtype} and {scales.dtype}"
            )
        size = self.group // 2
        shape = *scales.shape[:-1], size * (scales.shape or [0])[-1]
        if scales.ndim not in (2, 3) or pairs.shape not in (shape, (*scales.shape, size)):
            raise InvalidValue(
                f"{size} bytes of a row share a scale, so a weight of shape {pairs.shape} does not "
                f"go with scales of shape {scales.shape}"
            )
        tensors = kept(pairs.reshape(shape)), kept(scales.view(U8))
        return Weight((*shape[:-1], 2 * shape[-1]), self, tensors, pairs.nbytes + scales.nbytes)


_MXFP4, _NVFP4 = _Fp4(32, E8M0, HALF_E8M0), _Fp4(16, E4M3, _HALF_E4M3)


def from_mxfp4(weight: Any, scale: Any) -> Weight:
    """Reads uint8 rows with two codes to a byte, low first, and an E8M0 scale for each 32 codes.
    The rows may be cut into those blocks, as gpt-oss's are. One more axis gives a stack."""
    return _MXFP4.read(weight, scale)


def from_nvfp4(weight: Any, scale: Any, global_scale: Any = 1.0) -> Weight:
    """Reads the same rows, with an E4M3 scale for each 16 codes, and one more for each matrix."""
    return times(_NVFP4.read(weight, scale), as_array(np.asarray(global_scale), "global_scale"))


def times(weight: Weight, scale: Array) -> Weight:
    """Multiplies a matrix by a number, or each of a stack by its own."""
    if scale.size not in (1, np.prod(weight.shape[:-2])):
        raise InvalidValue(f"a weight of shape {weight.shape} cannot have {scale.size} scales")
    by_matrix = scale.astype(F32).reshape(-1, *[1] * (len(weight.shape) - 1))
    tensors = *weight.tensors, np.broadcast_to(by_matrix, (*weight.shape[:-1], 1)).copy()
    return Weight(weight.shape, RowScaled(weight.encoding), tensors, weight.nbytes + scale.nbytes)
