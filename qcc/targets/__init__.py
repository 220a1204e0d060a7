"""The machines that qcc compiles for, as tables."""

import difflib
import re
from functools import cache

from qcc.support.errors import InvalidType, InvalidValue
from qcc.targets import host
from qcc.targets.atom import Atom
from qcc.targets.cpu import CPU_TARGETS
from qcc.targets.gpu import GPU_TARGETS
from qcc.targets.target import Target

__all__ = ["TARGETS", "UNSPECIFIED", "Atom", "Target", "find"]

TARGETS = {target.name: target for target in (*CPU_TARGETS, *GPU_TARGETS)}

_CUDA = re.compile(r"cuda(?::([0-9]{1,3}))?")


class _Default(str):
    pass


UNSPECIFIED = _Default("host")
"""The host, unless the source has made a choice."""


def find(name: object) -> Target:
    host.check_system()
    if isinstance(name, Target):
        return name
    if not isinstance(name, str):
        raise InvalidType(f"target must be a name such as 'host', got {name!r}")
    if name == "host":
        return _host()
    if match := _CUDA.fullmatch(name):  # with no GPU, the one that runs on the most
        fitted = (host.fitted_to_gpu(t, int(match[1] or 0)) for t in reversed(GPU_TARGETS))
        return next(filter(None, fitted), GPU_TARGETS[0])
    if name not in TARGETS:
        names = ["host", "cuda", *TARGETS]
        close = difflib.get_close_matches(name.lower(), names, n=1)
        guess = f" (did you mean {close[0]!r}?)" if close else ""
        raise InvalidValue(f"unknown target {name!r}{guess}; targets are {', '.join(names)}")
    return TARGETS[name]


DISTRUSTED: set[str] = set()
"""The targets that failed their self-check on this machine."""
DENIED: set[str] = set()
"""The targets that the system has denied this process permission to run."""


def for_folding() -> Target:
    """Returns this machine's best target that needs no self-check, and no permission to run."""
    plain = (t for t in _runnable() if t.proven and not any(atom.registers for atom in t.atoms))
    return list(plain)[-1]


def _host() -> Target:
    return next(
        target for target in reversed(_runnable()) if target.name not in DISTRUSTED | DENIED
    )


@cache
def _runnable() -> list[Target]:
    able = [target for target in CPU_TARGETS if host.may_mean(target)]
    caches = host.caches(able[-1].caches)
    return [host.fitted(target, caches) for target in able]
