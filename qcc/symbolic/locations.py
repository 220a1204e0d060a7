"""The tile language's rules. The tracer checks a kernel with them, and the verifier its IR."""

from qcc.support.errors import InvalidTile
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BF16, F16, F32, F64, I8, I32, U8
from qcc.symbolic.memory import GLOBAL, Memory

MOVES = {
    GLOBAL: ("UB", "L1", "L0A", "L0B", "BT"),
    "L1": ("L0A", "L0B", "BT"),
    "L0C": (GLOBAL, "L1", "UB"),
    "UB": (GLOBAL, "L1"),
}
ACCUMULATORS = {F16: F32, BF16: F32, F32: F32, F64: F64, I8: I32, U8: I32}
"""This maps each operand type to its accumulator's type."""
BIASES = {F32: (F16, BF16, F32), F64: (F64,), I32: (I32,)}


def check_move(source: str, target: str) -> None:
    if target not in (legal := MOVES.get(source, ())):
        where = f"only to {', '.join(legal)}" if legal else "nowhere: it only feeds a matmul"
        raise InvalidTile(
            f"a tile cannot move from {source} to {target}; from {source} it goes {where}".replace(
                GLOBAL, "global memory"
            )
        )


def _expect(name: str, tile: Memory, location: str, rank: int) -> None:
    if len(tile.shape) != rank:
        raise InvalidTile(f"{name} must be a {rank}-D tile, got shape {shapes.show(tile.shape)}")
    if tile.location != location:
        raise InvalidTile(f"{name} must be in {location}, got a tile in {tile.location}")


def product(lhs: Memory, rhs: Memory, hf32: bool) -> Memory:
    _expect("the left operand", lhs, "L0A", 2)
    _expect("the right operand", rhs, "L0B", 2)
    same = lhs.dtype == rhs.dtype or {lhs.dtype, rhs.dtype} == {I8, U8}
    if not same or lhs.dtype not in ACCUMULATORS:
        raise InvalidTile(
            f"the operands must have one dtype, among {', '.join(map(str, ACCUMULATORS))}; "
            f"got {lhs.dtype} and {rhs.dtype}"
        )
    if lhs.shape[1] != rhs.shape[0]:
        raise InvalidTile(
            f"matmul of shapes {shapes.show(lhs.shape)} and {shapes.show(rhs.shape)}: "
            f"the inner sizes {lhs.shape[1]} and {rhs.shape[0]} differ"
        )
    if hf32 and lhs.dtype != F32:
        raise InvalidTile(f"hf32 goes only with float32 operands, got {lhs.dtype}")
    return Memory(ACCUMULATORS[lhs.dtype], (lhs.shape[0], rhs.shape[1]), None, "L0C")


def check_bias(bias: Memory, result: Memory) -> None:
    _expect("the bias", bias, "BT", 1)
    if bias.shape != result.shape[-1:]:
        raise InvalidTile(
            f"the bias must be as long as the result's last axis, {result.shape[-1]}; "
            f"got {bias.shape[0]}"
        )
    if bias.dtype not in (allowed := BIASES[result.dtype]):
        raise InvalidTile(
            f"the bias of {result.dtype} accumulators must be {' or '.join(map(str, allowed))}, "
            f"got {bias.dtype}"
        )


def check_accumulator(acc: Memory, result: Memory) -> None:
    _expect("the accumulator", acc, "L0C", 2)
    if acc != result:
        raise InvalidTile(
            f"the accumulator must be {result.dtype}{shapes.show(result.shape)}, "
            f"got {acc.dtype}{shapes.show(acc.shape)}"
        )
