"""Brings what earlier releases stored up to today's forms, as it is loaded. No other module knows
an old form. `tests/formats` has a sample of each."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from qcc.support.names import without_folder

Table = dict[str, Any]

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
    added["contiguous"] = []  # and version 2 this one
    # Versions 1 and 2 hold whole paths, which saving the program again must not pass on.
    source["origins"] = [at and (without_folder(at[0]), at[1]) for at in source["origins"]]
    return added | table | {"source": source}


def schedule_file(content: Table) -> Table:
    """Version 1 names kernels only by their numbers, and those were another compiler's."""
    return content | {"version": 2, "strict": False} if content.get("version") == 1 else content


def pickled_schedule(state: Table) -> Table:
    """One that has no `strict` is of version 1."""
    return {"strict": False} | state
