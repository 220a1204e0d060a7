"""x86's tile registers. To the IR they are long vectors, and LLVM cancels the casts between."""

from qcc.backends.llvm import ir
from qcc.backends.llvm.ir import Function, Value, i64

_TILE = "x86_amx"
_ROWS, _ROW_BYTES = Value("i16", "16"), Value("i16", "64")


def fits(type_: str) -> bool:
    lanes, item = ir.split(type_)
    return lanes * ir.bits(item) == 8 * 1024


def _to_tile(f: Function, value: Value) -> Value:
    return f.call(_TILE, f"llvm.x86.cast.vector.to.tile.{ir.suffix(value.type)}", value)


def _to_vector(f: Function, tile: Value, type_: str) -> Value:
    return f.call(type_, f"llvm.x86.cast.tile.to.vector.{ir.suffix(type_)}", tile)


def load(f: Function, type_: str, pointer: Value) -> Value:
    tile = f.call(_TILE, "llvm.x86.tileloadd64.internal", _ROWS, _ROW_BYTES, pointer, i64(64))
    return _to_vector(f, tile, type_)


def store(f: Function, value: Value, pointer: Value) -> None:
    tile = _to_tile(f, value)
    f.call("void", "llvm.x86.tilestored64.internal", _ROWS, _ROW_BYTES, pointer, i64(64), tile)


def multiply(f: Function, intrinsic: str, lhs: Value, rhs: Value, acc: Value) -> Value:
    tiles = (_to_tile(f, value) for value in (acc, lhs, rhs))
    return _to_vector(f, f.call(_TILE, intrinsic, _ROWS, _ROW_BYTES, _ROW_BYTES, *tiles), acc.type)
