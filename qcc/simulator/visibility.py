"""Says which global writes a block may rely on, by the PTX memory model's release and acquire.

A release gives the writes that are ordered before it a ticket. An atomic write leaves its thread's
tickets at its address, and an atomic read sees those that are there. An acquire then makes them
the thread's own, and a barrier the whole block's. Another block's write may be read only by a
thread that holds its ticket.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

Tickets = set[int]


def _by_thread() -> dict[int, Tickets]:
    return defaultdict(set)


@dataclass
class View:
    """One block's view of global memory."""

    first: int
    """The grid index of its first thread."""
    waiting: np.ndarray
    """The threads that may still be running beside the launch before this one."""
    seen: dict[int, Tickets] = field(default_factory=_by_thread)
    acquired: dict[int, Tickets] = field(default_factory=_by_thread)
    released: dict[int, Tickets] = field(default_factory=_by_thread)
    all_acquired: Tickets = field(default_factory=set)
    all_released: Tickets = field(default_factory=set)

    def acquire(self, threads: np.ndarray) -> None:
        for thread in self.seen.keys() & set(threads.tolist()):
            self.acquired[thread] |= self.seen.pop(thread)

    def release(self, threads: np.ndarray, ticket: int) -> None:
        for thread in threads.tolist():
            self.released[thread] |= {ticket, *self.acquired.get(thread, ()), *self.all_acquired}

    def order(self) -> None:
        """Passes a barrier."""
        self.all_acquired.update(*self.acquired.values())
        self.all_released.update(*self.released.values())
        self.acquired.clear()
        self.released.clear()

    def holds(self, threads: np.ndarray, tickets: np.ndarray) -> np.ndarray:
        """Returns whether each thread holds each ticket in its row."""
        held = np.isin(tickets, list(self.all_acquired))
        for thread, own in self.acquired.items():
            held[threads == thread] |= np.isin(tickets[threads == thread], list(own))
        return held
