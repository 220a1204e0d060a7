"""Sees a stage's loops as the rows and columns of a tile, however `collapse` has arranged them."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import cast

from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.kernel import Access, ContractOp, FoldOp, MapOp
from qcc.dialects.types import memory_of
from qcc.passes.tile.tiling.window import exprs_at
from qcc.symbolic.expr import ONE, ZERO, Expr, Var, upper_bound
from qcc.symbolic.indexing import recombine

Point = Callable[[Expr, Expr], tuple[Expr, Expr, Expr]]
"""Gives the values of a stage's loops at a row and a column."""


@dataclass(frozen=True)
class Frame:
    point: Point
    rows: Expr
    columns: Expr

    def indices(self, op: MapOp, row: Expr, column: Expr) -> dict[SSAValue, Expr]:
        return dict(zip(op.block.args, self.point(row, column), strict=True))


def frame_of(op: MapOp, height: int, held: Container[SSAValue]) -> Frame | None:
    """Returns the frame in which a stage reaches only its own row of each held buffer: at its own
    column, along a fold, or in a vector."""
    fitting = (
        frame
        for frame in _candidates(op, height)
        if upper_bound(frame.rows) == height and upper_bound(frame.columns)
        if all(_is_aligned(a, frame, height) for a in accesses(op) if a.tensor in held)
    )
    return next(fitting, None)


def accesses(op: MapOp | FoldOp) -> list[Access]:
    return [inner for inner in op.walk() if isinstance(inner, Access)]


def width_of(buffer: SSAValue, height: int) -> int:
    return (memory_of(buffer).elements.constant or 0) // height


def columns_reached(access: Access, frame: Frame) -> Expr:
    fold = access.parent_op()
    return fold.bounds[0] if isinstance(fold, FoldOp) else frame.columns


def _candidates(op: MapOp, height: int) -> Iterator[Frame]:
    batch, rows, columns = op.bounds
    if batch != 1:
        return
    yield Frame(lambda i, j: (ZERO, i, j), rows, columns)
    if rows == 1 and not op.contractions:
        yield Frame(lambda i, _: (ZERO, ZERO, i), columns, ONE)
        width = (upper_bound(columns) or 0) // height
        if width and columns.divisor % width == 0:
            yield Frame(lambda i, j: (ZERO, ZERO, i * width + j), columns // width, Expr.of(width))


def _is_aligned(access: Access, frame: Frame, height: int) -> bool:
    op, fold, width = kernel.kernel_of(access), access.parent_op(), width_of(access.tensor, height)
    if access.exprs("inside") or access.exprs("among") or memory_of(access.tensor).storage:
        return False
    if memory_of(access.tensor).elements != height * width:
        return False
    if isinstance(fold, ContractOp) and access in kernel.reads_of(fold.inputs[1]):
        return False
    if isinstance(fold, FoldOp) and not isinstance(fold, ContractOp) and frame.columns != 1:
        return False
    reached = upper_bound(columns_reached(access, frame))
    row, column = _variable(0, height), _variable(1, cast(int, upper_bound(frame.columns)))
    indices, along = frame.indices(op, row, column), column
    if isinstance(fold, FoldOp):
        indices[fold.block.args[0]] = along = _variable(2, reached or 1)
    offset = recombine(memory_of(access.tensor).offset(exprs_at(access, "at", indices)))
    if width == 1:
        return offset == row and (isinstance(access, kernel.ReadOp) or frame.columns == 1)
    return reached == width and offset == row * width + along


def _variable(number: int, extent: int) -> Expr:
    return ZERO if extent == 1 else Expr.of(Var("digit", number, Expr.of(extent)))
