"""Refuses a branch or a loop's body that changes Python's own state.

It runs once while tracing, whether the program then runs it never or many times. Only a write to a
traced tensor can follow the program, so any other change that the function could see is refused.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from typing import Any

from qcc.frontend.trace.state.reach import reach
from qcc.frontend.trace.state.snapshot import Snapshot
from qcc.frontend.trace.tensor import Tensor
from qcc.support.errors import InvalidType


@contextmanager
def without_effects(
    what: str, functions: Sequence[Any], outer: Callable[..., Any]
) -> Generator[None]:
    """`outer` is the function that is being compiled. What it closes over and never reads, such as
    a count of traces, may change, and so may a memo that is only filled in."""
    before = Snapshot(reach(functions, writes=True), checksums=True)
    yield
    storages = {id(t.storage) for t in before.reached.traced if isinstance(t, Tensor)}
    writes = {v.place for v in before.reached.variables if v.place[0] in storages}
    changes = before.changes() - before.additions() - writes
    if not changes:
        return
    unread = reach([outer], writes=True).places - reach([outer, *functions]).places
    if changes - unread:
        raise InvalidType(
            f"{what}'s function changes a variable, a container or a NumPy array outside it, which "
            "is used after it has ended. That happens once, while tracing, however often the "
            "program runs it. Return the new value instead, or write to a tensor: `x[...] = y`, "
            "where x comes from qcc.zeros or qcc.asarray"
        )
