"""Attention for one sequence of a batch, whose keys and values lie in pages.

A page holds whole blocks of keys, so only the addresses differ from `attention`, and a query's bits
depend neither on its pages nor on the other sequences.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qcc.frontend import tile
from qcc.library.attention import Attention, Block


@dataclass(frozen=True)
class PagedAttention(Attention):
    """`k`, `v` and their steps have a first axis of pages."""

    page_at: Callable[[Any], Any]
    """Loads an entry of the sequence's table."""

    def block(self, number: Any) -> Block:
        per_page = self.k.shape[1] // self.block_keys
        at = self.page_at(number // per_page), number % per_page * self.block_keys
        return Block(number * self.block_keys, at)

    def rows(self, row: Any) -> Any:
        """A task with no rows is skipped, which the bounds of its indices do not show."""
        return tile.maximum(super().rows(row), 1)

    def keys(self, block: Block, end: Any) -> Any:
        return tile.maximum(super().keys(block, end), 1)
