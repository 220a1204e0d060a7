"""The simulator against another compiler's PTX, planted faults, and exact arithmetic."""

import math
import operator
import re
from fractions import Fraction
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

from qcc.simulator import Fault, Memory, Module
from tests.simulator.ptx.harness import apply, run, upload

FIXTURES = Path(__file__).parent / "ptx"
MATMULS = {"int8": "i1", "f16": "f2", "bf16": bfloat16, "tf32": "f4", "f64": "f8"}


def matmul(name, random, edit=lambda ptx: ptx, family="matmul"):
    ptx, hopper = (FIXTURES / f"{family}_{name}.ptx").read_text(), family == "wgmma"
    m, k = (109, 384) if hopper else (45, 320)
    a, b = random.integers(-128, 128, (m, k)), random.integers(-128, 128, (k, 64))
    expected = (a @ b).astype({"int8": "i4", "f64": "f8"}.get(name, "f4"))
    memory, stored = Memory(), b if "16" in name and not hopper else b.T
    inputs = [upload(memory, x.astype(MATMULS[name])) for x in (a, stored)]
    c, shared = memory.allocate(expected.nbytes), int(re.search(r"bytes: (\d+)", ptx)[1])
    arguments = [*inputs, c, m, 64, k, 0, 0]
    statistics = Module(edit(ptx)).launch("matmul", 4, 128, shared, arguments, memory)
    assert memory.read(c, expected.nbytes).tobytes() == expected.tobytes()
    return statistics


@pytest.mark.parametrize("name", MATMULS)
def test_triton_matmul(name, random):
    assert matmul(name, random).bank_conflicts == 0  # Triton swizzles its layouts


@pytest.mark.parametrize("name", ["int8", "f16", "bf16"])
def test_triton_wgmma(name, random):
    """They have swizzles of 128, 64 and 32 bytes."""
    statistics = matmul(name, random, family="wgmma")
    assert any(mnemonic.startswith("wgmma.mma_async") for mnemonic in statistics.instructions)


def replace_nth(old, new, index):
    def edit(ptx):
        start = [match.start() for match in re.finditer(re.escape(old), ptx)][index]
        return ptx[:start] + new + ptx[start + len(old) :]

    return edit


@pytest.mark.parametrize(
    "edit, cause",
    [
        (replace_nth("bar.sync 0;", "", 0), "read after a write"),
        (replace_nth("bar.sync 0;", "", 2), "write after a read"),
        (replace_nth("bar.sync 0;", "", 3), "read after a write"),
        (replace_nth("bar.sync 0;", "", 4), "write after a"),
        (replace_nth("bar.sync 0;", "", 5), "read after a write"),
        (replace_nth("cp.async.wait_group 2;", "", 0), "read of a cp.async copy in flight"),
        (replace_nth("wait_group 2", "wait_group 3", 0), "read of a cp.async copy in flight"),
        (replace_nth("cp.async.wait_group 0;", "", 0), "write over a cp.async copy in flight"),
        (replace_nth("cp.async.commit_group;", "", 3), "in flight"),
        (replace_nth("@%p11 st", "st", 0), "out of bounds"),
    ],
)
def test_planted_faults(edit, cause, random):
    with pytest.raises(Fault, match=cause):
        matmul("int8", random, edit)


ODD = "and.b32 %r9, %t, 1; setp.eq.b32 %p1, %r9, 1;"
FILL = "st.shared.v4.b32 [%s], {%t, %t, %t, %t};"
COPY = "cp.async.cg.shared.global [%s], [%a], 16;"
STORE = "st.global.b32 [%b], %r1;"
MMA = "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%r1,%r2,%r3,%r4}, {%t,%t}, {%t}, "
LDMATRIX = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%s];"


def neighbour(distance):
    return f"xor.b32 %r8, %s, {16 * distance}; ld.shared.b32 %r1, [%r8];"


FAULTS = {
    "frob.b32 %r1, %t;": "unknown instruction",
    "add.rn.s32 %r1, %t, %t;": "unknown instruction or modifier",
    "setp.ltu.s32 %p1, %t, %t;": "unknown instruction or modifier",
    "add.s32 %r1, %t;": "expected 3 operands",
    "add.s32 %r1, %t, %a;": "64 bits",
    "{ .reg .b32 x; mov.b32 x, 1; } mov.b32 x, 1;": "not a declared register",
    "bra NOWHERE;": "unknown label",
    f"add.s32 %r1, %r2, 1; {STORE}": "stored value depends on an uninitialized",
    f"{ODD} @%p1 mov.b32 %r1, 1; {STORE}": "thread 0: the stored value",
    f"mov.b32 %r1, {{1, %h1}}; {STORE}": "uninitialized register",
    f"div.u32 %r1, 1, %t; {STORE}": "thread 0: .*undefined value",
    "ld.global.b32 %r1, [%d1];": "address depends on an uninitialized",
    "@%p1 bra END; END:": "branch or guard depends on an uninitialized",
    MMA + "{0, 0, 0, %r5};": "mma operand depends on an uninitialized",
    "ld.global.b32 %r1, [%b];": "uninitialized global",
    "st.shared.b16 [%s], %t; ld.shared.b32 %r1, [%s];": "uninitialized shared",
    ".local .b32 x[2]; ld.local.b32 %r1, [x+4];": "uninitialized local",
    ".local .b32 x[2]; st.local.b32 [x+8], 0;": "out of bounds",
    "ld.global.b8 %r1, [%a+16];": "thread 63: out of bounds",
    "st.global.b8 [%b+-1], %t;": "thread 0: out of bounds",
    "ld.global.b8 %r1, [0];": "out of bounds",
    "st.shared.b8 [%pool+8192], 0;": "out of bounds",
    "ld.global.v2.b32 {%r1, %r2}, [%a+4];": "misaligned 8-byte global",
    "cp.async.cg.shared.global [%s+8], [%a], 16;": "misaligned 16-byte shared",
    "cp.async.ca.shared.global [%s], [%a], 8, 9;": "source size exceeds",
    f"{ODD} @%p1 {MMA} {{0, 0, 0, 0}};": "partial warp",
    f"{FILL} bar.sync 0; {ODD} @%p1 ret; {LDMATRIX}": "partial warp",
    f"{ODD} @%p1 shfl.sync.bfly.b32 %r1, %t, 2, 31, -1;": "partial warp",
    f"{ODD} @%p1 ret; shfl.sync.bfly.b32 %r1, %t, 1, 31, -1; {STORE}": "undefined value",
    f"{ODD} @%p1 bra END; bar.sync 0; END: {FILL}": "thread 1: the barrier is not reached",
    f"{FILL} {neighbour(1)}": "thread 0: shared race: read after a write by thread 1 ",
    f"{FILL} bar.warp.sync -1; {neighbour(32)}": "read after a write by warp 1",
    f"{FILL} {LDMATRIX}": "read after a write",
    f"{FILL} bar.sync 0; {neighbour(1)} {FILL}": "write after a read",
    f"{FILL} bar.sync 0; {neighbour(1)} {COPY}": "write after a read",
    f"{FILL} xor.b32 %s, %s, 16; {FILL}": "write after a write",
    "st.shared.b32 [pool], %t;": "write after a write",
    f"{COPY} cp.async.wait_group 0; {neighbour(0)}": "in flight",
    f"{COPY} {ODD} @%p1 cp.async.wait_all; bar.sync 0; {neighbour(0)}": "thread 0: .*in flight",
    f"{COPY} bar.sync 0; cp.async.wait_all; {neighbour(1)}": "read after a write",
    "ld.param.u64 %b, [output]; st.global.b32 [%b], %t;": "global race",
    f"mov.u32 %r1, %ctaid.x; {STORE}": "block 1, thread 0: global race",
    "LOOP: bra LOOP;": "runaway loop",
    "trap;": "trapped",
}


@pytest.mark.parametrize("body", FAULTS)
def test_faults(body):
    with pytest.raises(Fault, match=f"^line 10: `.*`: .*{FAULTS[body]}"):
        run(body, grid=2)


@pytest.mark.parametrize(
    "launch, cause",
    [
        ({"threads": 1025}, "1024 threads"),
        ({"grid": 0}, "a grid has"),
        ({"grid": 2**31}, "a grid has"),
        ({"directives": ".maxntid 32, 1, 1"}, "maxntid"),
        ({"directives": ".reqntid 128"}, "reqntid"),
        ({"shared": 163 * 1024 + 1}, "limit of sm_80"),
    ],
)
def test_launch_limits(launch, cause):
    with pytest.raises(Fault, match=cause):
        run("", **launch)


def test_memory():
    memory = Memory()
    address = memory.allocate(8, offset=3)
    assert address % 256 == 3
    memory.write(address, np.arange(7, dtype=np.uint8))
    assert memory.read(address + 5, 2).tolist() == [5, 6]
    with pytest.raises(Fault, match="offset 7"):
        memory.read(address, 8)
    with pytest.raises(Fault, match="out of bounds"):
        memory.read(address, 9, allow_uninitialized=True)


# Each program leaves in %r1 what its function gives for thread t, whose input is 4t to 4t + 3.
PROGRAMS = {
    f"{FILL} bar.warp.sync -1; {neighbour(1)} bar.warp.sync -1; {FILL}": lambda t: t ^ 1,
    f"{COPY} cp.async.wait_all; {neighbour(0)}": lambda t: 4 * t,
    "cp.async.ca.shared.global [%s], [%a+4], 4, 1; cp.async.wait_all;" + neighbour(0): lambda t: (
        (4 * t + 1) % 256
    ),
    f"cp.async.ca.shared.global [%s], [0], 4, 0; cp.async.wait_all; {neighbour(0)}": lambda t: 0,
    "cvt.u64.u32 %d1, %s; cvta.shared.u64 %d1, %d1; st.b32 [%d1], %t;" + neighbour(0): lambda t: t,
    "st.global.b8 [%b], 254; ld.global.s8 %r1, [%b];": lambda t: 2**32 - 2,
    "shfl.sync.bfly.b32 %r1, %t, 4, 31, -1;": lambda t: t ^ 4,
    "shfl.sync.up.b32 %r1, %t, 3, 0, -1;": lambda t: t - 3 * (t % 32 >= 3),
    "shfl.sync.down.b32 %r1|%p1, %t, 1, 0x181f, -1; @!%p1 mov.b32 %r1, 0;": lambda t: (
        (t + 1) * (t % 8 < 7)
    ),
    "shfl.sync.idx.b32 %r1, %t, 5, 0x101f, -1;": lambda t: t // 16 * 16 + 5,
    "{ .reg .b16 x; mov.b32 {x, _}, %t; mov.b32 %r1, {0, x}; }": lambda t: t << 16,
    "setp.gt.u32 %p1, %t, 9; setp.lt.and.u32 %p1|%p2, %t, 20, %p1; selp.b32 %r1, 1, 0, %p2;": (
        lambda t: t >= 20
    ),
    # Undefined bits are harmless where they are dropped.
    "prmt.b32 %r2, %t, %r3, 0x4440; and.b32 %r1, %r2, 255;": lambda t: t,
    "mov.b32 %r2, {%h1, 7}; shr.u32 %r1, %r2, 16;": lambda t: 7,
    f"{ODD} @%p1 mov.b32 %r2, 5; selp.b32 %r1, %r2, 6, %p1;": lambda t: 6 - t % 2,
    # The join comes before one of its predecessors in the text.
    f"""{ODD} @%p1 bra LATE; mov.b32 %r2, 10;
    JOIN: bar.sync 0; shfl.sync.bfly.b32 %r1, %r2, 1, 31, -1; bra END;
    LATE: mov.b32 %r2, 20; bra JOIN; END:""": lambda t: 20 - t % 2 * 10,
    # Threads leave an inner loop at different times, and take different edges back to the outer.
    f"""{ODD} mov.b32 %r1, 0; mov.b32 %r2, 0; bra OUTER; AFTER: bar.sync 0; bra END;
    OUTER: bar.sync 0; add.s32 %r2, %r2, 1; setp.gt.s32 %p2, %r2, 3; @%p2 bra AFTER;
    @%p1 bra OUTER; mov.b32 %r3, %t;
    INNER: setp.eq.s32 %p3, %r3, 0; @%p3 bra OUTER; sub.s32 %r3, %r3, 1; add.s32 %r1, %r1, 1;
    bra INNER; END:""": lambda t: 3 * t * (1 - t % 2),
}


@pytest.mark.parametrize("body", PROGRAMS)
def test_programs(body):
    assert (run(body + STORE)[0][:, 0] == PROGRAMS[body](np.arange(64))).all()


def test_random_control_flow_reconverges(random, seed):
    # Twelve blocks in any order, with any edges. Bits of the input steer, until they run out.
    edges = random.integers(0, 13, (12, 2))
    data = random.integers(0, 2**32, (64, 4), np.uint32)
    blocks = [
        f"""B{i}: mad.lo.u32 %r2, %r2, 3, {i}; setp.eq.b32 %p1, %r3, 0; @%p1 bra B12;
        and.b32 %r4, %r3, 1; shr.u32 %r3, %r3, 1; setp.eq.b32 %p1, %r4, 0;
        @%p1 bra B{even}; bra B{odd};"""
        for i, (even, odd) in enumerate(edges)
    ]
    blocks.append(f"B12: bar.sync 0; shfl.sync.bfly.b32 %r1, %r2, 0, 31, -1; {STORE} ret;")
    body = "ld.global.b32 %r3, [%a]; mov.b32 %r2, 0; bra B0;" + "".join(random.permutation(blocks))
    for steering, result in zip(data[:, 0].tolist(), run(body, data)[0][:, 0], strict=True):
        node = path = 0
        while node != 12:
            path = (3 * path + node) % 2**32
            node, steering = int(edges[node, steering & 1]) if steering else 12, steering >> 1
        assert result == path


@pytest.mark.parametrize(
    "leave", ["@%p1 bra END;", "@!%p1 bra GO; bra END; GO:", "@%p1 bra X; bra GO; X: bra END; GO:"]
)
def test_threads_that_returned_are_not_awaited(leave):
    output, _ = run(f"{ODD} {leave} bar.sync 0; mov.b32 %r1, 1; {STORE} END:", threads=40)
    assert output[:, 0].tolist() == [1, 0] * 20


@pytest.mark.parametrize(
    "access, stride, wavefronts, conflicts",
    [
        ("ld.shared.b32 %r1, [%r8]", 4, 1, 0),
        ("ld.shared.b32 %r1, [%r8]", 0, 1, 0),
        ("ld.shared.b8 %r1, [%r8]", 1, 1, 0),
        ("ld.shared.b32 %r1, [%r8]", 8, 2, 1),
        ("st.shared.b32 [%r8], 0", 128, 32, 31),
        ("st.shared.b32 [%r8], 0", 132, 1, 0),
        ("ld.shared.b64 %d1, [%r8]", 8, 2, 0),
        ("ld.shared.b64 %d1, [%r8]", 16, 4, 2),
        ("ld.shared.v2.b64 {%d1, %d2}, [%r8]", 16, 4, 0),
        ("cp.async.cg.shared.global [%r8], [%a], 16", 32, 8, 4),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}, [%r8]", 128, 16, 14),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}, [%r8]", 144, 2, 0),
    ],
)
def test_bank_conflicts(access, stride, wavefronts, conflicts):
    fill = "".join(FILL.replace("%s", f"%s+{512 * i}") for i in range(9)) + "bar.sync 0;"
    _, statistics = run(f"{fill} mad.lo.u32 %r8, %t, {stride}, %pool; {access};", threads=32)
    assert statistics.shared_wavefronts - 9 * 4 == wavefronts
    assert statistics.bank_conflicts == conflicts


def test_global_and_instruction_counts():
    body = "ld.global.b32 %r1, [%a]; setp.lt.u32 %p1, %t, 3; @!%p1 ret;" + STORE
    total = run(body)[1] + run(body)[1]
    assert (total.global_sectors, total.global_bytes) == (2 * (32 + 2), 2 * (256 + 12))
    assert (total.instructions["ld.global.b32"], total.instructions["st.global.b32"]) == (4, 2)


@pytest.mark.parametrize("kinds", ["s8.s8", "s8.u8", "u8.s8", "u8.u8"])
@pytest.mark.parametrize("k", [16, 32])
def test_integer_mma_follows_the_isa_formulas(k, kinds, random):
    a_type, b_type = ({"s8": "i1", "u8": "u1"}[kind] for kind in kinds.split("."))
    a = random.integers(0, 256, (16, k)).astype(a_type)
    b = random.integers(0, 256, (k, 8)).astype(b_type)
    group, member = np.divmod(np.arange(32)[:, None], 4)
    data, i, j = np.zeros((32, 32), np.uint8), np.arange(k // 2), np.arange(k // 4)
    data[:, i] = a[group + 8 * (i % 8 >= 4), 4 * member + i % 4 + 16 * (i >= 8)]
    data[:, 16 + j] = b[4 * member + j % 4 + 16 * (j >= 4), group]
    sources = "{%r0,%r1,%r2,%r3}, {%r4,%r5}" if k == 32 else "{%r0,%r1}, {%r4}"
    body = f"""ld.global.v4.b32 {{%r0,%r1,%r2,%r3}}, [%a]; ld.global.v2.b32 {{%r4,%r5}}, [%a+16];
    mma.sync.aligned.m16n8k{k}.row.col.s32.{kinds}.s32 {{%r0,%r1,%r2,%r3}}, {sources}, {{0,1,2,3}};
    st.global.v4.b32 [%b], {{%r0,%r1,%r2,%r3}};"""
    i = np.arange(4)
    expected = (a.astype(int) @ b)[group + 8 * (i >= 2), 2 * member + i % 2] + i
    assert (run(body, data.view(np.int32))[0][:, :4] == expected).all()


KNOWN = (FIXTURES / "known_values.txt").read_text().splitlines()


@pytest.mark.parametrize("line", [line for line in KNOWN if not line.startswith("#")])
def test_known_values(line):
    mnemonic, *values = line.split()
    widths = [4 * len(value) if len(value) > 1 else 1 for value in values]
    [result] = apply(mnemonic, [[int(value, 16)] for value in values[:-1]], widths)
    assert f"{result:0{len(values[-1])}x}" == values[-1]


def rounded(exact, dtype, mode):
    info = finfo(dtype)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    to_integer = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode]
    result, sign = to_integer(exact / unit) * unit, 1 if exact > 0 else -1
    if abs(result) <= float(info.max):
        return float(result)
    return sign * (math.inf if mode in ("rn", "rp" if sign > 0 else "rm") else float(info.max))


EXACT = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
EXACT |= {"fma": lambda a, b, c: a * b + c, "cvt": lambda a: a}
TYPES = {"f16": "f2", "bf16": bfloat16, "f32": "f4", "f64": "f8", "s64": "i8", "u32": "u4"}
NAMES = ["add", "sub", "mul", "div", "fma"]
ROUNDED = [f"{name}.r{mode}.f32" for name in NAMES for mode in "nzmp"]
ROUNDED += [
    f"{name}.rn.{kind}" for name in ("add", "mul", "fma") for kind in ("f16", "bf16", "f64")
]
PAIRS = ["f16.f32", "bf16.f32", "bf16.f64", "f16.f64", "f32.f64", "f32.s64", "f64.s64", "bf16.u32"]
ROUNDED += [f"cvt.r{mode}.{pair}" for pair in PAIRS for mode in "nzmp"]


@pytest.mark.seeds(1)
@pytest.mark.parametrize("mnemonic", ROUNDED)
def test_rounding_against_fractions(mnemonic, random, seed):
    name, mode, *kinds = mnemonic.split(".")
    to, dtype = np.dtype(TYPES[kinds[0]]), np.dtype(TYPES[kinds[-1]])
    count, unsigned = {"cvt": 1, "fma": 3}.get(name, 2), f"u{dtype.itemsize}"
    bits = random.integers(0, 256, (count, 512 * dtype.itemsize), np.uint8).view(unsigned)
    values = bits.view(dtype)
    with np.errstate(all="ignore"):
        # Beside any bits at all: like magnitudes, short significands (ties), and cancellation.
        if dtype.kind not in "iu":
            values[:, :256] = random.normal(size=(count, 256))
        bits[:, ::2] &= ~np.array(0, unsigned) << random.integers(0, 4 * dtype.itemsize, 256, "u1")
        if name == "fma":
            values[2, ::3] = -values[0, ::3] * values[1, ::3]
        values[~np.isfinite(values) | (values == 0)] = 1
    results = apply(mnemonic, bits, [8 * dtype.itemsize] * count + [8 * to.itemsize])
    expected = [rounded(EXACT[name](*map(Fraction, row)), to, mode) for row in values.T.tolist()]
    assert results.astype(f"u{to.itemsize}").view(to).tolist() == expected


LLVM_OPERATIONS = {
    "sub T %a, %b": np.subtract,
    "mul T %a, %b": np.multiply,
    "srem T %a, %b": np.fmod,
    "sdiv T %a, splat (E 7)": lambda a, b: (a - np.fmod(a, 7)) // 7,
    "ashr T %a, splat (E 3)": lambda a, b: a >> 3,
    "call T @llvm.smin(T %a, T %b)": np.minimum,
    "call T @llvm.abs(T %a, i1 0)": lambda a, b: np.abs(a),
    "call T @llvm.bitreverse(T %a)": lambda a, b: np.packbits(
        np.unpackbits(a.byteswap().view("u1")), bitorder="little"
    ).view(a.dtype),
}


@pytest.mark.parametrize("cpu_name", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("bits", [8, 16, 32, 64])
@pytest.mark.parametrize("operation", LLVM_OPERATIONS)
def test_llvm_output(operation, bits, cpu_name, random):
    # Three lanes, which LLVM pads with an undefined fourth.
    source = f"""target triple = "nvptx64-nvidia-cuda"
    define ptx_kernel void @k(ptr %p, ptr %q) {{
      %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
      %x = getelementptr [4 x E], ptr %p, i32 %t
      %y = getelementptr [4 x E], ptr %q, i32 %t
      %a = load T, ptr %x
      %b = load T, ptr %y
      %r = {operation}
      store T %r, ptr %x
      ret void
    }}""".replace("T", "<3 x E>").replace("E", f"i{bits}")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu_name)
    a, b = random.integers(0, 256, (2, 32 * bits), np.uint8).view(f"i{bits // 8}")
    b[b == 0] = 1
    memory = Memory()
    addresses = [upload(memory, a), upload(memory, b)]
    Module(machine.emit_assembly(llvm.parse_assembly(source))).launch(
        "k", 1, 64, 0, addresses, memory
    )
    expected = np.where(np.arange(256) % 4 < 3, LLVM_OPERATIONS[operation](a, b), a)
    assert (memory.read(addresses[0], a.nbytes).view(a.dtype) == expected).all()
