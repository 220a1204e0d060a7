"""Hopper's asynchronous instructions. LLVM has no intrinsic for wgmma, so all are inline PTX."""

from qcc.backends.llvm import ir
from qcc.backends.llvm.ir import Function, Value, i64
from qcc.symbolic.dtypes import I32
from qcc.targets import Atom

_STEPS = 4
_LINES = 1 << 62 | (8 * 128 >> 4) << 32 | 1 << 16
"""A descriptor, less its address: a 128-byte swizzle, with 1024 bytes from 8 rows to the next."""


def _run(f: Function, text: str, constraints: str, *arguments: Value, type_: str = "void") -> Value:
    listed = ", ".join(map(str, arguments))
    clobbers = ",".join(filter(None, (constraints, "~{memory}")))
    call = f'call {type_} asm sideeffect "{text}", "{clobbers}"({listed}) convergent'
    if type_ != "void":
        return f.emit(type_, call)
    f.do(call)
    return Value("void", "")


def _short(f: Function, pointer: Value) -> Value:
    """An address in shared memory."""
    return f.convert("ptrtoint", pointer, "i32")


def describe(f: Function, pointer: Value) -> Value:
    address = f.binary("and", f.convert("ptrtoint", pointer, "i64"), i64(0x3FFFF))
    return f.binary("or", f.binary("lshr", address, i64(4)), i64(_LINES))


def multiply(f: Function, atom: Atom, lhs: Value, descriptor: Value, acc: Value) -> Value:
    """All of it is one block, so that LLVM never sees a register that is still being written."""
    sums, words = f.elements(acc), f.words(lhs)
    # Each step is 32 bytes further along the rows, and an address counts 16 bytes.
    descriptors = [f.binary("add", descriptor, i64(2 * step)) for step in range(_STEPS)]
    count, integer = len(sums), atom.dtypes[2] == I32

    def group(first: int, length: int) -> str:
        return "{" + ",".join(f"${n}" for n in range(first, first + length)) + "}"

    products = [
        f"{atom.intrinsic} {group(0, count)}, {group(count + 4 * step, 4)}, "
        f"${count + len(words) + step}, 1{'' if integer else ', 1, 1, 0'};"
        for step in range(_STEPS)
    ]
    lines = ["wgmma.fence.sync.aligned;", *products, "wgmma.commit_group.sync.aligned;"]
    text = "\\0A\\09".join([*lines, "wgmma.wait_group.sync.aligned 0;"])
    kinds = ["=r" if integer else "=f"] * count + ["r"] * len(words) + ["l"] * _STEPS
    constraints, item = ",".join([*kinds, *map(str, range(count))]), ir.split(acc.type)[1]
    type_ = f"{{{', '.join([item] * count)}}}"
    result = _run(f, text, constraints, *words, *descriptors, *sums, type_=type_)
    return f.vector([f.emit(item, f"extractvalue {result}, {n}") for n in range(count)])


def fence(f: Function) -> None:
    """Shows this thread's writes of shared memory to the asynchronous units."""
    _run(f, "fence.proxy.async;", "")


def init_mbarrier(f: Function, mbarrier: Value) -> None:
    _run(f, "mbarrier.init.shared::cta.b64 [$0], 1;", "r", _short(f, mbarrier))


def copy(f: Function, source: Value, target: Value, size: int, mbarrier: Value) -> None:
    mbarrier = _short(f, mbarrier)
    _run(f, f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", "r", mbarrier)
    name = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    _run(f, f"{name} [$0], [$1], {size}, [$2];", "r,l,r", _short(f, target), source, mbarrier)


def wait(f: Function, mbarrier: Value, number: Value) -> None:
    parity, name = f.convert("trunc", f.binary("and", number, i64(1)), "i32"), f.fresh("await")
    mbarrier = _short(f, mbarrier)
    f.enter(name)
    text = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"
    done = _run(f, text, "=b,r,r", mbarrier, parity, type_="i1")
    f.do(f"br {done}, label %{name}.end, label %{name}")
    f.label(f"{name}.end")
