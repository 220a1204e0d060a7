"""Decides which updates are done in place, now that no kernel will move any more.

    %b = qcc.reuse %cache                 stays, if nothing needs the old %cache afterwards
    qcc.map ... { qcc.store %k to %b }    and else %b is a new buffer, which a kernel first fills

An input is overwritten only on the way to the value that `qcc.commit` gives it, and only after
every check of an index, so that a refused call changes nothing. Where that fails, its new value is
built in the arena, and copied back at the end. On a GPU, the stores test the flags themselves.

The same goes for each function that updates its arguments, as a loop's body does its state. To its
caller, such a call is the one writer of those buffers.
"""

from functools import partial, reduce
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from qcc.dialects import control, graph, kernel, module, tile
from qcc.dialects.base import ancestor_in, expect
from qcc.dialects.builder import named
from qcc.dialects.graph import CommitOp
from qcc.dialects.kernel import MapOp, ReadOp, ReuseOp, StoreOp
from qcc.dialects.types import BufferType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.settings import Settings
from qcc.symbolic.dtypes import BOOL, NARROW, unsigned_like


def reuse_buffers(program: ModuleOp, settings: Settings) -> None:
    constant, entry = kernels.constants(program), module.entry(program)
    for function in module.bodies(program):
        ops = list(function.body.ops)
        # Only a straight program promises that a failed call has written nothing.
        is_straight = not any(isinstance(op, control.Structured) for op in ops)
        promises = function is entry and is_straight
        checks = [op for op in ops if isinstance(op, graph.AssertOp) and promises]
        _decide(ops, checks, constant)
        if settings.target.is_gpu:  # its launches go on, and only the call's end reads the flags
            _guard_stores(ops, list(dict.fromkeys(op.flag for op in checks)))


def _decide(ops: list[Operation], checks: list[graph.AssertOp], constant: set[Operation]) -> None:
    order = {op: number for number, op in enumerate(ops)}
    commits = [op for op in ops if isinstance(op, CommitOp)]
    committed = {op: commit.input for commit in commits for op in _history(commit.value)}
    first_tests = {op.flag: order[op] for op in reversed(checks)}
    checked = max(first_tests.values(), default=-1)
    for op in (op for op in ops if isinstance(op, ReuseOp)):
        writers, origin = sorted(_writers(op), key=order.__getitem__), original(op.source)
        if isinstance(origin, BlockArgument):
            is_free = committed.get(op) is origin and order[writers[0]] > checked
        else:
            is_free = origin.owner not in constant
        if not (is_free and _is_last_use(op, writers, order)):
            _copy_first(op, writers[0])
    for commit in commits:
        if original(commit.value) is not commit.input:
            _copy_back(commit)


def _guard_stores(ops: list[Operation], flags: list[SSAValue]) -> None:
    commits = [op for op in ops if isinstance(op, CommitOp) and flags]
    for update in (update for commit in commits for update in _history(commit.value)):
        for store in _stores(update):
            _keep_if_flagged(store, flags)


def original(value: SSAValue) -> SSAValue:
    """Returns the value whose memory this one has."""
    return updates[-1].source if (updates := _history(value)) else value


def _history(value: SSAValue) -> list[ReuseOp]:
    found: list[ReuseOp] = []
    while isinstance(value.owner, ReuseOp):
        found.append(value.owner)
        value = value.owner.source
    return found


def _stores(op: Operation) -> list[StoreOp]:
    return [user for user in kernels.users(op) if isinstance(user, StoreOp)]


def _writers(op: ReuseOp | tile.AllocOp) -> list[Operation]:
    """Returns the call or the kernel that writes, or the pieces that the kernel was split into."""
    calls = [
        u.operation for u in op.result.uses if u.index in control.updated_positions(u.operation)
    ]
    writers = [*calls, *dict.fromkeys(map(kernel.kernel_of, _stores(op)))]
    expect(writers, "a qcc.store writes the buffer of a qcc.reuse")
    return writers


def _is_last_use(op: ReuseOp, writers: list[Operation], order: dict[Operation, int]) -> bool:
    """A kernel that writes may itself read the old value, at the very elements that it writes."""
    written = {(store.parent, store.exprs("at")) for store in _stores(op) if not store.among}

    def is_done(user: Operation) -> bool:
        if isinstance(user, CommitOp):
            return user.value is not op.source
        if isinstance(user, ReuseOp):  # a loop may start two of its states from one value
            return user is op
        if isinstance(user, ReadOp) and user.parent_op() in writers:
            return user.is_plain and (user.parent, user.exprs("at")) in written
        return order.get(cast(Operation, ancestor_in(op.parent, user)), -1) < order[writers[0]]

    return all(is_done(use.operation) for use in op.source.uses)


def _keep_if_flagged(store: StoreOp, flags: list[SSAValue]) -> None:
    """Makes a store write back what is there, if an index has been found out of range."""
    builder, type_ = kernels.before(store), store.value.type
    old = builder.value(ReadOp, store.values[1:], type_, **store.fields())
    strays = (builder.cast(kernels.read(builder, flag, []), BOOL) for flag in flags)
    bits = unsigned_like(dtype_of(type_)) if dtype_of(type_) in NARROW else dtype_of(type_)
    choices = builder.bitcast(old, bits), builder.bitcast(store.value, bits)
    chosen = builder.select(reduce(partial(builder.apply, "or"), strays), *choices)
    store.operands[0] = builder.bitcast(chosen, dtype_of(type_))


def _copy(source: SSAValue, buffer: SSAValue, place: Operation, name: kernels.Name) -> None:
    builder = kernels.before(place)

    def body(at: Indices) -> None:
        builder.make(StoreOp, [kernels.read(builder, source, at), buffer], at=at)

    kernels.located(kernels.make_map(builder, name, kernels.axes(source), [], body), place)


def _copy_first(op: ReuseOp, writer: Operation) -> None:
    buffer = kernels.before(op).make(tile.AllocOp, [], op.result_types).result
    is_whole = isinstance(writer, MapOp) and writer.bounds == memory_of(buffer).shape
    if not is_whole or cast(MapOp, writer).ordered:  # or none of it is left
        _copy(op.source, buffer, op, _helper_name(op.result, writer, "copy"))
    kernels.replace(op, [buffer])


def _helper_name(buffer: SSAValue, writer: Operation, role: str) -> kernels.Name:
    if isinstance(writer, MapOp):
        return kernels.helper_name(writer, role)
    position = list(writer.operands).index(buffer)
    return kernels.Name(f"{control.callees(writer)[0]}_{role}{position}")


def _copy_back(commit: CommitOp) -> None:
    writers = _writers(cast(ReuseOp, commit.value.owner))
    served = next(op for op in writers if not (isinstance(op, MapOp) and op.role))
    type_ = BufferType(memory_of(commit.input))
    buffer = kernels.before(commit).make(ReuseOp, [commit.input], [type_]).result
    _copy(
        commit.value,
        named(buffer, "state"),
        commit,
        _helper_name(commit.value, served, "copy_back"),
    )
    commit.operands[0] = buffer
