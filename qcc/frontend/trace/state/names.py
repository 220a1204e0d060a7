"""Finds the names that a function's bytecode reads and writes."""

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from types import CodeType

_LOADS = (
    "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF",
    "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM",
)  # fmt: skip


@dataclass
class Names:
    """Variables and attributes alike, in a function and in those that are nested in it."""

    mentioned: set[str] = field(default_factory=set[str])
    read: set[str] = field(default_factory=set[str])
    """Leaves out what is only assigned, or only added to as in `count += 1` and `log.append(x)`."""
    assigned: set[str] = field(default_factory=set[str])
    """The globals that it assigns to."""
    modules: set[str] = field(default_factory=set[str])
    """What it imports."""
    calls_type: bool = False
    """Whether it asks for the `type` of anything but `self`."""


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    found = Names(mentioned={*code.co_names, *code.co_freevars})
    instructions = list(dis.get_instructions(code))
    tallies = {_start(item) for item in instructions if _adds_to_target(item)} - {None}
    for item, following in pairwise(instructions):
        if item.opname in _LOADS and _start(item) not in tallies:
            found.read.add(item.argval)
        if item.opname == "STORE_GLOBAL":
            found.assigned.add(item.argval)
        if item.opname == "IMPORT_NAME":
            found.modules.add(item.argval)
        if item.opname == "MATCH_CLASS":  # its attributes' names are constants
            found.read.add("getattr")
        if (item.opname, item.argval) == ("LOAD_GLOBAL", "type") and following.argval != "self":
            found.calls_type = True
    for inner in (names_in(item) for item in code.co_consts if isinstance(item, CodeType)):
        found.mentioned |= inner.mentioned
        found.read |= inner.read
        found.assigned |= inner.assigned
        found.modules |= inner.modules
        found.calls_type |= inner.calls_type
    return found


def _adds_to_target(item: dis.Instruction) -> bool:
    is_augmented = item.opname == "BINARY_OP" and item.argrepr == "+="
    return is_augmented or (item.opname in _LOADS and item.argval == "append")


def _start(item: dis.Instruction) -> tuple[int | None, int] | None:
    """In `a.b[0] += 1` and `a.b.append(1)`, the loads of the target start where the update does."""
    place = item.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)
