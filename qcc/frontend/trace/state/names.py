"""Finds the names that a function's bytecode reads and writes."""

import dis
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import dropwhile
from types import CodeType

_LOADS = (
    "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF",
    "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM",
)  # fmt: skip
_LOOKAHEAD = 12


@dataclass
class Names:
    """Variables and attributes alike, in a function and in those that are nested in it."""

    mentioned: set[str] = field(default_factory=set[str])
    read: set[str] = field(default_factory=set[str])
    """Leaves out what is only assigned, or only added to as in `count += 1` and `log.append(x)`."""
    subscripted: set[str] = field(default_factory=set[str])
    """What is read as in `config["scale"]`, which `read` leaves out. It has the key instead."""
    assigned: set[str] = field(default_factory=set[str])
    """The globals that it assigns to."""
    modules: set[str] = field(default_factory=set[str])
    """What it imports."""
    calls_type: bool = False
    """Whether it asks for the `type` of anything but `self`, outside a `raise`."""


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    found = Names(mentioned={*code.co_names, *code.co_freevars})
    instructions = list(dis.get_instructions(code))
    tallies = {_start(item) for item in instructions if _adds_to_target(item)} - {None}
    for number, item in enumerate(instructions[:-1]):
        following = instructions[number + 1 : number + _LOOKAHEAD]
        if item.opname in _LOADS and _start(item) not in tallies:
            key = _constant_key(following)
            attribute = item.argval in ("getattr", "hasattr") and _constant_attribute(following)
            found.read.add(key or attribute or item.argval)
            found.subscripted |= {item.argval} if key else set()
        if item.opname == "STORE_GLOBAL":
            found.assigned.add(item.argval)
        if item.opname == "IMPORT_NAME":
            found.modules.add(item.argval)
        if item.opname == "MATCH_CLASS":  # its attributes' names are constants
            found.read.add("getattr")
        if (item.opname, item.argval) == ("LOAD_GLOBAL", "type") and following[0].argval != "self":
            found.calls_type |= not _leads_to_raise(instructions[number:])
    for inner in (names_in(item) for item in code.co_consts if isinstance(item, CodeType)):
        found.mentioned |= inner.mentioned
        found.read |= inner.read
        found.subscripted |= inner.subscripted
        found.assigned |= inner.assigned
        found.modules |= inner.modules
        found.calls_type |= inner.calls_type
    return found


def _constant_key(following: Sequence[dis.Instruction]) -> str | None:
    """Returns the key, if these instructions subscript the last value by a string."""
    is_subscript = [item.opname for item in following[:2]] == ["LOAD_CONST", "BINARY_SUBSCR"]
    return following[0].argval if is_subscript and type(following[0].argval) is str else None


def _constant_attribute(following: Sequence[dis.Instruction]) -> str | None:
    """Returns the name, if these instructions pass the arguments of `getattr(a.b, "name", 0)`."""
    rest = list(dropwhile(lambda item: item.opname == "LOAD_ATTR", following[1:]))
    call = next(dropwhile(lambda item: item.opname == "LOAD_CONST", rest), None)
    is_plain = call is not None and call is not rest[0] and call.opname in ("PRECALL", "CALL")
    return rest[0].argval if is_plain and type(rest[0].argval) is str else None


def _adds_to_target(item: dis.Instruction) -> bool:
    is_augmented = item.opname == "BINARY_OP" and item.argrepr == "+="
    return is_augmented or (item.opname in _LOADS and item.argval == "append")


def _leads_to_raise(rest: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions raise before they branch, store or return anything."""
    ends = ("JUMP", "FOR_ITER", "STORE", "POP_TOP", "RETURN", "YIELD", "RAISE")
    first = next(item for item in rest if any(end in item.opname for end in ends))
    return first.opname == "RAISE_VARARGS"


def _start(item: dis.Instruction) -> tuple[int | None, int] | None:
    """In `a.b[0] += 1` and `a.b.append(1)`, the loads of the target start where the update does."""
    place = item.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)
