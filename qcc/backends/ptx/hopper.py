"""Hopper's asynchronous instructions. LLVM has no intrinsic for wgmma, so all are inline PTX."""

from collections.abc import Sequence
from itertools import islice

from qcc.backends.llvm import ir
from qcc.backends.llvm.ir import Function, Value, Values, i64
from qcc.backends.ptx.inline import inline_asm
from qcc.symbolic.dtypes import I32
from qcc.targets import Atom

_K_STEPS, LINE_BYTES = 4, 128
_WAIT = "wgmma.wait_group.sync.aligned {};"
_INWARD = "shared::cluster.global.mbarrier::complete_tx::bytes"
_KINDS = {"i32": "r", "i64": "l", "float": "f"}
_DESCRIPTOR_BITS = 1 << 62 | (8 * 128 >> 4) << 32
"""The bits of a wgmma matrix descriptor other than its address: a 128-byte swizzle, and a stride of
1024 bytes between groups of 8 rows."""


def _shared_address(f: Function, pointer: Value) -> Value:
    """Returns a pointer into shared memory as a 32-bit address."""
    return f.convert("ptrtoint", pointer, "i32")


def describe(f: Function, pointer: Value, slab: int) -> Value:
    """A transposed operand has so many bytes from one `slab` of 64 columns to the next."""
    bits = _DESCRIPTOR_BITS | max(slab >> 4, 1) << 16
    address = f.binary("and", f.convert("ptrtoint", pointer, "i64"), i64(0x3FFFF))
    return f.binary("or", f.binary("lshr", address, i64(4)), i64(bits))


def multiply(
    f: Function, atom: Atom, lhs: Value, rhs: Value, acc: Value, transposed: bool
) -> Value:
    """Emits an atom whose left operand is in registers, and waits for it. That is a single asm
    block, so that LLVM never sees one of those registers while it is being read."""
    words = f.words(lhs)
    parts = [words[4 * step :][:4] for step in range(_K_STEPS)]
    start = None if atom.promoted else acc
    result = _wgmmas(f, atom, parts, rhs, start, acc.type, _WAIT.format(0), transposed=transposed)
    return f.binary("fadd", acc, result) if atom.promoted else result


def start_multiplying(
    f: Function, atom: Atom, lhs: Value, rhs: Value, acc: Value | None, type_: str
) -> Value:
    """Starts an atom on two descriptors. With no accumulator, its sums start from zero."""
    return _wgmmas(f, atom, [[step] for step in _along_k(f, lhs)], rhs, acc, type_)


def _along_k(f: Function, descriptor: Value, transposed: bool = False) -> list[Value]:
    """Each step is 32 bytes further along the rows, or 16 rows down. An address counts 16 bytes."""
    distance = 16 * LINE_BYTES if transposed else 32
    return [f.binary("add", descriptor, i64(step * distance // 16)) for step in range(_K_STEPS)]


def _wgmmas(
    f: Function,
    atom: Atom,
    lhs: Sequence[Values],
    rhs: Value,
    acc: Value | None,
    type_: str,
    *after: str,
    transposed: bool = False,
) -> Value:
    """Emits the wgmmas of one atom as one group, after their fence."""
    (count, item), inputs, lines = ir.split(type_), list[Value](), ["wgmma.fence.sync.aligned;"]

    def operand(*values: Value) -> str:
        first = count + len(inputs)
        inputs.extend(values)
        return _listed(first, len(values))

    transposes = ", 0" * (len(lhs[0]) == 1) + f", {int(transposed)}"
    transposes *= atom.dtypes[0].itemsize == 2
    flags = "" if atom.dtypes[2] == I32 else f", 1, 1{transposes}"
    for step, (left, right) in enumerate(zip(lhs, _along_k(f, rhs, transposed), strict=True)):
        operands = f"{_listed(0, count)}, {operand(*left)}, {operand(right)}"
        lines.append(f"{atom.intrinsic} {operands}, {int(bool(acc or step))}{flags};")
    text = "\\0A\\09".join([*lines, "wgmma.commit_group.sync.aligned;", *after])
    return f.vector(_updating(f, text, [item] * count, inputs, f.elements(acc) if acc else ()))


def _listed(first: int, count: int) -> str:
    text = ",".join(f"${n}" for n in range(first, first + count))
    return text if count == 1 else f"{{{text}}}"


def _updating(
    f: Function, text: str, types: Sequence[str], inputs: Values, old: Values
) -> list[Value]:
    """Emits assembly whose results are in the same registers as the old values, if it has any."""
    kinds = [f"={_KINDS[type_]}" for type_ in types] + [_KINDS[value.type] for value in inputs]
    constraints = ",".join([*kinds, *map(str, range(len(old)))])
    type_ = f"{{{', '.join(types)}}}" if types else "void"
    result = inline_asm(f, text, constraints, *inputs, *old, type_=type_)
    return [f.emit(item, f"extractvalue {result}, {n}") for n, item in enumerate(types)]


def finish_multiplying(f: Function, tokens: Values, pending: int) -> Values:
    """The accumulators pass through the wait, so that LLVM moves no use of them above it."""
    old = [element for token in tokens for element in f.elements(token)]
    new = iter(_updating(f, _WAIT.format(pending), [value.type for value in old], (), old))
    return [f.vector(list(islice(new, ir.split(token.type)[0]))) for token in tokens]


def fence(f: Function) -> None:
    """Makes this thread's writes of shared memory visible to the async proxy. With no scope, it
    would be a barrier for the whole GPU's memory."""
    inline_asm(f, "fence.proxy.async.shared::cta;", "")


def set_registers(f: Function, count: int, is_more: bool) -> None:
    inline_asm(f, f"setmaxnreg.{'inc' if is_more else 'dec'}.sync.aligned.u32 {count};", "")


def init_mbarrier(f: Function, mbarrier: Value, count: int) -> None:
    text = f"mbarrier.init.shared::cta.b64 [$0], {count};"
    inline_asm(f, text, "r", _shared_address(f, mbarrier))


def arrive(f: Function, mbarrier: Value, condition: Value) -> None:
    text = "@$1 mbarrier.arrive.shared::cta.b64 _, [$0];"
    inline_asm(f, text, "r,b", _shared_address(f, mbarrier), condition)


def _expecting(f: Function, mbarrier: Value, size: int) -> Value:
    mbarrier = _shared_address(f, mbarrier)
    inline_asm(f, f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", "r", mbarrier)
    return mbarrier


def copy(f: Function, source: Value, target: Value, size: int, mbarrier: Value) -> None:
    arguments = _shared_address(f, target), source, _expecting(f, mbarrier, size)
    inline_asm(f, f"cp.async.bulk.{_INWARD} [$0], [$1], {size}, [$2];", "r,l,r", *arguments)


def copy_box(
    f: Function, tensor_map: Value, corner: Values, target: Value, size: int, mbarrier: Value
) -> None:
    corner = [f.convert("trunc", index, "i32") for index in corner]
    name = f"cp.async.bulk.tensor.{len(corner)}d.{_INWARD}"
    arguments = _shared_address(f, target), _expecting(f, mbarrier, size), tensor_map, *corner
    text = f"{name} [$0], [$2, {_listed(3, len(corner))}], [$1];"
    inline_asm(f, text, "r,r,l" + ",r" * len(corner), *arguments)


def wait(f: Function, mbarrier: Value, number: Value) -> None:
    parity, name = f.convert("trunc", f.binary("and", number, i64(1)), "i32"), f.fresh("await")
    mbarrier = _shared_address(f, mbarrier)
    f.enter(name)
    text = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"
    done = inline_asm(f, text, "=b,r,r", mbarrier, parity, type_="i1")
    f.do(f"br {done}, label %{name}.end, label %{name}")
    f.label(f"{name}.end")
