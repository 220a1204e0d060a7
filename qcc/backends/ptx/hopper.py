"""Hopper's asynchronous instructions. LLVM has no intrinsic for wgmma, so all are inline PTX."""

from qcc.backends.llvm import ir
from qcc.backends.llvm.ir import Function, Value, i64
from qcc.symbolic.dtypes import I32
from qcc.targets import Atom

_K_STEPS = 4
_DESCRIPTOR_BITS = 1 << 62 | (8 * 128 >> 4) << 32 | 1 << 16
"""The bits of a wgmma matrix descriptor other than its address: a 128-byte swizzle, and a stride of
1024 bytes between groups of 8 rows."""


def _inline_asm(
    f: Function, text: str, constraints: str, *arguments: Value, type_: str = "void"
) -> Value:
    listed = ", ".join(map(str, arguments))
    clobbers = ",".join(filter(None, (constraints, "~{memory}")))
    call = f'call {type_} asm sideeffect "{text}", "{clobbers}"({listed}) convergent'
    if type_ != "void":
        return f.emit(type_, call)
    f.do(call)
    return Value("void", "")


def _shared_address(f: Function, pointer: Value) -> Value:
    """Returns a pointer into shared memory as a 32-bit address."""
    return f.convert("ptrtoint", pointer, "i32")


def describe(f: Function, pointer: Value) -> Value:
    address = f.binary("and", f.convert("ptrtoint", pointer, "i64"), i64(0x3FFFF))
    return f.binary("or", f.binary("lshr", address, i64(4)), i64(_DESCRIPTOR_BITS))


def multiply(f: Function, atom: Atom, lhs: Value, descriptor: Value, acc: Value) -> Value:
    """Emits the wgmmas of one atom, with their fence, commit and wait. They are a single asm block,
    so that LLVM never sees a register that is still being written."""
    accumulators, words = f.elements(acc), f.words(lhs)
    # Each step is 32 bytes further along the rows, and an address counts 16 bytes.
    descriptors = [f.binary("add", descriptor, i64(2 * step)) for step in range(_K_STEPS)]
    count, integer = len(accumulators), atom.dtypes[2] == I32

    def group(first: int, length: int) -> str:
        return "{" + ",".join(f"${n}" for n in range(first, first + length)) + "}"

    products = [
        f"{atom.intrinsic} {group(0, count)}, {group(count + 4 * step, 4)}, "
        f"${count + len(words) + step}, 1{'' if integer else ', 1, 1, 0'};"
        for step in range(_K_STEPS)
    ]
    lines = ["wgmma.fence.sync.aligned;", *products, "wgmma.commit_group.sync.aligned;"]
    text = "\\0A\\09".join([*lines, "wgmma.wait_group.sync.aligned 0;"])
    kinds = ["=r" if integer else "=f"] * count + ["r"] * len(words) + ["l"] * _K_STEPS
    constraints, item = ",".join([*kinds, *map(str, range(count))]), ir.split(acc.type)[1]
    type_ = f"{{{', '.join([item] * count)}}}"
    result = _inline_asm(f, text, constraints, *words, *descriptors, *accumulators, type_=type_)
    return f.vector([f.emit(item, f"extractvalue {result}, {n}") for n in range(count)])


def fence(f: Function) -> None:
    """Makes this thread's writes of shared memory visible to the async proxy."""
    _inline_asm(f, "fence.proxy.async;", "")


def init_mbarrier(f: Function, mbarrier: Value) -> None:
    _inline_asm(f, "mbarrier.init.shared::cta.b64 [$0], 1;", "r", _shared_address(f, mbarrier))


def copy(f: Function, source: Value, target: Value, size: int, mbarrier: Value) -> None:
    mbarrier = _shared_address(f, mbarrier)
    _inline_asm(f, f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", "r", mbarrier)
    name = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    _inline_asm(
        f,
        f"{name} [$0], [$1], {size}, [$2];",
        "r,l,r",
        _shared_address(f, target),
        source,
        mbarrier,
    )


def wait(f: Function, mbarrier: Value, number: Value) -> None:
    parity, name = f.convert("trunc", f.binary("and", number, i64(1)), "i32"), f.fresh("await")
    mbarrier = _shared_address(f, mbarrier)
    f.enter(name)
    text = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"
    done = _inline_asm(f, text, "=b,r,r", mbarrier, parity, type_="i1")
    f.do(f"br {done}, label %{name}.end, label %{name}")
    f.label(f"{name}.end")
