"""A block's shared memory, with its race detector and its asynchronous copies.

Lockstep execution would hide a missing barrier, so each byte remembers who has read it and who
has written it since the last one. Such a set is 64 bits: the warps above, the lanes below. It has
no bit outside a thread's own two exactly when that thread is its only member. A warp barrier
clears the lanes, which leaves the accesses unordered for other warps only.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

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


class SharedMemory:
    def __init__(self, end: int, threads: int):
        self.end = end
        padded = (end + 31) // 32 * 32
        self.data = np.zeros(padded, np.uint8)
        self.state = np.full(padded, UNWRITTEN, np.uint8)
        self.readers = np.zeros(padded, np.uint64)
        self.writers = np.zeros(padded, np.uint64)
        self.scratch = np.empty(padded, np.uint64)
        self.commits = np.zeros(threads, np.int64)
        self.copies: list[Copy] = []
        self.barriers: dict[int, Any] = {}
        self.unfenced = np.zeros(padded, bool)
        """Marks the bytes that a thread has stored, which the async proxy may not see yet."""
        self.wgmma_reads: list[list[tuple[np.ndarray, np.ndarray]]] = [[]]
        """The rows that each group of wgmmas may still be reading. The last is uncommitted."""
        self.registers_fenced = False

    def load(
        self, threads: np.ndarray, addresses: np.ndarray, size: int, by_warp: bool = False
    ) -> np.ndarray:
        """Returns `size` bytes for each thread. With `by_warp`, as in ldmatrix, the data goes to
        other lanes than the one that gave its address."""
        rows = self.rows(threads, addresses, size)
        state = gather(self.state, rows, size)
        if np.count_nonzero(state):
            forbid(state == IN_FLIGHT, threads, "read of a cp.async copy in flight", addresses)
            forbid(state, threads, "read of uninitialized shared memory", addresses)
        own = (WARP_BIT if by_warp else OWN_BITS)[threads]
        check_race(gather(self.writers, rows, size), own, threads, addresses, "read after a write")
        readers = self.union(rows, own | LANES if by_warp else own)
        self.readers.reshape(-1, size)[rows] = gather(self.readers, rows, size) | readers[:, None]
        return gather(self.data, rows, size)

    def store(self, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray) -> None:
        self.land(threads, self.claim(threads, addresses, data.shape[1]), data)
        self.unfenced.reshape(-1, data.shape[1])[addresses // data.shape[1]] = True

    def start_wgmma_read(self, group: np.ndarray, addresses: np.ndarray) -> np.ndarray:
        """Starts a warpgroup's read of some 16-byte rows, which lasts until it is waited for."""
        threads = np.full(len(addresses), group[0])
        data, rows = self.load(threads, addresses, 16, by_warp=True), addresses // 16
        cause = "wgmma reads what was stored with no fence.proxy.async since"
        forbid(gather(self.unfenced, rows, 16), threads, cause, addresses)
        self.wgmma_reads[-1].append((group, rows))
        return data

    def wait_wgmma(self, pending: int) -> None:
        while len(self.wgmma_reads) > pending + 1:
            for group, rows in self.wgmma_reads.pop(0):
                self.readers.reshape(-1, 16)[rows] |= np.bitwise_or.reduce(OWN_BITS[group])

    def start_copy(self, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray) -> None:
        # It may land at once, so it races with earlier accesses, or as late as the wait.
        rows = self.claim(threads, addresses, data.shape[1])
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
                self.land(copy.threads[done], copy.rows[done], copy.data[done])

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

    def claim(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        """Checks that the threads may write, and returns their rows."""
        rows = self.rows(threads, addresses, size)
        in_flight = gather(self.state, rows, size) == IN_FLIGHT
        forbid(in_flight, threads, "shared race: write over a cp.async copy in flight", addresses)
        for _, being_read in (item for reads in self.wgmma_reads for item in reads):
            cause = "shared race: write over what a wgmma may still read"
            forbid(np.isin(addresses // 16, being_read), threads, cause, addresses)
        own = OWN_BITS[threads]
        writers = gather(self.writers, rows, size) | self.union(rows, own)[:, None]
        check_race(writers, own, threads, addresses, "write after a write")
        check_race(gather(self.readers, rows, size), own, threads, addresses, "write after a read")
        return rows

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
