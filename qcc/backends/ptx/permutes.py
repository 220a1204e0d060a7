"""Works on four bytes at a time with `prmt`, where LLVM would take them one by one.

Each hexadecimal digit of a selector picks one of the eight bytes of two words. Its highest bit
asks for that byte's sign instead, repeated.
"""

from collections.abc import Sequence

from qcc.backends.llvm import ir
from qcc.backends.llvm.ir import Function, Value, i32

_SIGNS = 0xBA98


def _permute(f: Function, low: Value, high: Value, selector: Value) -> Value:
    return f.call("i32", "llvm.nvvm.prmt", low, high, selector)


def widen(f: Function, codes: Value, high_byte: int) -> Value:
    """Returns 16-bit lanes, each with a code under the same high byte."""
    words = [
        _permute(f, word, i32(high_byte), i32(selector))
        for word in f.words(codes)
        for selector in (0x4140, 0x4342)
    ]
    return f.convert("bitcast", f.vector(words), ir.vector(2 * len(words), "i16"))


def look_up(f: Function, table: Sequence[int], codes: Value) -> Value:
    """Looks in each half of a table of 16 bytes, and chooses by each code's fourth bit."""
    quarters = [i32(int.from_bytes(table[n : n + 4], "little")) for n in range(0, 16, 4)]

    def of_word(word: Value) -> Value:
        low_bits = f.binary("and", word, i32(0x07070707))
        pairs = f.binary("or", low_bits, f.binary("lshr", low_bits, i32(4)))
        selector = _permute(f, pairs, pairs, i32(0x20))
        first, second = (_permute(f, quarters[n], quarters[n + 1], selector) for n in (0, 2))
        is_second = _permute(f, f.binary("shl", word, i32(4)), word, i32(_SIGNS))
        return f.binary("xor", first, f.binary("and", f.binary("xor", first, second), is_second))

    return f.convert("bitcast", f.vector(list(map(of_word, f.words(codes)))), codes.type)
