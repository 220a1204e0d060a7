"""Lowers the primitive pointwise ops, shuffles and atoms to LLVM instructions."""

import struct
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from qcc.backends.llvm import ir
from qcc.backends.llvm.ir import Function, Value, Values, splat
from qcc.dialects.base import expect
from qcc.dialects.fields import Scalar
from qcc.symbolic.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, I8, NARROW, SIGNED, U8, DType
from qcc.symbolic.layout import count
from qcc.targets import Atom, Target

_HALF_TYPES = {F16: "half", BF16: "bfloat"}
_FLOAT_INTRINSICS = {
    "abs": "fabs", "sqrt": "sqrt", "fma": "fma",
    "round": "roundeven", "floor": "floor", "ceil": "ceil", "trunc": "trunc",
    "fast_maximum": "maximum", "fast_minimum": "minimum",
}  # fmt: skip

_SCALAR_INTRINSICS = {
    "fast_exp2": "llvm.nvvm.ex2.approx.ftz.f32",
    "fast_reciprocal": "llvm.nvvm.rcp.approx.ftz.f",
}
_AVX512_INTRINSICS: dict[str, tuple[str, *tuple[Value, ...]]] = {
    "fraction": ("llvm.x86.avx512.mask.reduce.ps.512", ir.i32(9)),  # round down, quietly
    "scale": ("llvm.x86.avx512.mask.scalef.ps.512",),
}
_V16F32 = ir.vector(16, "float")
_UNMASKED = Value(_V16F32, "zeroinitializer"), Value("i16", "-1"), ir.i32(4)
"""The last arguments of an AVX-512 intrinsic ask for no mask and the current rounding mode."""


def element(dtype: DType) -> str:
    """Returns a dtype's LLVM type. 16-bit floats are held as integers, which all targets move."""
    return {BOOL: "i1", F32: "float", F64: "double"}.get(dtype) or f"i{8 * dtype.itemsize}"


def stored(dtype: DType) -> str:
    return "i8" if dtype == BOOL else element(dtype)


def literal(scalar: Scalar, lanes: int) -> Value:
    type_ = ir.vector(lanes, element(scalar.dtype))
    return splat(type_, _literal_text(scalar)) if scalar.bits else Value(type_, "zeroinitializer")


def _literal_text(scalar: Scalar) -> str:
    if scalar.dtype == F32:  # LLVM spells a float as the double of the same value
        (value,) = struct.unpack("f", struct.pack("I", scalar.bits))
        return f"0x{struct.pack('>d', value).hex()}"
    return f"0x{scalar.bits:016x}" if scalar.dtype == F64 else str(scalar.bits)


def lookup(f: Function, table: Sequence[Scalar], indices: Value) -> Value:
    numbers = Value(_V16F32, f"<{', '.join(f'float {_literal_text(number)}' for number in table)}>")
    name = "llvm.x86.avx512.permvar.sf.512"
    return _in_parts(f, [indices], lambda parts: f.call(_V16F32, name, numbers, *parts))


def lookup_bytes(f: Function, table: Sequence[Scalar], indices: Value, target: Target) -> Value:
    """Emits the target's shuffle of bytes, or else a tree of selects."""
    codes = f.binary("and", indices, splat(indices.type, len(table) - 1))
    if name := target.byte_shuffle:
        numbers = ir.numbers("i8", [n.bits for n in table] * (target.vector_bytes // len(table)))
        return _in_parts(
            f,
            [codes],
            lambda parts: f.call(numbers.type, name, numbers, *parts),
            target.vector_bytes,
        )
    choices, bit = [splat(codes.type, number.bits) for number in table], 1
    while len(choices) > 1:
        is_set = f.compare(
            "icmp ne", f.binary("and", codes, splat(codes.type, bit)), splat(codes.type, 0)
        )
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices, bit = [f.select(is_set, odd, even) for even, odd in pairs], 2 * bit
    return choices[0]


def apply(f: Function, name: str, dtype: DType, inputs: Values) -> Value:
    """Emits the primitive function `name`. `dtype` is the type of its last operand."""
    if name == "select":
        return f.select(*inputs)
    if dtype == BF16 and name in ("add", "sub", "mul"):
        type_ = ir.vector(ir.split(inputs[0].type)[0], _HALF_TYPES[dtype])
        result = f.binary(f"f{name}", *(f.convert("bitcast", value, type_) for value in inputs))
        return f.convert("bitcast", result, inputs[0].type)
    expect(dtype not in _HALF_TYPES, f"vec.{name} on {dtype}: `expand-math` must run first")
    return _float(f, name, inputs) if dtype in FLOATS else _integer(f, name, dtype, inputs)


def _intrinsic(f: Function, name: str, *inputs: Value) -> Value:
    return f.call(inputs[0].type, f"llvm.{name}.{ir.suffix(inputs[0].type)}", *inputs)


def _float(f: Function, name: str, inputs: Values) -> Value:
    if name in _FLOAT_INTRINSICS:
        return _intrinsic(f, _FLOAT_INTRINSICS[name], *inputs)
    if name in _SCALAR_INTRINSICS:
        scalars = f.elements(inputs[0])
        return f.vector([f.call("float", _SCALAR_INTRINSICS[name], x) for x in scalars])
    if name in _AVX512_INTRINSICS:
        intrinsic, *options = *_AVX512_INTRINSICS[name], *_UNMASKED
        return _in_parts(f, inputs, lambda x: f.call(_V16F32, intrinsic, *x, *options))
    if name == "neg":
        return f.emit(inputs[0].type, f"fneg {inputs[0]}")
    if name in ("eq", "ne", "lt", "le"):
        return f.compare(f"fcmp {'u' if name == 'ne' else 'o'}{name}", *inputs)
    return f.binary(f"f{name}", *inputs)


def _in_parts(
    f: Function, inputs: Values, call: Callable[[Values], Value], size: int = 16
) -> Value:
    """Applies an intrinsic that takes exactly `size` lanes to vectors of any length."""
    lanes, results = ir.split(inputs[0].type)[0], list[Value]()
    for start in range(0, lanes, size):
        picks = [lane if lane < lanes else None for lane in range(start, start + size)]
        results.append(call([x if lanes == size else f.shuffle(x, None, picks) for x in inputs]))
    return results[0] if lanes == size else shuffle(f, results, range(lanes))


def _integer(f: Function, name: str, dtype: DType, inputs: Values) -> Value:
    x, signed = inputs[0], dtype in SIGNED
    if name in ("eq", "ne", "lt", "le"):
        return f.compare(f"icmp {'us'[signed] * (name[0] == 'l')}{name}", *inputs)
    if name == "neg":
        return f.binary("sub", splat(x.type, 0), x)
    if name == "abs":
        return _intrinsic(f, "abs", x, Value("i1", "false")) if signed else x
    if name in ("shl", "shr"):
        return _shift(f, "shl" if name == "shl" else "ashr" if signed else "lshr", *inputs)
    return _floordiv(f, signed, *inputs) if name == "floordiv" else f.binary(name, *inputs)


def _shift(f: Function, op: str, x: Value, count: Value) -> Value:
    """Emits a shift in which, as in NumPy, a count beyond the width shifts everything out."""
    most = splat(x.type, ir.bits(ir.split(x.type)[1]) - 1)
    shifted = f.binary(op, x, _intrinsic(f, "umin", count, most))
    if op == "ashr":
        return shifted
    return f.select(f.compare("icmp ule", count, most), shifted, splat(x.type, 0))


def _floordiv(f: Function, signed: bool, a: Value, b: Value) -> Value:
    """Emits a floor division. As in NumPy, x // 0 is 0 and the lowest number // -1 wraps. Neither
    case reaches the divide instruction, which could trap."""
    zero, one = splat(a.type, 0), splat(a.type, 1)
    a, b = (f.emit(v.type, f"freeze {v}") for v in (a, b))
    small = f.compare("icmp ule", f.binary("add", b, one), splat(a.type, 2))
    trivial = small if signed else f.compare("icmp eq", b, zero)
    divisor = f.select(trivial, one, b)
    quotient = f.binary("sdiv" if signed else "udiv", a, divisor)
    if signed:
        inexact = f.compare("icmp ne", f.binary("mul", quotient, divisor), a)
        negative = f.compare("icmp slt", f.binary("xor", a, b), zero)
        down = f.convert("sext", f.binary("and", inexact, negative), a.type)
        quotient = f.binary("add", quotient, down)
    return f.select(trivial, f.binary("mul", a, b), quotient)


def cast(f: Function, x: Value, old: DType, new: DType) -> Value:
    lanes = ir.split(x.type)[0]
    type_ = ir.vector(lanes, element(new))
    if old == new:
        return x
    expect(old not in NARROW and new not in NARROW, "narrow types are cast by `expand-math`")
    if old in _HALF_TYPES or new in _HALF_TYPES or (new == BOOL):
        expect(F32 in (old, new) and new != BOOL, f"{old} to {new}: `expand-math` must run first")
        half = ir.vector(lanes, _HALF_TYPES[new if old == F32 else old])
        if old == F32:
            return f.convert("bitcast", f.convert("fptrunc", x, half), type_)
        return f.convert("fpext", f.convert("bitcast", x, half), type_)
    grows = new.itemsize > old.itemsize or old == BOOL
    if old in FLOATS and new in FLOATS:
        return f.convert("fpext" if grows else "fptrunc", x, type_)
    if old in FLOATS:
        converted = f.convert("fptosi" if new in SIGNED else "fptoui", x, type_)
        return f.emit(type_, f"freeze {converted}")
    if new in FLOATS:
        return f.convert("sitofp" if old in SIGNED else "uitofp", x, type_)
    return f.convert(("sext" if old in SIGNED else "zext") if grows else "trunc", x, type_)


def unpack(
    f: Function, x: Value, shifts: Sequence[int], bits: int, signed: bool, dtype: DType, words: bool
) -> Value:
    """Extends a bit field of each byte to `dtype`. With `words` it works on four bytes at a time,
    for a target that has no vectors of bytes."""
    lanes, mask, sign = len(shifts), (1 << bits) - 1, 1 << bits - 1

    def op(name: str, value: Value, number: int) -> Value:
        return f.binary(name, value, splat(value.type, number))

    def extend(shift: int) -> Value:
        if words and dtype.itemsize == 1 and lanes % 4 == 0:
            shifted = op("lshr", f.convert("bitcast", x, ir.vector(lanes // 4, "i32")), shift)
            low, signs = (op("and", shifted, 0x01010101 * m) for m in (mask, sign * signed))
            spread = op("mul", signs, (0xFF - mask) // sign)
            return f.convert("bitcast", f.binary("add", low, spread), x.type)
        if not signed:
            return cast(f, op("and", op("lshr", x, shift), mask), U8, dtype)
        wide, spare = cast(f, x, I8, dtype), 8 * dtype.itemsize - bits
        is_highest = shift + bits == 8
        return (
            op("ashr", wide, shift)
            if is_highest
            else op("ashr", op("shl", wide, spare - shift), spare)
        )

    distinct = sorted(set(shifts))
    if len(distinct) == 1:
        return extend(shifts[0])
    picks = [distinct.index(shift) * lanes + lane for lane, shift in enumerate(shifts)]
    return shuffle(f, list(map(extend, distinct)), picks)


def shuffle(f: Function, sources: Values, picks: Sequence[int]) -> Value:
    """Picks lanes from the concatenated sources. More than two sources are merged by a tree of
    two-input shuffles, whose steps are the usual interleavings."""
    lanes = ir.split(sources[0].type)[0]
    if len(sources) <= 2:
        return _shuffle_pair(f, sources[0], sources[1] if sources[1:] else None, picks)
    half = (len(sources) + 1) // 2
    low = list(dict.fromkeys(pick for pick in picks if pick < half * lanes))
    high = list(dict.fromkeys(pick for pick in picks if pick >= half * lanes))
    width = max(len(low), len(high))
    low, high = (
        part + part[-1:] * (width - len(part)) for part in (low or [0], high or [half * lanes])
    )
    first = shuffle(f, sources[:half], low)
    second = shuffle(f, sources[half:], [pick - half * lanes for pick in high])
    return _shuffle_pair(f, first, second, [(low + high).index(pick) for pick in picks])


def _shuffle_pair(f: Function, first: Value, second: Value | None, picks: Sequence[int]) -> Value:
    """Emits a two-input shuffle. Adjacent narrow lanes that stay together move as one wider lane,
    which lets LLVM recognize broadcasts."""
    lanes, item = ir.split(first.type)
    pairs = list(zip(picks[::2], picks[1::2], strict=False))
    together = lanes % 2 == len(picks) % 2 == 0 and all(a % 2 == 0 and b == a + 1 for a, b in pairs)
    if not together or item not in ("i8", "i16"):
        return f.shuffle(first, second, picks)
    wide = ir.vector(lanes // 2, f"i{2 * ir.bits(item)}")
    other = second and f.convert("bitcast", second, wide)
    result = _shuffle_pair(f, f.convert("bitcast", first, wide), other, [a // 2 for a, _ in pairs])
    return f.convert("bitcast", result, ir.vector(len(picks), item))


def mma(f: Function, atom: Atom, lhs: Value, rhs: Value, acc: Value) -> Value:
    if atom.intrinsic is None:
        return _emulated_mma(f, atom, lhs, rhs, acc)
    if atom.form == "words":
        split = f.elements if atom.word == "double" else f.words
        words = [f.convert("bitcast", w, atom.word) for side in (lhs, rhs) for w in split(side)]
        start = Value(acc.type, "zeroinitializer") if atom.promoted else acc
        result = f.call_for_vector(atom.intrinsic, acc.type, *words, *f.elements(start))
        return f.binary("fadd", acc, result) if atom.promoted else result
    if atom.word == "bfloat":
        lhs, rhs = (
            f.convert("bitcast", side, ir.vector(ir.split(side.type)[0], atom.word))
            for side in (lhs, rhs)
        )
    operands, names = {"lhs": lhs, "rhs": rhs, "acc": acc}, atom.form.split(", ")
    result = f.call(acc.type, atom.intrinsic, *(operands[name] for name in names))
    return result if "acc" in names else f.binary("add", acc, result)


def partial_sums(f: Function, atom: Atom, lhs: Value, rhs: Value) -> Value:
    """Emits the first half of an atom that has a `widening`, which gives 16-bit sums."""
    operands, type_ = {"lhs": lhs, "rhs": rhs}, ir.vector(2 * atom.shape[1], "i16")
    return f.call(type_, str(atom.intrinsic), *(operands[name] for name in atom.form.split(", ")))


def add_widened(f: Function, atom: Atom, acc: Value, sums: Value) -> Value:
    return f.binary("add", acc, f.call(acc.type, str(atom.widening), sums, splat(sums.type, 1)))


def _emulated_mma(f: Function, atom: Atom, lhs: Value, rhs: Value, acc: Value) -> Value:
    """Emulates an atom that has no intrinsic, by the multiplies and adds that its layouts describe.
    Every thread must hold the operand elements that its own accumulators need, in the same lanes as
    thread 0."""
    m, n = (axis[0].reshape(-1, 1) for axis in atom.layouts[2].positions())
    k, dtype = np.arange(atom.shape[2]).reshape(len(m) if atom.base else 1, -1), atom.dtypes[2]
    k_size = k.shape[1]
    operands: list[Value] = []
    for side, (operand, wanted) in enumerate(((lhs, (m, k)), (rhs, (k, n)))):
        layout, lane = atom.layouts[side], np.full(atom.operand_shapes[side], -1)
        lane[tuple(axis[0] for axis in layout.positions())] = np.arange(count(layout.element))
        expect(lane[wanted].min() >= 0, f"{atom.name} needs an intrinsic, since its threads share")
        picked = shuffle(f, [operand], lane[wanted].ravel().tolist())
        operands.append(cast(f, picked, atom.dtypes[side], dtype))

    def steps(value: Value) -> list[Value]:
        return [
            f.shuffle(value, None, range(step, len(m) * k_size, k_size)) for step in range(k_size)
        ]

    if atom.form == "fused":
        pairs = zip(*map(steps, operands), strict=True)
        return reduce(lambda total, pair: apply(f, "fma", dtype, [*pair, total]), pairs, acc)
    products = steps(apply(f, "mul", dtype, operands))
    if dtype not in FLOATS:  # x86 has an instruction for the products summed on their own
        products = [reduce(lambda a, b: f.binary("add", a, b), products)]
    return reduce(lambda total, step: apply(f, "add", dtype, [total, step]), products, acc)
