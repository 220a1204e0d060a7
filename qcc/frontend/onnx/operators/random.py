"""Random numbers: from the call's `seed`."""

import zlib

import numpy as np

from qcc.frontend.builders import layers, ordering, random, reductions, slicing, views
from qcc.frontend.builders.arithmetic import call, cast
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import as_expr, checked_shape
from qcc.frontend.graph import Node, solver
from qcc.frontend.onnx.model import dtype_of
from qcc.frontend.onnx.operation import Operation, operator
from qcc.runtime.signature import SEED
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import F32, F64, FLOATS, I64, DType
from qcc.symbolic.expr import Expr, size
from qcc.symbolic.shapes import Shape


def _key(op: Operation) -> Node:
    """It differs for each call's seed, each node, and each trip of the loops around that."""
    op.model.is_random = True
    own = zlib.crc32(repr((op.proto.output[0], op.attribute("seed", None))).encode())
    return random.key_of([size(SEED), Expr.of(own), *solver().indices])


def _result_type(op: Operation) -> tuple[Shape, DType]:
    like, code = op.optional(0), op.attribute("dtype", 0)
    dtype = dtype_of(code) if code else like.dtype if like else F32
    if dtype not in FLOATS:
        raise InvalidType(f"its result must be floats, not {dtype}")
    return like.shape if like else checked_shape(tuple(map(as_expr, op.attribute("shape")))), dtype


@operator("RandomUniform", "RandomUniformLike")
def uniform(op: Operation) -> Node:
    (shape, dtype), low, high = _result_type(op), op.attribute("low", 0), op.attribute("high", 1)
    drawn = (Term(random.uniform(_key(op), shape, dtype)) * (high - low) + low).astype(dtype)
    if low < high:  # rounding must not reach the end
        drawn = drawn.apply("minimum", np.nextafter(*np.array([high, low], dtype)).item())
    return drawn.node


@operator("RandomNormal", "RandomNormalLike")
def normal(op: Operation) -> Node:
    shape, dtype = _result_type(op)
    mean, scale = op.attribute("mean", 0), op.attribute("scale", 1)
    return cast((Term(random.normal(_key(op), shape, dtype)) * scale + mean).node, dtype)


@operator("Bernoulli")
def bernoulli(op: Operation) -> Node:
    drawn, code = random.uniform(_key(op), op[0].shape, F64), op.attribute("dtype", 0)
    return cast(call(np.less, drawn, op[0]), dtype_of(code) if code else op[0].dtype)


@operator("Multinomial")
def multinomial(op: Operation) -> Node:
    if len(op[0].shape) != 2:
        raise InvalidValue("it takes a row of logits for each member of a batch")
    totals = ordering.scan("sum", layers.softmax(cast(op[0], F64), -1), -1)
    (count,) = checked_shape((as_expr(op.attribute("sample_size", 1)),))
    drawn = Term(random.uniform(_key(op), (totals.shape[0], count), F64)) * Term(totals)[:, -1:]
    ends = views.expand_dims(slicing.index(totals, (..., slice(-1))), 1)
    passed = reductions.total((drawn[..., None] >= ends).node, -1, I64)
    return cast(passed, dtype_of(op.attribute("dtype", 6)))
