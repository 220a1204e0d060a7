"""Attention for one sequence of a batch, whose keys and values lie in pages.

A page holds whole blocks of keys, so only the addresses differ from `attention`, and a query's bits
depend neither on its pages nor on the other sequences.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qcc.frontend import tile
from qcc.library.attention import WEIGHTS_SUM, Attention, Block, largest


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
        return tile.minimum(tile.maximum(self.q.shape[0] - row, 1), self.block_rows)

    def keys(self, block: Block, end: Any) -> Any:
        return tile.minimum(tile.maximum(end - block.key, 1), self.block_keys)

    def weights_step(self, weights: Any) -> Any:
        """This bound has 12 bits, and needs no sum in order, which is slow for a few queries."""
        return largest(weights) * (self.block_keys / WEIGHTS_SUM)

    def split_end(self, block: Block) -> Any:
        """Any bits are valid codes, so a few queries read whole blocks, with no masks."""
        return block.key + self.block_keys if self.in_integers else self.length

    def times(self, weights: Any, steps: Any) -> Any:
        """Past a sequence's end, a step may be NaN."""
        return tile.where(weights > 0, weights * steps, 0)
