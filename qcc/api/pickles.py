"""Keeps stored pickles loadable. A pickle names a class or function by its module's path, so every
path that a release has written stays importable, as an alias of the module's present name."""

import sys
from importlib import import_module
from types import ModuleType

_RELEASED_PATHS = {
    "qcc.program": "qcc.api.program",
    "qcc.core.errors": "qcc.support.errors",
    "qcc.core.expr": "qcc.symbolic.expr",
    "qcc.core.schedule": "qcc.symbolic.schedule",
    "qcc.core.signature": "qcc.runtime.signature",
}


def alias_released_modules() -> None:
    sys.modules["qcc.core"] = ModuleType("qcc.core")
    sys.modules.update({old: import_module(new) for old, new in _RELEASED_PATHS.items()})
