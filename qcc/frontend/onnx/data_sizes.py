"""Makes sizes of integers that a model computes from its data, such as a sum of durations."""

from copy import copy

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import control, slicing, views
from qcc.frontend.builders.arithmetic import cast, clip
from qcc.frontend.graph import Node, ancestry, constant, shared, solver
from qcc.frontend.onnx.model import Model
from qcc.runtime.signature import ENDLESS
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import I64, INTEGERS, Array
from qcc.symbolic.expr import Expr, product

_MOST = 2 * shapes.MAX_RANK
_NEVER_NEGATIVE = "ConstantOfShape", "Expand", "Tile", "Split", "TopK", "OneHot", "Resize"
"""The operators that would refuse a negative size anyway."""
_MOVING = "reshape", "transpose", "slice", "broadcast", "concat"
_POSITIVE = "abs", "exp", "sigmoid", "sqrt", "argsort"
_KEEPING_SIGN = (
    *_MOVING, "window", "cast", "add", "mul", "div", "floordiv", "minimum", "floor", "ceil",
    "round", "reduce_axis", "scan",
)  # fmt: skip


def sizes_of(model: Model, node: Node, operator: str) -> Array:
    """Binds only the elements that come from data. The others stay what they were."""
    if node.dtype not in INTEGERS or not _is_short(node):
        shown = f"{node.dtype}{shapes.show(node.shape)}"
        raise InvalidValue(f"sizes from data are up to {_MOST} integers, and these are {shown}")
    if node in model.constants or node.array is not None:
        return np.asarray(np.frompyfunc(Expr.of, 1, 1)(eager.compute(node).astype(object)), object)
    if node.op == "dim":
        return np.array(node.fields["at"][0], object)
    is_widening = node.op == "cast" and node.dtype == I64 and node.operands[0].dtype in INTEGERS
    if (node.op in _MOVING or is_widening) and all(map(_is_short, node.operands)):
        return _moved(node, [sizes_of(model, operand, operator) for operand in node.operands])
    has_sign = operator not in _NEVER_NEGATIVE and not _is_never_negative(node)
    manner = has_sign, operator == "Slice"
    return shared((sizes_of, node, manner), lambda: _bound(model, node, *manner))


def _is_short(node: Node) -> bool:
    return node.is_static and product(node.shape).at({}) <= _MOST


def _moved(node: Node, parts: list[Array]) -> Array:
    """Runs the op on the sizes' positions in one list."""
    pool, on_positions = np.concatenate([part.ravel() for part in parts]), copy(node)
    starts = np.cumsum([0, *(part.size for part in parts)])
    pairs = zip(starts, parts, strict=False)
    places = (start + np.arange(part.size).reshape(part.shape) for start, part in pairs)
    on_positions.operands, on_positions.dtype = tuple(map(constant, places)), I64
    on_positions.serial = max(operand.serial for operand in on_positions.operands) + 1
    return np.asarray(pool[eager.compute(on_positions)], object)


def _bound(model: Model, node: Node, has_sign: bool, is_bound_of_slice: bool) -> Array:
    """As an input's element does, a number with a sign becomes the difference of two sizes."""
    sizes = np.empty([size.at({}) for size in node.shape], object)
    for number in range(sizes.size):
        value = slicing.index(views.reshape(node, -1), number) if node.shape else node
        if is_bound_of_slice:
            value = clip(cast(value, I64), -ENDLESS, ENDLESS)
        if not has_sign:
            sizes.flat[number] = control.as_size(value)
            continue
        above, below = control.as_signed(value)
        model.element_sizes.update((str(above), str(below)))
        sizes.flat[number] = above - below
    return sizes


def _is_never_negative(root: Node) -> bool:
    """Overflow may prove it wrong, and the call is then refused."""
    known = set[Node]()
    for node in ancestry([root], callees=False):
        given = [operand in known for operand in node.operands]
        if node.dtype.kind in "bu" or node.op in _POSITIVE:
            holds = True
        elif node.array is not None:
            holds = node.array.size <= _MOST and bool((node.array >= 0).all())
        elif node.op in ("dim", "iota"):
            holds = all(map(solver().proves, node.fields["at"]))
        elif node.op in ("select", "take"):
            holds = all(given[1:] if node.op == "select" else given[:1])
        else:
            holds = any(given) if node.op == "maximum" else node.op in _KEEPING_SIGN and all(given)
        known.update([node] * holds)
    return root in known
