"""Brings what earlier releases stored up to today's forms, as it is loaded. No other module knows
an old form. `tests/formats` has a sample of each."""

import re
import sys
from functools import reduce
from importlib import import_module
from types import ModuleType
from typing import Any

from qcc.support.names import without_folder

Table = dict[str, Any]

_INDEX_OUT_OF_RANGE = 161004
_SIZE_ARGUMENT = re.compile(r'"(\d+) ([^\s"]+) (\w+)"')
_SIZE_ELEMENT = re.compile(r'"(\d+) (\d+) \+?(-?1) (\w+)"')

_MOVED_MODULES = {
    "qcc.program": "qcc.api.program",
    "qcc.core.errors": "qcc.support.errors",
    "qcc.core.expr": "qcc.symbolic.expr",
    "qcc.core.schedule": "qcc.symbolic.schedule",
    "qcc.core.signature": "qcc.runtime.signature",
}


def alias_moved_modules() -> None:
    """A pickle names a class or a function by the module that it was in."""
    sys.modules["qcc.core"] = ModuleType("qcc.core")
    sys.modules.update({old: import_module(new) for old, new in _MOVED_MODULES.items()})


def program_table(table: Table, version: int) -> Table:
    """Upgrades the table of a `.qcc` file or a pickled program."""
    if version >= 3:
        return table
    # Version 1 lacks these entries.
    added: Table = {"routines": 0, "prefix": "", "nesting": None}
    added |= {"size_arguments": [], "size_elements": []}
    source: Table = {"cycles": {}, "spare_units": False} | table["source"]
    added |= {"contiguous": [], "bound": [], "allocates": False}  # and version 2 these
    added |= _plan(table)
    # Versions 1 and 2 hold whole paths, which saving the program again must not pass on.
    source["origins"] = [at and (without_folder(at[0]), at[1]) for at in source["origins"]]
    return added | table | {"source": source}


def _plan(table: Table) -> Table:
    """Versions 1 and 2 list a GPU's launches, and the flags in the arena that a call may set."""
    checks = table["checks"]
    if not table["triple"].startswith("nvptx"):  # its code has one status for all of its flags
        message = ", or ".join(dict.fromkeys(message for _, message in checks))
        failure = {"Failure": [_INDEX_OUT_OF_RANGE, message]}
        return {"plan": [], "failures": [[_INDEX_OUT_OF_RANGE, failure]]}
    arena = len(table["inputs"]) + len(table["results"]) + table["constants"]
    flags = [{"Check": [{"Buffer": [arena, {"Expr": at}]}, message, ""]} for at, message in checks]
    return {"plan": [*map(_launch, table["launches"]), *flags], "failures": []}


def _launch(stored: list[Any]) -> Table:
    kernel, blocks, threads, shared_bytes, buffers, conditions, *views = stored

    def expressions(items: list[Any]) -> list[Table]:
        return [{"Expr": terms} for terms in items]

    maps = [{"TensorMap": [*v[:2], *map(expressions, v[2:4]), v[4]]} for v in views]
    buffers = [{"Buffer": [base, {"Expr": offset}]} for base, offset in buffers]
    shared = {"Expr": [[shared_bytes]]}
    step = {"Launch": [kernel, {"Expr": blocks}, buffers, shared, threads, None, maps]}
    for predicates, hold in reversed(conditions):
        if not hold:  # then their minimum is negative
            least = reduce(lambda a, b: [[1, ["min", a, b]]], predicates)
            predicates = [[*([-factor, *rest] for factor, *rest in least), [-1]]]
        step = {"When": [expressions(predicates), [step]]}
    return step


def module_text(text: str) -> str:
    """Released IR has each entry of `qcc.sizes` and `qcc.elements` as one string."""

    def upgraded(attribute: re.Match[str]) -> str:
        entries = _SIZE_ELEMENT.sub(
            r'{input = \1, index = \2, sign = \3, size = "\4"}', attribute[0]
        )
        return _SIZE_ARGUMENT.sub(r'{position = \1, name = "\2", size = "\3"}', entries)

    return re.sub(r'qcc\.(?:sizes|elements)\s*=\s*\[(?:\s*"[^"\n]*"\s*,?)+', upgraded, text)


def schedule_file(content: Table) -> Table:
    """Version 1 names kernels only by their numbers, and those were another compiler's."""
    return content | {"version": 2, "strict": False} if content.get("version") == 1 else content


def pickled_schedule(state: Table) -> Table:
    """One that has no `strict` is of version 1."""
    return {"strict": False} | state
