"""Global memory, and the simpler spaces that no other thread can write."""

from collections.abc import Iterator

import numpy as np

from qcc.simulator.faults import Fault, forbid

# Each allocation sits in the middle of its own 2**40 bytes, so no stray index reaches another.
REGION = 40
SEVERAL = -1  # in place of a writer's id


def check_aligned(threads: np.ndarray, addresses: np.ndarray, size: int, space: str) -> None:
    forbid(addresses & (size - 1), threads, f"misaligned {size}-byte {space} access", addresses)


def ordered(base: int) -> int:
    """Returns the id that replaces a writer's, once a barrier has ordered its store before the
    block's other threads."""
    return SEVERAL - 1 - base % (2**31 - 2)


class Allocation:
    def __init__(self, base: int, offset: int, nbytes: int):
        self.base, self.start, self.end = base, base + offset, base + offset + nbytes
        # Padded so that an aligned access of any size is one row of a reshaped array.
        self.data = np.zeros((offset + nbytes + 31) // 32 * 32, np.uint8)
        self.unwritten = np.ones(len(self.data), bool)
        self.writers: np.ndarray | None = None
        self.recent: list[tuple[np.ndarray, int]] = []
        """The rows that have been stored since the last barrier, with their size."""

    def rows(
        self, threads: np.ndarray, addresses: np.ndarray, size: int, used: np.ndarray | int
    ) -> np.ndarray:
        outside = (addresses < self.start) | (addresses + used > self.end)
        cause = f"out of bounds of the {self.end - self.start} global bytes at {self.start:#x}"
        forbid(outside, threads, cause, addresses)
        return (addresses - self.base) // size

    def load(
        self, threads: np.ndarray, addresses: np.ndarray, size: int, used: np.ndarray | None
    ) -> np.ndarray:
        rows = self.rows(threads, addresses, size, size if used is None else used)
        data = self.data.reshape(-1, size).take(rows, axis=0)
        unwritten = self.unwritten.reshape(-1, size).take(rows, axis=0)
        if used is not None:
            wanted = np.arange(size) < used[:, None]
            data *= wanted
            unwritten &= wanted
        forbid(unwritten, threads, "read of uninitialized global memory", addresses)
        return data

    def store(self, threads: np.ndarray, addresses: np.ndarray, new: np.ndarray, base: int) -> None:
        size = new.shape[1]
        rows = self.rows(threads, addresses, size, size)
        if self.writers is None:
            self.writers = np.zeros(len(self.data), np.int32)
        data, writers = self.data.reshape(-1, size), self.writers.reshape(-1, size)
        # Ids wrap only in grids too large to simulate.
        ids = ((base + threads) % (2**31 - 1) + 1).astype(np.int32)[:, None]
        previous = writers.take(rows, axis=0)
        contested = (previous != 0) & (previous != ids) & (previous != ordered(base))
        self.recent.append((rows, size))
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

    def order_block(self, base: int | None) -> None:
        """Orders recent stores at a barrier of the block whose first thread is `base`. With None,
        at the end of a block, it only forgets which stores are recent."""
        for allocation in self._allocations.values():
            while allocation.recent:
                rows, size = allocation.recent.pop()
                if base is not None and allocation.writers is not None:
                    allocation.writers.reshape(-1, size)[rows] = ordered(base)

    def forget_writers(self) -> None:
        """Clears the race detector, since a launch is ordered after all earlier ones."""
        for allocation in self._allocations.values():
            allocation.writers = None

    def load(
        self, threads: np.ndarray, addresses: np.ndarray, size: int, used: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns `size` bytes for each thread. Those past its `used` are zero, and not read."""
        data = np.empty((len(threads), size), np.uint8)
        for allocation, part in self._split(threads, addresses, size):
            part_used = None if used is None else used[part]
            data[part] = allocation.load(threads[part], addresses[part], size, part_used)
        return data

    def store(
        self, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray, base: int
    ) -> None:
        """Stores a row for each thread. `base` is the grid index of the block's first thread."""
        for allocation, part in self._split(threads, addresses, data.shape[1]):
            allocation.store(threads[part], addresses[part], data[part], base)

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
