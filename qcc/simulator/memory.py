"""Global memory, and the simpler spaces that no other thread can write."""

import itertools
from collections.abc import Iterator
from typing import cast

import numpy as np

from qcc.simulator.faults import Fault, forbid
from qcc.simulator.visibility import Tickets, View

# Each allocation sits in the middle of its own 2**40 bytes, so no stray index reaches another.
REGION = 40
SEVERAL, ATOMIC = -1, -(2**31)  # in place of a writer's id
_TOO_EARLY = "before griddepcontrol.wait, while the launch before this one may still be running"


def check_aligned(threads: np.ndarray, addresses: np.ndarray, size: int, space: str) -> None:
    forbid(addresses & (size - 1), threads, f"misaligned {size}-byte {space} access", addresses)


def ordered(base: int) -> int:
    """Returns the id that replaces a writer's, once a barrier has ordered its store before the
    block's other threads."""
    return SEVERAL - 1 - base % (2**31 - 3)


class Allocation:
    def __init__(self, base: int, offset: int, nbytes: int):
        self.base, self.start, self.end = base, base + offset, base + offset + nbytes
        # Padded so that an aligned access of any size is one row of a reshaped array.
        self.data = np.zeros((offset + nbytes + 31) // 32 * 32, np.uint8)
        self.unwritten = np.ones(len(self.data), bool)
        self.writers: np.ndarray | None = None
        self.recent: list[tuple[np.ndarray, int]] = []
        """The rows that have been stored since the last barrier, with their size."""
        self.unreleased: list[tuple[np.ndarray, int]] = []
        """Likewise for those that the running block has stored, and that have no ticket."""
        self.tickets = np.zeros(0, np.int32)
        self.unfinished: np.ndarray | None = None
        """Marks what the launches that this one may overlap have written."""

    def rows(
        self, threads: np.ndarray, addresses: np.ndarray, size: int, used: np.ndarray | int
    ) -> np.ndarray:
        outside = (addresses < self.start) | (addresses + used > self.end)
        cause = f"out of bounds of the {self.end - self.start} global bytes at {self.start:#x}"
        forbid(outside, threads, cause, addresses)
        return (addresses - self.base) // size

    def _foreign(self, threads: np.ndarray, rows: np.ndarray, size: int, view: View) -> np.ndarray:
        """Marks the bytes that another block has written, and has not handed to these threads."""
        if self.writers is None:
            return np.zeros((len(rows), size), bool)
        writers = self.writers.reshape(-1, size).take(rows, axis=0)
        is_own = (writers > view.first) & (writers <= view.first + len(view.waiting))
        foreign = (writers != 0) & ~is_own & (writers != ordered(view.first))
        foreign &= (writers != SEVERAL) & (writers != ATOMIC)
        if np.count_nonzero(foreign):
            foreign &= ~view.holds(threads, self.tickets.reshape(-1, size).take(rows, axis=0))
        return foreign

    def _check_visible(
        self, threads: np.ndarray, addresses: np.ndarray, size: int, view: View, is_cached: bool
    ) -> None:
        rows = (addresses - self.base) // size
        if self.unfinished is not None:
            unfinished = self.unfinished.reshape(-1, size).take(rows, axis=0)
            cause = "a read through the non-coherent cache of what an overlapping launch writes"
            forbid(unfinished & is_cached, threads, cause, addresses)
            early = unfinished & view.waiting[threads, None]
            forbid(early, threads, f"a read {_TOO_EARLY}", addresses)
        cause = "global race: a read of another block's write, with no release and acquire between"
        forbid(self._foreign(threads, rows, size, view), threads, cause, addresses)
        if is_cached and self.writers is not None:
            cause = "a read through the non-coherent cache of what this launch has written"
            forbid(self.writers.reshape(-1, size).take(rows, axis=0), threads, cause, addresses)

    def load(
        self,
        threads: np.ndarray,
        addresses: np.ndarray,
        size: int,
        used: np.ndarray | None,
        view: View,
        is_cached: bool,
    ) -> np.ndarray:
        rows = self.rows(threads, addresses, size, size if used is None else used)
        if self.writers is not None or self.unfinished is not None:
            self._check_visible(threads, addresses, size, view, is_cached)
        data = self.data.reshape(-1, size).take(rows, axis=0)
        unwritten = self.unwritten.reshape(-1, size).take(rows, axis=0)
        if used is not None:
            wanted = np.arange(size) < used[:, None]
            data *= wanted
            unwritten &= wanted
        forbid(unwritten, threads, "read of uninitialized global memory", addresses)
        return data

    def _start_writing(self, threads: np.ndarray, addresses: np.ndarray, view: View) -> np.ndarray:
        forbid(view.waiting[threads], threads, f"a write {_TOO_EARLY}", addresses)
        if self.writers is None:
            self.writers, self.tickets = np.zeros((2, len(self.data)), np.int32)
        return self.writers

    def atomic_cell(
        self, thread: np.ndarray, address: np.ndarray, size: int, view: View
    ) -> np.ndarray:
        self.load(thread, address, size, None, view, is_cached=False)
        span = slice(start := int(address[0]) - self.base, start + size)
        self._start_writing(thread, address, view)[span] = ATOMIC
        return self.data[span]

    def release(self, threads: np.ndarray, view: View, ticket: int) -> None:
        """Gives a ticket to what these threads have stored, or have passed a barrier after."""
        for rows, size in self.unreleased if self.writers is not None else ():
            writers = cast(np.ndarray, self.writers).reshape(-1, size)[rows]
            tickets = self.tickets.reshape(-1, size)
            is_before = np.isin(writers, [*(view.first + threads + 1), ordered(view.first)])
            tickets[rows] = np.where(is_before & (tickets[rows] == 0), ticket, tickets[rows])

    def store(
        self, threads: np.ndarray, addresses: np.ndarray, new: np.ndarray, view: View
    ) -> None:
        size, base = new.shape[1], view.first
        rows = self.rows(threads, addresses, size, size)
        writers = self._start_writing(threads, addresses, view).reshape(-1, size)
        data, tickets = self.data.reshape(-1, size), self.tickets.reshape(-1, size)
        # Ids wrap only in grids too large to simulate.
        ids = ((base + threads) % (2**31 - 1) + 1).astype(np.int32)[:, None]
        previous = writers.take(rows, axis=0)
        contested = (previous != 0) & (previous != ids) & (previous != ordered(base))
        if view.all_acquired or view.acquired:
            contested &= ~view.holds(threads, tickets[rows]) & (previous != ATOMIC)
            tickets[rows] = 0
        self.recent.append((rows, size))
        self.unreleased.append((rows, size))
        cause = "global race: two threads write different values to one byte"
        forbid(contested & (data.take(rows, axis=0) != new), threads, cause, addresses)
        data[rows] = new
        forbid(data.take(rows, axis=0) != new, threads, cause, addresses)
        writers[rows] = ids
        contested |= writers.take(rows, axis=0) != ids
        if np.count_nonzero(contested):
            row, byte = np.nonzero(contested)
            writers[rows[row], byte] = SEVERAL
        self.unwritten.reshape(-1, size)[rows] = False


class Memory:
    """A device's global memory, which knows of every byte whether it has been written."""

    def __init__(self):
        self._allocations: dict[int, Allocation] = {}
        self.view = View(0, np.zeros(1024, bool))
        """That of the running block."""
        self._left_at: dict[int, Tickets] = {}
        self._tickets = itertools.count(1)
        self._is_overtaken = False
        """Whether the last launch let the next start before it had itself waited."""

    def allocate(self, nbytes: int, offset: int = 0) -> int:
        """Returns the address of `nbytes` uninitialized bytes, `offset` past a multiple of 256."""
        if nbytes < 0 or offset < 0:
            raise Fault(f"cannot allocate {nbytes} bytes at offset {offset}")
        region = len(self._allocations) + 1
        base = (region << REGION) + (1 << REGION - 1)
        self._allocations[region] = Allocation(base, int(offset), int(nbytes))
        return self._allocations[region].start

    def write(self, address: int, data: np.ndarray) -> None:
        data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        allocation, span = self._span(address, len(data))
        allocation.data[span] = data
        allocation.unwritten[span] = False

    def read(self, address: int, nbytes: int, allow_uninitialized: bool = False) -> np.ndarray:
        allocation, span = self._span(address, nbytes)
        unwritten = allocation.unwritten[span]
        if not allow_uninitialized and unwritten.any():
            raise Fault(
                f"{np.count_nonzero(unwritten)} of the {nbytes} bytes at {address:#x} are "
                f"uninitialized, the first at offset {unwritten.argmax()}"
            )
        return allocation.data[span].copy()

    def _span(self, address: int, nbytes: int) -> tuple[Allocation, slice]:
        allocation = self._allocations.get(address >> REGION)
        if not allocation or not allocation.start <= address <= address + nbytes <= allocation.end:
            raise Fault(f"the {nbytes} bytes at {address:#x} are out of bounds")
        return allocation, slice(address - allocation.base, address - allocation.base + nbytes)

    def start_launch(self, is_dependent: bool) -> None:
        """Clears the race detector. A launch is ordered after all earlier ones, but a dependent one
        only from its griddepcontrol.wait on."""
        for allocation in self._allocations.values():
            marks = [allocation.unfinished] * self._is_overtaken + [allocation.writers]
            marks = [mark != 0 for mark in marks if mark is not None and is_dependent]
            allocation.unfinished = np.any(marks, axis=0) if marks else None
            allocation.writers = None
        self._left_at, self._is_overtaken = {}, False

    def start_block(self, first: int, threads: int, is_dependent: bool) -> None:
        self.view = View(first, np.full(threads, is_dependent))
        for allocation in self._allocations.values():
            allocation.recent, allocation.unreleased = [], []

    def let_dependents_start(self, threads: np.ndarray) -> None:
        self._is_overtaken |= bool(self.view.waiting[threads].any())

    def order_block(self) -> None:
        """Orders recent stores at a barrier of the running block."""
        self.view.order()
        for allocation in self._allocations.values():
            while allocation.recent:
                rows, size = allocation.recent.pop()
                if allocation.writers is not None:
                    allocation.writers.reshape(-1, size)[rows] = ordered(self.view.first)

    def release(self, threads: np.ndarray) -> None:
        ticket = next(self._tickets)
        for allocation in self._allocations.values():
            allocation.release(threads, self.view, ticket)
        self.view.release(threads, ticket)

    def atomic_cell(self, thread: np.ndarray, address: np.ndarray, size: int) -> np.ndarray:
        """Returns the bytes that one thread's atomic reads and writes."""
        ((allocation, _),), number = self._split(thread, address, size), int(thread[0])
        left = self._left_at.setdefault(int(address[0]), set())
        self.view.seen[number] |= left
        left.update(self.view.released.get(number, ()), self.view.all_released)
        return allocation.atomic_cell(thread, address, size, self.view)

    def load(
        self,
        threads: np.ndarray,
        addresses: np.ndarray,
        size: int,
        used: np.ndarray | None = None,
        is_cached: bool = False,
    ) -> np.ndarray:
        """Returns `size` bytes for each thread. Those past its `used` are zero, and not read.
        `is_cached` is whether they come through the non-coherent cache."""
        data = np.empty((len(threads), size), np.uint8)
        for allocation, part in self._split(threads, addresses, size):
            own = threads[part], addresses[part], size, None if used is None else used[part]
            data[part] = allocation.load(*own, self.view, is_cached)
        return data

    def store(self, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray) -> None:
        """Stores a row for each thread."""
        for allocation, part in self._split(threads, addresses, data.shape[1]):
            allocation.store(threads[part], addresses[part], data[part], self.view)

    def _split(
        self, threads: np.ndarray, addresses: np.ndarray, size: int
    ) -> Iterator[tuple[Allocation, np.ndarray | slice]]:
        check_aligned(threads, addresses, size, "global")
        regions = addresses >> REGION
        mixed = np.count_nonzero(regions != regions[0])
        for region in (np.unique(regions) if mixed else regions[:1]).tolist():
            if region not in self._allocations:
                forbid(regions == region, threads, "out of bounds of all allocations", addresses)
            yield self._allocations[region], regions == region if mixed else slice(None)


class PrivateMemory:
    """Local memory, with a copy for each thread, or the parameters, with one copy for all."""

    def __init__(self, space: str, copies: int, nbytes: int):
        self.space, self.nbytes = space, nbytes
        self.data = np.zeros((copies, nbytes), np.uint8)
        self.unwritten = np.ones((copies, nbytes), bool)

    def index(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> tuple:
        check_aligned(threads, addresses, size, self.space)
        outside = (addresses < 0) | (addresses > self.nbytes - size)
        forbid(outside, threads, f"out of bounds of {self.space} memory", addresses)
        return threads[:, None] % len(self.data), addresses[:, None] + np.arange(size)

    def load(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        index = self.index(threads, addresses, size)
        cause = f"read of uninitialized {self.space} memory"
        forbid(self.unwritten[index], threads, cause, addresses)
        return self.data[index]

    def store(self, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray) -> None:
        index = self.index(threads, addresses, data.shape[1])
        self.data[index] = data
        self.unwritten[index] = False
