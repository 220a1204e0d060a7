"""Comparisons and tests."""

import numpy as np

from qcc.simulator.block import BITS, Register, Step, all_bits
from qcc.simulator.faults import Violation
from qcc.simulator.instructions.decoding import (
    Compute,
    assign,
    bitwise,
    instruction,
    integer_type,
    lanewise,
    together,
)
from qcc.simulator.instructions.rounding import format_of
from qcc.simulator.operands import Operands
from qcc.simulator.parser import width_of

RELATIONS: dict[str, Compute] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
FLOAT_RELATIONS: dict[str, Compute] = RELATIONS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
JOINS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
MODIFIERS = "([a-z]+)(?:.(and|or|xor))?(.ftz)?"
SCALAR = "[bsu](?:16|32|64)|b?f16|f32|f64"


def relation_for(name: str, ftz: str | None, kind: str) -> Compute:
    if "f" in kind and name in FLOAT_RELATIONS:
        form, relation = format_of(kind), FLOAT_RELATIONS[name]
        if ftz:
            return lambda a, b: relation(form.view(form.flush(a)), form.view(form.flush(b)))
        return lambda a, b: relation(form.view(a), form.view(b))
    name = UNSIGNED.get(name, name) if kind[0] == "u" else name
    if ftz or name not in (("eq", "ne") if kind[0] == "b" else RELATIONS):
        raise Violation(f"unknown instruction or modifier: .{kind} has no such comparison")
    dtype, relation = integer_type(kind), RELATIONS[name]
    return lambda a, b: relation(a.view(dtype), b.view(dtype))


def joined(
    operands: Operands, join: str | None, kind: str, test: Compute
) -> tuple[list[Register], Compute]:
    """Returns the sources, and `test` combined with the optional predicate among them."""
    _, a, b, *extra = operands.expect(4 if join else 3)
    sources = [operands.source(a, kind), operands.source(b, kind)]
    if not join:
        return sources, test
    negated = extra[0].startswith("!")
    sources.append(operands.source(extra[0].removeprefix("!"), "pred"))
    return sources, lambda a, b, p: JOINS[join](test(a, b), p ^ negated)


@instruction(f"setp.{MODIFIERS}.({SCALAR}|b?f16x2)")
def set_predicate(
    operands: Operands, name: str, join: str | None, ftz: str | None, kind: str
) -> Step:
    relation = relation_for(name, ftz, kind)
    targets = [operands.target(text, "pred") for text in operands.expect(3, 4)[0].split("|", 1)]

    def half(index: int) -> Step:
        def propagate(values: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
            unknown = bitwise(values, masks[:2]).view(np.uint16)[index::2] != 0
            return bitwise(values, [unknown, *masks[2:]])

        sources, test = joined(operands, join, kind, lambda a, b: relation(a, b)[index::2].copy())
        return assign(targets[index], sources, test, propagate)

    def whole(index: int) -> Step:
        test = (lambda a, b: ~relation(a, b)) if index else relation
        return assign(targets[index], *joined(operands, join, kind, test))

    part = half if kind.endswith("x2") else whole
    return together(targets, [part(index) for index in range(len(targets))])


@instruction(f"set.{MODIFIERS}.([su](?:16|32)|b?f16|f32).({SCALAR})")
def set_value(
    operands: Operands, name: str, join: str | None, ftz: str | None, result: str, kind: str
) -> Step:
    sources, test = joined(operands, join, kind, relation_for(name, ftz, kind))
    dtype = BITS[width_of(result)]
    true = format_of(result).encode(np.ones(1)) if "f" in result else ~dtype.type(0)
    target = operands.target(operands.texts[0], result)
    return assign(target, sources, lambda *values: all_bits(test(*values), dtype) & true)


def is_subnormal(x: np.ndarray) -> np.ndarray:
    return (x != 0) & (np.abs(x) < np.finfo(x.dtype).smallest_normal)


PROPERTIES: dict[str, Compute] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & ~is_subnormal(x),  # PTX counts zero as normal
    "subnormal": is_subnormal,
}


@instruction(f"testp.({'|'.join(PROPERTIES)}).(f32|f64)")
def has_property(operands: Operands, name: str, kind: str) -> Step:
    form = format_of(kind)
    return lanewise(operands, ["pred", kind], lambda a: PROPERTIES[name](form.view(a)))
