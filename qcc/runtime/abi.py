"""The ABI between compiled code and its callers: status codes and the workspace's layout."""

from dataclasses import dataclass

from qcc.support.arrays import ALIGNMENT
from qcc.symbolic.expr import Expr, Var

SUCCESS, NULL_POINTER, INVALID_SIZE = 0, 161001, 161002
UNSUPPORTED_CPU, INDEX_OUT_OF_RANGE, DRIVER_ERROR = 161003, 161004, 161005
OUT_OF_MEMORY, INTERRUPTED = 161006, 161007
FIRST_FAILURE = 162000
"""Code that runs in this process has a status for each step that can fail, from this one on."""

ALLOCATOR, MONITOR = "allocator", "monitor"
"""What a program may take after its pool. The first is a `qcc_allocator`. The second is an array of
words, in this process only: a function that says whether to stop, or null, and then room for the
values of the program's own sizes, which it stores if it fails."""
MONITOR_SIZES = 1

THREADS = Var("size", "#threads")
"""This variable is the thread count among the run-time sizes. No real size has such a name."""


@dataclass(frozen=True)
class Workspace:
    """An arena for the tensors between kernels, then a scratch area for each thread."""

    arena: Expr
    scratch: Expr

    @property
    def bytes(self) -> Expr:
        slack = ALIGNMENT - 1  # the caller need not align it
        return self.arena + Expr.of(THREADS) * self.scratch + slack
