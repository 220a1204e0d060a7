"""x86's tile registers (AMX). To the IR they are vectors of 1 KiB, and to LLVM `x86_amx` values.

LLVM has casts between the two, but leaves dead stores behind when it cancels them across nested
loops. So a value stays a tile from its definition to its uses, loops included, and where vector
code needs it, it goes through the stack here.
"""

from qcc.backends.llvm import ir
from qcc.backends.llvm.ir import Function, Value, i64

TILE = "x86_amx"
_ROWS, _ROW_BYTES = Value("i16", "16"), Value("i16", "64")


def fits(type_: str) -> bool:
    if type_ == TILE:
        return True
    lanes, item = ir.split(type_)
    return lanes * ir.bits(item) == 8 * 1024


def load(f: Function, pointer: Value, streaming: bool = False) -> Value:
    name = "tileloaddt164" if streaming else "tileloadd64"
    return f.call(TILE, f"llvm.x86.{name}.internal", _ROWS, _ROW_BYTES, pointer, i64(64))


def store(f: Function, tile: Value, pointer: Value) -> None:
    f.call("void", "llvm.x86.tilestored64.internal", _ROWS, _ROW_BYTES, pointer, i64(64), tile)


def zeros(f: Function) -> Value:
    return f.call(TILE, "llvm.x86.tilezero.internal", _ROWS, _ROW_BYTES)


def as_tile(f: Function, value: Value) -> Value:
    if value.type == TILE:
        return value
    f.store(value, slot := f.stack(value.type), 64)
    return load(f, slot)


def as_vector(f: Function, tile: Value, type_: str) -> Value:
    store(f, tile, slot := f.stack(type_))
    return f.load(type_, slot, 64)


def multiply(f: Function, intrinsic: str, lhs: Value, rhs: Value, acc: Value) -> Value:
    return f.call(TILE, intrinsic, _ROWS, _ROW_BYTES, _ROW_BYTES, acc, lhs, rhs)
