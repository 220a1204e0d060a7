"""How the simulator reports a broken program."""

import numpy as np


class Fault(Exception):
    """The PTX, or its launch, is invalid or has undefined behaviour."""


class Violation(Exception):
    """The cause of a fault. A caller that knows the line and the block turns it into a Fault."""

    def __init__(self, cause: str, thread: int | None = None):
        super().__init__(cause)
        self.thread = thread


def fault_at(line: int, text: str, cause: object) -> Fault:
    return Fault(f"line {line}: `{' '.join(text.split())}`: {cause}")


def forbid(
    wrong: np.ndarray, threads: np.ndarray, cause: str, addresses: np.ndarray | None = None
) -> None:
    """Raises a Violation for the first thread that has anything set in its row of `wrong`."""
    if np.count_nonzero(wrong):
        row = np.nonzero(wrong)[0][0]
        place = "" if addresses is None else f" (address {int(addresses[row]):#x})"
        raise Violation(cause + place, int(threads[row]))
