"""Builds `einsum` from reductions of single operands and contractions of pairs, and `dot` and its
kin from that."""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from qcc.frontend.builders import conform, reductions, views
from qcc.frontend.builders.arithmetic import apply, call, cast
from qcc.frontend.builders.quantization import multipliable
from qcc.frontend.builders.sizes import as_integer
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import BOOL, F32, F64, FLOATS, I4, I8, I32, I64, U8, DType
from qcc.symbolic.expr import Expr, product
from qcc.symbolic.subscripts import Equation

_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_NARROW = (I4, I8, U8)
_TYPICAL_SIZE = 1024


@dataclass(frozen=True)
class Term:
    letters: str
    node: Node

    def size(self, letter: str) -> Expr:
        return self.node.shape[self.letters.index(letter)]

    def arranged(self, letters: str) -> Node:
        """Returns the operand with an axis for each letter. Those that it lacks have size 1."""
        own = [letter for letter in letters if letter in self.letters]
        node = views.transpose(self.node, [self.letters.index(letter) for letter in own])
        return views.expand_dims(node, [n for n, c in enumerate(letters) if c not in own])


def einsum(subscripts: Any, operands: Sequence[Node]) -> Node:
    inputs, output = _parse(subscripts, operands)
    sizes, operands = _sizes(subscripts, inputs, operands)
    operands, dtype = _promoted(operands)
    terms = [_simplified(Term(*pair), sizes) for pair in zip(inputs, operands, strict=True)]
    if dtype == I32 and all(node.dtype in _NARROW for node in operands):
        _check_exact(terms, output, sizes)
    if len(terms) == 1 and set(terms[0].letters) <= set(output):
        return terms[0].arranged(output)
    for step in _order(terms, output, sizes):
        chosen = [terms.pop(number) for number in sorted(step, reverse=True)][::-1]
        needed = output + "".join(term.letters for term in terms)
        terms.append(_combined(chosen, needed, dtype))
    result = terms[0].arranged(output)
    return cast(result, BOOL) if operands[0].dtype == BOOL else result


def _parse(subscripts: Any, operands: Sequence[Node]) -> tuple[list[str], str]:
    """Returns each operand's letters and the result's, with unused letters for the ellipsis."""
    if not isinstance(subscripts, str):
        raise InvalidType(f"einsum: subscripts must be a string, got {type(subscripts).__name__}")

    def refuse(problem: str) -> InvalidValue:
        return InvalidValue(f"einsum {subscripts!r}: {problem}")

    left, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = left.split(",")
    for term in (*inputs, output):
        if not _TERM.fullmatch(term):
            raise refuse(f"{term!r} must be letters, with at most one '...'")
    if len(inputs) != len(operands):
        raise refuse(f"there are subscripts for {len(inputs)} operands, got {len(operands)}")
    hidden: list[int] = []
    for number, (term, node) in enumerate(zip(inputs, operands, strict=True)):
        hidden.append(len(node.shape) - len(term.replace("...", "")))
        if hidden[-1] < 0 or (hidden[-1] and "..." not in term):
            raise refuse(
                f"{term!r} does not fit operand {number}, of shape {shapes.show(node.shape)}"
            )
    counts = Counter(letter for letter in left if letter.isalpha())
    if not arrow:
        output = "..." + "".join(sorted(letter for letter, n in counts.items() if n == 1))
    for letter, count in Counter(output.replace("...", "")).items():
        if count > 1 or letter not in counts:
            problem = (
                "repeats in the result" if count > 1 else "is in the result, but in no operand"
            )
            raise refuse(f"the letter {letter!r} {problem}")
    spare = "".join(letter for letter in string.ascii_letters if letter not in counts)[
        : max(hidden)
    ]
    if len(spare) < max(hidden) or (spare and "..." not in output):
        raise refuse("the result needs a '...' for the axes that the operands' stand for")
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(inputs, hidden, strict=True)]
    return terms, output.replace("...", spare)


def _sizes(
    subscripts: str, inputs: Sequence[str], operands: Sequence[Node]
) -> tuple[dict[str, Expr], list[Node]]:
    """Returns each letter's size, and operands that have those sizes. As in NumPy, 1 broadcasts,
    but only against another operand."""
    found: dict[str, tuple[Expr, int]] = {}
    conformed: list[Node] = []
    for number, (letters, node) in enumerate(zip(inputs, operands, strict=True)):
        own: dict[str, Expr] = {}
        for letter, size in zip(letters, node.shape, strict=True):
            known, origin = (
                (own[letter], number) if letter in own else found.get(letter, (size, number))
            )
            if known != size and (letter in own or 1 not in (known, size)):
                name = f"the letter {letter!r}" if letter in subscripts else "an axis of '...'"
                why = (
                    f"einsum {subscripts!r}: {name} has size {known} in operand {origin}, of shape "
                    f"{shapes.show(operands[origin].shape)}, but {size} in operand {number}, of "
                    f"shape {shapes.show(node.shape)}"
                )
                if (size := conform.equated(known, size, why)) != known:
                    raise InvalidValue(why)
            own[letter] = size
            if letter not in found or found[letter][0] == 1:
                found[letter] = size, number
        conformed.append(conform.respelled(node, tuple(own[letter] for letter in letters)))
    return {letter: size for letter, (size, _) in found.items()}, conformed


def _promoted(operands: Sequence[Node]) -> tuple[list[Node], DType]:
    """Returns the operands in dtypes that can be multiplied, and the accumulator's dtype."""
    operands = list(map(multipliable, operands))
    types = [node.dtype for node in operands]
    if all(dtype in _NARROW for dtype in types):
        return list(operands), I32
    if any(dtype in FLOATS for dtype in types) and any(dtype in _NARROW for dtype in types):
        shapes.matmul_dtype(*(next(t for t in types if t in kind) for kind in (FLOATS, _NARROW)))
    common = reduce(
        lambda a, b: dtypes.as_dtype(np.maximum.resolve_dtypes((a, b, None))[2]),
        (I8 if dtype == I4 else dtype for dtype in types),
    )
    accumulator = I64 if common == BOOL else F32 if common in FLOATS and common != F64 else common
    return [cast(node, common, lazily=True) for node in operands], accumulator


def _simplified(term: Term, sizes: dict[str, Expr]) -> Term:
    """Takes an operand's diagonal where a letter repeats, and drops the axes that broadcast."""
    node, letters = term.node, "".join(dict.fromkeys(term.letters))
    if letters != term.letters:
        fields = {"letters": f"{term.letters}->{letters}"}
        node = Node("einsum", (node,), node.dtype, tuple(map(term.size, letters)), fields)
    kept = "".join(letter for letter in letters if term.size(letter) == sizes[letter])
    return Term(kept, views.reshaped(node, [sizes[letter] for letter in kept]))


def _check_exact(terms: Sequence[Term], output: str, sizes: dict[str, Expr]) -> None:
    """Refuses an einsum that could overflow int32. A single contraction of two operands is left
    to `decompose`, which can also check run-time sizes."""
    summed = [letter for letter in sizes if letter not in output]
    if len(terms) == 2 and _is_matmul(terms[0], terms[1], output):
        if all(letter in term.letters for letter in summed for term in terms):
            return
    ranges = (dtypes.integer_range(term.node.dtype) for term in terms)
    largest = math.prod(max(-low, high) for low, high in ranges)
    why = "this einsum of 8-bit integers could overflow int32; cast an operand to int64 first"
    solver().require((2**31 - 1) // largest - product(sizes[letter] for letter in summed), why)


def _order(terms: Sequence[Term], output: str, sizes: dict[str, Expr]) -> list[tuple[int, ...]]:
    if len(terms) <= 2:
        return [tuple(range(len(terms)))]
    import opt_einsum  # few programs need it

    guess = {
        c: _TYPICAL_SIZE if s.constant is None else max(s.constant, 1) for c, s in sizes.items()
    }
    equation = f"{','.join(term.letters for term in terms)}->{output}"
    given: list[Any] = [tuple(guess[letter] for letter in term.letters) for term in terms]
    return [tuple(step) for step in opt_einsum.contract_path(equation, *given, shapes=True)[0]]


def _combined(terms: Sequence[Term], needed: str, dtype: DType) -> Term:
    """Multiplies the terms and sums over the letters not in `needed`, which orders the rest."""
    first, *others = terms
    if not others:
        return _summed(Term(first.letters, cast(first.node, dtype)), needed, dtype)
    if others[1:]:
        rest = "".join(term.letters for term in others[1:])
        return _combined([_combined(terms[:2], needed + rest, dtype), *others[1:]], needed, dtype)
    a = _summed(first, needed + others[0].letters, dtype)
    b = _summed(others[0], needed + first.letters, dtype)
    letters = "".join(
        dict.fromkeys(c for c in needed + a.letters + b.letters if c in a.letters + b.letters)
    )
    if not _is_matmul(a, b, needed):
        sides = (cast(term.arranged(letters), dtype) for term in (a, b))
        return _summed(Term(letters, apply("mul", *sides)), needed, dtype)
    kept = "".join(letter for letter in letters if letter in needed)
    if kept[-1] not in b.letters:  # the right operand is the one that is vectorized
        a, b = b, a
    if a.node.dtype != b.node.dtype and dtype != I32:
        a, b = (Term(term.letters, cast(term.node, dtype, lazily=True)) for term in (a, b))
    equation = Equation((a.letters, b.letters), kept)
    shape = equation.shape([a.node.shape, b.node.shape])
    return Term(kept, Node("einsum", (a.node, b.node), dtype, shape, {"letters": str(equation)}))


def _is_matmul(a: Term, b: Term, needed: str) -> bool:
    """Returns whether matrix instructions apply, and have an operand to reuse."""
    left, right, types = set(a.letters), set(b.letters), (a.node.dtype, b.node.dtype)
    suits = all(t in FLOATS for t in types) or all(t in _NARROW for t in types)
    return suits and bool((left & right) - set(needed)) and bool((left ^ right) & set(needed))


def _summed(term: Term, needed: str, dtype: DType) -> Term:
    axes = [number for number, letter in enumerate(term.letters) if letter not in needed]
    if not axes:
        return term
    kept = "".join(letter for letter in term.letters if letter in needed)
    return Term(kept, reductions.total(term.node, axes, dtype))


def tensordot(a: Node, b: Node, axes: Any = 2) -> Node:
    left, right = _paired_axes(axes, len(a.shape), len(b.shape))
    what = f"a product of shapes {shapes.show(a.shape)} and {shapes.show(b.shape)}"
    if len(a.shape) + len(b.shape) > len(string.ascii_letters):
        raise InvalidValue(f"{what} has too many axes")
    first = string.ascii_letters[: len(a.shape)]
    second = list(string.ascii_letters[len(a.shape) :][: len(b.shape)])
    for mine, theirs in zip(left, right, strict=True):  # a size of 1 must not broadcast here
        size, other = a.shape[mine], b.shape[theirs]
        why = f"{what}: the summed sizes {size} and {other} differ"
        if conform.equated(size, other, why) != size:
            raise InvalidValue(why)
        b, second[theirs] = conform.respelled(b, shapes.take(b.shape, (size,), theirs)), first[mine]
    kept = [c for c in first if c not in second] + [c for c in second if c not in first]
    return einsum(f"{first},{''.join(second)}->{''.join(kept)}", [a, b])


def _paired_axes(axes: Any, *ranks: int) -> list[list[int]]:
    if not isinstance(axes, tuple | list):
        count = as_integer(axes, "tensordot's axes")
        axes = range(-count, 0), range(count)
    sides = [side if isinstance(side, tuple | list | range) else [side] for side in axes]
    paired = [
        [views.axis_number(a, r) for a in side] for side, r in zip(sides, ranks, strict=False)
    ]
    if len(sides) != 2 or any(len(set(side)) != len(other) for side in paired for other in paired):
        raise InvalidValue(f"tensordot takes two equally long lists of distinct axes, got {axes}")
    return paired


def dot(a: Node, b: Node) -> Node:
    if not a.shape or not b.shape:
        return call(np.multiply, a, b)
    return tensordot(a, b, (-1, max(len(b.shape) - 2, 0)))


def vdot(a: Node, b: Node) -> Node:
    return dot(views.reshape(a, -1), views.reshape(b, -1))


def outer(a: Node, b: Node) -> Node:
    return call(np.multiply, views.expand_dims(views.reshape(a, -1), 1), views.reshape(b, -1))
