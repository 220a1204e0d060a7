"""Hands out the pages of the caches. A page is free again once nothing refers to it."""

import heapq
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from qcc.llm.batching.devices import PAGES, SLOTS, Device
from qcc.llm.decoder import Config
from qcc.llm.layers import KvCache, State


class Page:
    """One row of each of a pool's arrays: the keys and values of some tokens, or a state."""

    __slots__ = "__weakref__", "number", "pool"

    def __init__(self, pool: "Pool | None", number: int):
        self.pool, self.number = pool, number


class _Watch(weakref.ref[Page]):
    """Notes that a page has been dropped. Its callback runs no Python, which could lose Ctrl-C."""

    number: int


NO_PAGE = Page(None, 0)
"""It stands in a table where no step will look."""


class Pool:
    """Any thread may reclaim pages. Only the one that plans a step takes them, lowest first, so
    that a prompt's tend to be one stream in memory."""

    def __init__(self, device: Device, axis: str, inputs: Sequence[int]):
        self._device, self.axis, self.inputs = device, axis, inputs
        self.free, self.count = list[int](), 0
        self._watches, self._dropped = dict[int, _Watch](), deque[_Watch]()

    def page(self, number: int) -> Page:
        watch = _Watch(page := Page(self, number), self._dropped.append)
        watch.number, self._watches[number] = number, watch
        return page

    def reclaim(self) -> None:
        with suppress(IndexError):  # another thread may take the last
            while self._dropped:
                number = self._dropped.popleft().number
                self._device.discard(self.inputs, number)
                heapq.heappush(self.free, number)


class Pools:
    """One for the caches of each window, since those let go of old pages, and one for states."""

    def __init__(self, device: Device, config: Config):
        self._device, self.config = device, config
        by_window = {window: list[int]() for window in config.windows}
        for number, cache in device.caches.items():
            if isinstance(cache, KvCache):
                by_window[cache.window].append(number)
        self.tables = [Pool(device, PAGES, inputs) for inputs in by_window.values()]
        states = [number for number, cache in device.caches.items() if isinstance(cache, State)]
        self.states = Pool(device, SLOTS, states)

    def new(self, pool: Pool) -> Page:
        pool.reclaim()
        if pool.free:
            return pool.page(heapq.heappop(pool.free))
        if pool.count == self._device.sizes[pool.axis]:
            self._grow(pool.axis)
        pool.count += 1
        return pool.page(pool.count - 1)

    def reclaim(self) -> None:
        """Gives back the memory of the pages that have been dropped."""
        for pool in (*self.tables, self.states):
            pool.reclaim()

    def copy(self, page: Page) -> Page:
        assert page.pool is not None
        new = self.new(page.pool)
        self._device.copy(page.pool.inputs, new.number, page.number)
        return new

    def _grow(self, axis: str) -> None:
        sizes, live = self._device.sizes, dict[int, list[int]]()
        for pool in (*self.tables, self.states):
            live |= dict.fromkeys(pool.inputs, sorted(set(range(pool.count)).difference(pool.free)))
        self._device.resize(sizes | {axis: sizes[axis] * self._device.growth}, live)
