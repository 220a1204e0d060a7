"""Expands `qcc.pick`, `qcc.ragged` and `qcc.unsort` into scalar code with loaded indices."""

from xdsl.ir import SSAValue

from qcc.dialects import graph, kernel, routing
from qcc.dialects.builder import Builder
from qcc.dialects.types import SCALARS, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import product


def picked_element(builder: Builder, op: routing.PickOp, at: Indices) -> SSAValue:
    return _member_element(builder, op.stack, op.indices, at)


def ragged_element(builder: Builder, op: routing.RaggedOp, at: Indices) -> SSAValue:
    batch, row, *_ = at
    count = builder.load_index(op.counts, [batch], memory_of(op.source).shape[1] + 1, "rows")
    value = kernels.read(builder, op.source, at)
    fields = {"where": (count - row - 1,), "unread": _is_only_gathered(op.result) or None}
    return builder.value(kernel.LiveOp, [value], value.type, **fields)


def unsorted(builder: Builder, op: routing.UnsortOp) -> SSAValue:
    """Scatters the rows into a buffer, so that their producer stores them there itself."""
    memory = memory_of(op.result)
    buffer = kernels.allocate(builder, memory, op.result.name_hint)

    def body(at: Indices) -> None:
        batch, row, column = at
        count = builder.load_index(op.counts, [batch], memory_of(op.source).shape[1] + 1, "rows")
        value, live = kernels.read(builder, op.source, at), (count - row - 1,)
        value = builder.value(kernel.LiveOp, [value], value.type, where=live, unread=True)
        operands = value, buffer, kernels.read(builder, op.places, [batch, row])
        among = product(memory.shape[:-1]), memory.shape[-1]
        builder.make(kernel.StoreOp, operands, at=[column], among=among, inside=live)

    kernels.make_map(builder, "unsort", kernels.axes(op.source), [], body)
    return buffer


def _is_only_gathered(value: SSAValue) -> bool:
    return all(
        isinstance(user, graph.TakeOp)
        or (isinstance(user, graph.ReshapeOp) and _is_only_gathered(user.result))
        for user in (use.operation for use in value.uses)
    )


def takes_matrices(op: graph.TakeOp) -> bool:
    """Whether a gather is the `w[ids]` of `x @ w[ids]`, and so need not copy the matrices."""
    is_stack = op.axis.data == 0 and len(memory_of(op.table).shape) == 3
    is_folded = isinstance(op.indices.owner, graph.ConstantOp)
    return is_stack and not is_folded and _is_only_rhs(op.result)


def _is_only_rhs(value: SSAValue) -> bool:
    """Whether a tensor's matrices are used only as right operands, transposed or not."""
    *batch, row, column = range(len(memory_of(value).shape))
    for use in value.uses:
        user = use.operation
        if isinstance(user, graph.TransposeOp) and user.order.data == (*batch, column, row):
            if not _is_only_rhs(user.result):
                return False
        elif not (isinstance(user, graph.MatmulOp) and use.index == 1):
            return False
    return True


def taken_matrices(builder: Builder, op: graph.TakeOp) -> SSAValue:
    """Builds a gather as a pick, whose indices first count from the end if they are negative."""
    count = memory_of(op.table).shape[0]

    def from_start(at: Indices) -> SSAValue:
        index = kernels.read(builder, op.indices, at)
        end = kernels.index_value(builder, count)
        is_negative = builder.apply("lt", index, builder.literal(0, SCALARS[I64]))
        return builder.select(is_negative, builder.apply("add", index, end), index)

    indices = kernels.make_tensor(builder, "indices", kernels.axes(op.indices), from_start)
    return kernels.make_tensor(
        builder,
        "take",
        kernels.axes(op.result),
        lambda at: _member_element(builder, op.table, indices, at),
    )


def _member_element(builder: Builder, stack: SSAValue, indices: SSAValue, at: Indices) -> SSAValue:
    rank = len(memory_of(indices).shape)
    member = builder.load_index(indices, at[:rank], memory_of(stack).shape[0], "member")
    return kernels.read(builder, stack, [member, *at[rank:]])
