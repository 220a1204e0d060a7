"""A block's shared memory, with its race detector and its asynchronous copies.

Lockstep execution would hide a missing barrier, so each byte remembers who has read it and who
has written it since the last one. Such a set is 64 bits: the warps above, the lanes below. It has
no bit outside a thread's own two exactly when that thread is its only member. A warp barrier
clears the lanes, which leaves the accesses unordered for other warps only.

In a kernel with mbarriers, wgmma or barriers for part of the block, those sets order only the lanes
of one warp, and `clocks` orders the rest.
"""

from dataclasses import dataclass

import numpy as np

from qcc.simulator.clocks import Agent, Clocks
from qcc.simulator.faults import Violation, forbid
from qcc.simulator.memory import check_aligned

START = 1024  # Nothing is mapped below, so that an offset with no base is caught.
LANES = np.uint64(0xFFFFFFFF)
THREADS = np.arange(1024, dtype=np.uint64)
WARP_BIT = 1 << (THREADS // 32 + 32)
OWN_BITS = WARP_BIT | 1 << (THREADS % 32)
READY, UNWRITTEN, IN_FLIGHT = 0, 1, 2


@dataclass
class Copy:
    """One cp.async instruction's unfinished work, a row for each thread."""

    threads: np.ndarray
    rows: np.ndarray
    data: np.ndarray
    groups: np.ndarray

    def only(self, chosen: np.ndarray) -> "Copy":
        return Copy(self.threads[chosen], self.rows[chosen], self.data[chosen], self.groups[chosen])


def gather(array: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    return array.reshape(-1, size).take(rows, axis=0)


def spread(addresses: np.ndarray, size: int) -> np.ndarray:
    return addresses[:, None] + np.arange(size)


class SharedMemory:
    def __init__(self, end: int, threads: int, has_clocks: bool):
        self.end = end
        padded = (end + 31) // 32 * 32
        self.data = np.zeros(padded, np.uint8)
        self.state = np.full(padded, UNWRITTEN, np.uint8)
        self.readers = np.zeros(padded, np.uint64)
        self.writers = np.zeros(padded, np.uint64)
        self.scratch = np.empty(padded, np.uint64)
        self.commits = np.zeros(threads, np.int64)
        self.copies: list[Copy] = []
        self.unfenced = np.zeros(padded, bool)
        """Marks the bytes that a thread has stored, which the async proxy may not see yet."""
        self.has_clocks = has_clocks
        self.clocks = Clocks(padded * has_clocks, -(-threads // 32))

    def load(
        self, threads: np.ndarray, addresses: np.ndarray, size: int, by_warp: bool = False
    ) -> np.ndarray:
        """Returns `size` bytes for each thread. With `by_warp`, as in ldmatrix, the data goes to
        other lanes than the one that gave its address."""
        rows = self.rows(threads, addresses, size)
        self.require_ready(threads, addresses, gather(self.state, rows, size))
        own = (WARP_BIT if by_warp else OWN_BITS)[threads]
        self.check(gather(self.writers, rows, size), own, threads, addresses, "read after a write")
        if self.has_clocks:
            self.clocks.read(threads, spread(addresses, size))
        readers = self.union(rows, own | LANES if by_warp else own)
        self.readers.reshape(-1, size)[rows] = gather(self.readers, rows, size) | readers[:, None]
        return gather(self.data, rows, size)

    def store(self, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray) -> None:
        self.land(threads, self.claim(threads, addresses, data), data)
        self.unfenced.reshape(-1, data.shape[1])[addresses // data.shape[1]] = True

    def atomic_cell(self, thread: np.ndarray, address: np.ndarray, size: int) -> np.ndarray:
        """Atomics race with plain writes, as reads do, and not with each other."""
        self.load(thread, address, size)
        return self.data[int(address[0]) :][:size]

    def read_async(self, thread: int, addresses: np.ndarray, size: int, by: Agent) -> np.ndarray:
        """Starts a read through the async proxy. It lasts until its queue is waited for."""
        threads = np.full(len(addresses), thread)
        rows = self.rows(threads, addresses, size)
        self.clocks.read(threads, spread(addresses, size), by)
        self.require_ready(threads, addresses, gather(self.state, rows, size))
        cause = "an asynchronous read of what was stored with no fence.proxy.async since"
        forbid(gather(self.unfenced, rows, size), threads, cause, addresses)
        return gather(self.data, rows, size)

    def write_async(self, thread: int, addresses: np.ndarray, data: np.ndarray, by: Agent) -> None:
        """Lands a bulk copy at once. Only a thread that has seen it complete may touch it."""
        threads, size = np.full(len(addresses), thread), data.shape[1]
        rows = self.rows(threads, addresses, size)
        self.clocks.write(threads, spread(addresses, size), by)
        self.land(threads, rows, data)
        for marks in self.writers, self.readers, self.unfenced:
            marks.reshape(-1, size)[rows] = 0

    def require_ready(self, threads: np.ndarray, addresses: np.ndarray, state: np.ndarray) -> None:
        if np.count_nonzero(state):
            forbid(state == IN_FLIGHT, threads, "read of a cp.async copy in flight", addresses)
            forbid(state, threads, "read of uninitialized shared memory", addresses)

    def start_copy(self, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray) -> None:
        # It may land at once, so it races with earlier accesses, or as late as the wait.
        rows = self.claim(threads, addresses, data)
        self.state.reshape(-1, data.shape[1])[rows] = IN_FLIGHT
        self.copies.append(Copy(threads, rows, data, self.commits[threads]))

    def commit(self, active: np.ndarray) -> None:
        self.commits += active

    def wait(self, active: np.ndarray, pending: int) -> None:
        """Finishes all of the active threads' groups but the `pending` newest."""
        finished = np.where(active, self.commits - pending, 0)
        copies, self.copies = self.copies, []
        for copy in copies:
            done = copy.groups < finished[copy.threads]
            count = np.count_nonzero(done)
            if count < len(done):
                self.copies.append(copy.only(~done) if count else copy)
            if count:
                threads, rows, data = copy.threads[done], copy.rows[done], copy.data[done]
                self.land(threads, rows, data)
                if self.has_clocks:
                    self.clocks.write(threads, spread(rows * data.shape[1], data.shape[1]))

    def order_block(self) -> None:
        self.readers.fill(0)
        self.writers.fill(0)

    def order_warps(self, threads: np.ndarray) -> None:
        warps = np.bitwise_or.reduce(WARP_BIT[threads])
        for accesses in self.readers, self.writers:
            np.bitwise_and(accesses, ~LANES, out=accesses, where=accesses & warps != 0)

    def rows(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        check_aligned(threads, addresses, size, "shared")
        outside = (addresses < START) | (addresses > self.end - size)
        cause = f"out of bounds of the {self.end - START} shared bytes at {START:#x}"
        forbid(outside, threads, cause, addresses)
        return addresses // size

    def union(self, rows: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Returns, for each thread, the set of threads that access its row in this instruction."""
        self.scratch[rows] = 0
        np.bitwise_or.at(self.scratch, rows, own)
        return self.scratch[rows]

    def claim(self, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray) -> np.ndarray:
        """Checks that the threads may write, and returns their rows. In one instruction, several
        may store the same bytes to one place, as Triton's do."""
        size = data.shape[1]
        rows = self.rows(threads, addresses, size)
        in_flight = gather(self.state, rows, size) == IN_FLIGHT
        forbid(in_flight, threads, "shared race: write over a cp.async copy in flight", addresses)
        own = OWN_BITS[threads]
        self.scratch[rows] = np.arange(len(rows))
        if (data[self.scratch[rows]] != data).any():
            together = self.union(rows, own)[:, None]
            check_race(together, own, threads, addresses, "write after a write")
        self.check(gather(self.writers, rows, size), own, threads, addresses, "write after a write")
        self.check(gather(self.readers, rows, size), own, threads, addresses, "write after a read")
        if self.has_clocks:
            self.clocks.write(threads, spread(addresses, size))
            self.readers.reshape(-1, size)[rows] = 0
        return rows

    def check(
        self,
        earlier: np.ndarray,
        own: np.ndarray,
        threads: np.ndarray,
        addresses: np.ndarray,
        kind: str,
    ) -> None:
        if self.has_clocks:
            warp = WARP_BIT[threads, None]
            earlier = np.where(earlier & warp, earlier & (warp | LANES), np.uint64(0))
        check_race(earlier, own, threads, addresses, kind)

    def land(self, threads: np.ndarray, rows: np.ndarray, data: np.ndarray) -> None:
        size = data.shape[1]
        self.data.reshape(-1, size)[rows] = data
        self.state.reshape(-1, size)[rows] = READY
        self.writers.reshape(-1, size)[rows] = OWN_BITS[threads, None]


def check_race(
    earlier: np.ndarray, own: np.ndarray, threads: np.ndarray, addresses: np.ndarray, kind: str
) -> None:
    others = earlier & ~own[:, None]
    if others.any():
        row, byte = np.argwhere(others)[0]
        warps, lanes = divmod(int(earlier[row, byte]), 1 << 32)
        warp = ((int(others[row, byte]) >> 32) or warps).bit_length() - 1
        alone = warps.bit_count() == lanes.bit_count() == 1
        who = f"thread {32 * warp + lanes.bit_length() - 1}" if alone else f"warp {warp}"
        raise Violation(
            f"shared race: {kind} by {who} with no barrier between "
            f"(address {int(addresses[row]) + byte:#x})",
            int(threads[row]),
        )
