"""One sequence's tokens, and the pages that hold what the model has made of them.

Pages are shared until one is written, so a fork copies nothing. A snapshot is such a fork.

A recurrent state reaches back only `REWIND` tokens, and a sliding window lets go of what is long
past. So at some positions a sequence saves a snapshot. To go further back than its cache reaches,
it takes the nearest of those, and its tokens after that are fed again. That gives the same bits.
"""

from typing import NamedTuple

from qcc.library.recurrences import REWIND
from qcc.llm.batching.pages import NO_PAGE, Page, Pool, Pools
from qcc.llm.layers.kv_cache import FEW, PAGE

_WINDOW_REACH = 256
"""Windows keep so many tokens more than they see."""
_PERIOD = 256
_MOST_SAVED = {"prompt": 3, "periodic": 2}
MOST_STATES = 1 + sum(_MOST_SAVED.values())


class Snapshot(NamedTuple):
    """It never changes, so that Ctrl-C finds a sequence either before a change or after it."""

    first: int
    last: int
    """From it, a step can start at any position from the first to the last."""
    tables: tuple[tuple[Page, ...], ...]
    state: Page = NO_PAGE
    shared_pages: int = 0
    """So many pages at the start of each table may be others' too."""
    owns_state: bool = False

    def cut(self, position: int) -> "Snapshot":
        last = min(self.last, position)
        tables = tuple(table[: _pages_of(last)] for table in self.tables)
        return self._replace(last=last, tables=tables)

    def shared(self) -> "Snapshot":
        return self._replace(shared_pages=_pages_of(self.last), owns_state=False)


def _pages_of(tokens: int) -> int:
    return (tokens + PAGE - 1) // PAGE


def common_prefix(first: list[int], second: list[int]) -> int:
    """Bisects, since comparing whole slices is far quicker than a loop over tokens."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class Sequence:
    """Its methods need the scheduler's lock."""

    def __init__(self, pools: Pools, saves: bool):
        """One that will never go far back `saves` no snapshots."""
        self._pools, self._config = pools, pools.config
        self.tokens: list[int] = []
        """The cache holds the first `now.last` of them."""
        self.now = self._empty = Snapshot(0, 0, ((),) * len(pools.tables))
        self.forgets = self._config.has_states or any(self._config.windows)
        self._saves, self._saved = saves and self.forgets, list[tuple[str, Snapshot]]()
        self._follows_prompt = self.is_long = False

    def forget(self) -> None:
        self.now, self._saved = self._empty, []
        self._pools.reclaim()

    __del__ = forget

    def _saved_before(self, position: int) -> list[tuple[str, Snapshot]]:
        return [(why, own.cut(position)) for why, own in self._saved if own.first <= position]

    def _nearest(self, position: int) -> Snapshot:
        """Returns the snapshot that has most of the tokens before a position."""
        held = self.now, *(snapshot for _, snapshot in self._saved)
        usable = (own for own in held if own.first <= min(own.last, position) and position)
        return max(usable, key=lambda own: min(own.last, position), default=self._empty)

    def reach(self, position: int) -> int:
        """Returns the nearest position, up to this one, at which a step can start."""
        return min(self._nearest(position).last, position)

    def go_back(self, position: int) -> None:
        """Makes `now` a snapshot from which a step can start, at this position or before."""
        if not self.now.first <= self.now.last <= position:
            self.now = self._nearest(position).cut(position)

    def replace(self, past: int, tokens: list[int]) -> None:
        """Puts other tokens after the first few."""
        if tokens and self.is_long != (0 < self._config.switch < past + len(tokens)):
            self.now, self._saved = self._empty, []
            self.is_long = not self.is_long
        self.go_back(past)
        if self._saves:
            self._saved = self._saved_before(past)
            self._save_before(len(tokens))
        self.tokens[past:] = tokens
        self._pools.reclaim()

    def adopt(self, other: "Sequence", position: int) -> None:
        """Takes what another has computed of the tokens before a position, which must be equal."""
        source = other._nearest(position)
        if source is other.now:
            source = other.now = source.shared()
        self.now, self.is_long = source.cut(position), other.is_long
        if self._saves:
            self._saved = other._saved_before(position)

    def _save_before(self, count: int) -> None:
        """A conversation tends to go back to the end of a prompt, and Ctrl-C to its start."""
        is_prompt = count > FEW
        since = self.now.last - max((own.last for _, own in self._saved), default=0)
        if count and since > REWIND and (is_prompt or self._follows_prompt):
            self._save("prompt")
        elif count and since > _PERIOD and self._config.has_states:
            self._save("periodic")
        self._follows_prompt = is_prompt if count else self._follows_prompt

    def _save(self, occasion: str) -> None:
        alike = [saved for saved in self._saved if saved[0] == occasion]
        if len(alike) == _MOST_SAVED[occasion]:  # the first prompt's may serve other conversations
            dropped = alike[1 if occasion == "prompt" else 0]
            self._saved = [saved for saved in self._saved if saved is not dropped]
        self.now = self.now.shared()
        self._saved.append((occasion, self.now))

    def before_step(self, end: int) -> Snapshot:
        """Makes the pages up to a position this sequence's own. A step that is interrupted may have
        overwritten as much of a state as one that ends."""
        now, pools = self.now, self._pools
        tables = tuple(map(self._writable, pools.tables, now.tables, [end] * len(now.tables)))
        state, first = now.state, now.first
        if self._config.has_states:
            first = max(first, end - REWIND)
            if not now.owns_state:
                state = pools.copy(state) if now.last else pools.new(pools.states)
        shared = min(now.shared_pages, now.last // PAGE)
        self.now = Snapshot(first, now.last, tables, state, shared, owns_state=True)
        return self.now

    def _writable(self, pool: Pool, table: tuple[Page, ...], end: int) -> tuple[Page, ...]:
        whole, rest = divmod(self.now.last, PAGE)
        if rest and whole < self.now.shared_pages:
            table = *table[:whole], self._pools.copy(table[whole])
        elif len(table) > whole + bool(rest):
            table = table[: whole + bool(rest)]
        if missing := _pages_of(end) - len(table):
            table += tuple(self._pools.new(pool) for _ in range(missing))
        return table

    def after_step(self, end: int) -> None:
        now = self.now._replace(last=end)
        if any(self._config.windows) and end // PAGE != self.now.last // PAGE:
            now = self._without_old_pages(now)
        self.now = now

    def _without_old_pages(self, now: Snapshot) -> Snapshot:
        first, tables = now.first, list(now.tables)
        for number, window in enumerate(self._config.windows):
            unseen = (now.last - _WINDOW_REACH - window) // PAGE if window else 0
            if window and unseen > 0:
                tables[number] = (NO_PAGE,) * unseen + tables[number][unseen:]
                first = max(first, unseen * PAGE + window)
        return now._replace(first=first, tables=tuple(tables))
