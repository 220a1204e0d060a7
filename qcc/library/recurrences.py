"""Recurrent layers whose state is indexed by position, as a cache of keys is.

Each takes the `Rows` of several sequences, and arrays that it updates in place, with a slot for
each sequence. Those need no clearing at position 0, and a call may start up to `REWIND` tokens
before the end of any earlier one. So a rejected draft costs nothing. A token's bits depend neither
on how the calls were cut, nor on the other sequences.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qcc.frontend.trace import functions as f
from qcc.frontend.trace.control import as_size, cond, fori_loop
from qcc.frontend.trace.creation import arange
from qcc.frontend.trace.unchecked import put, take

CHUNK = REWIND = 32


class Rows(NamedTuple):
    """Says whose token each row is. The rows of one sequence are adjacent."""

    sequences: Any
    """For each: its first row, its count of rows, its length with those, and its slot."""
    sequence: Any
    offsets: Any
    """From the sequence's first row."""
    positions: Any

    @staticmethod
    def of(sequences: Any, count: Any) -> "Rows":
        rows, firsts = arange(count).astype("int32"), sequences[:, 0]
        sequence = (rows[:, None] >= firsts).sum(1).astype("int32") - 1
        first, count, length = (take(sequences, sequence)[:, n] for n in range(3))
        return Rows(sequences, sequence, rows - first, length - count + rows - first)


def convolution_rows(taps: int) -> int:
    return REWIND + taps - 1


def causal_convolution(x: Any, filters: Any, rings: Any, rows: Rows) -> Any:
    """Convolves each channel of x, which is (tokens, channels), with its column of the filters.
    A ring has `convolution_rows` rows, and holds the input of position p in row `p % rows`."""
    (count, channels), reach, size = x.shape, filters.shape[0] - 1, rings.shape[1]
    _, counts, lengths, slots = (rows.sequences[:, n] for n in range(4))
    before = (lengths - counts)[:, None] + np.arange(-reach, 0, dtype="int32")
    held = take(rings.reshape(-1, channels), (slots[:, None] * size + before % size).reshape(-1))
    history = f.where(before.reshape(-1, 1) >= 0, held, 0)
    padded = f.concat([np.zeros((reach, channels), x.dtype), x])

    def earlier(tap: int) -> Any:
        at = rows.offsets + tap
        stored = take(history, rows.sequence * reach + f.minimum(at, reach - 1))
        return f.where(at[:, None] >= reach, padded[tap : tap + count], stored)

    inputs = *map(earlier, range(reach)), x
    first, *others = (own * filters[tap] for tap, own in enumerate(inputs))
    put(rings, take(slots, rows.sequence) * size + rows.positions % size, x)
    return sum(others, first)


class Chunks(NamedTuple):
    """The last two chunks of each sequence. Chunk c is at `[slot, c % 2]` of each array."""

    states: Any
    """The state at the chunk's start, with further axes [*heads, key channel, value channel]."""
    keys: Any
    """With the further axes [*heads, token, channel], as the values have."""
    values: Any
    log_decays: Any


def chunk_shapes(
    key_heads: tuple[int, ...], heads: tuple[int, ...], key_dim: int, value_dim: int
) -> Chunks:
    return Chunks(
        (2, *heads, key_dim, value_dim), (2, *key_heads, CHUNK, key_dim),
        (2, *heads, CHUNK, value_dim), (2, *heads, CHUNK),
    )  # fmt: skip


def linear_attention(
    q: Any, k: Any, v: Any, log_decay: Any, beta: Any, chunks: Chunks, sequences: Any
) -> Any:
    """Mamba-2's recurrence, or with a `beta` the gated delta rule. For each head and token:

        S = exp(log_decay) S;    u = beta (v - k S), or else v;    S = S + k' u;    result = q S

    q, k and v are indexed [*heads, token, channel], and their heads broadcast. S is stored only at
    every `CHUNK`th position. Within a chunk, a token attends to the u of those before it, so
    prefill runs on the matrix instructions, and decoding reads S but seldom writes it.
    """

    def one_sequence(number: Any, result: Any) -> Any:
        row, count, length, slot = (sequences[number, n] for n in range(4))
        sizes = map(as_size, (row, count, length - count, slot))
        return _advance((q, k, v, log_decay, beta), chunks, result, *sizes)

    return fori_loop(0, sequences.shape[0], one_sequence, np.zeros_like(v))


def _advance(inputs: Any, chunks: Chunks, result: Any, *sizes: Any) -> Any:
    """Takes one sequence's rows, a chunk at a time."""
    (q, k, v, log_decay, beta), (row, tokens, past, slot) = inputs, sizes
    skipped = past % CHUNK
    end = skipped + tokens  # counted from the first chunk's start

    def one_chunk(trip: Any, result: Any) -> Any:
        number, origin = past // CHUNK + trip, trip * CHUNK
        start, first = f.maximum(skipped - origin, 0), row + f.maximum(origin - skipped, 0)
        count = f.maximum(f.minimum(end - origin, CHUNK) - start, 0)
        cond(start == 0, partial(_begin_chunk, chunks, slot, number), lambda: None)
        new = slice(first, first + count)
        rows = q[..., new, :], k[..., new, :], v[..., new, :], log_decay[..., new]
        own = Chunks(*(array[slot, number % 2] for array in chunks))
        result[..., new, :] = _attend(own, start, *rows, None if beta is None else beta[..., new])
        return result

    return fori_loop(0, (end + CHUNK - 1) // CHUNK, one_chunk, result)


def _begin_chunk(chunks: Chunks, slot: Any, number: Any) -> None:
    """Derives a chunk's state from the chunk before it, which is complete."""
    state, keys, values, log_decays = (array[slot, (number + 1) % 2] for array in chunks)
    totals = f.cumsum(log_decays, axis=-1)[..., None]
    last = totals[..., -1:, :]
    following = f.exp(last) * state + keys.mT @ (values * f.exp(last - totals))
    chunks.states[slot, number % 2] = f.where(number > 0, following, 0)


def _attend(chunk: Chunks, start: Any, q: Any, k: Any, v: Any, log_decay: Any, beta: Any) -> Any:
    """Adds tokens to a chunk that has `start` of them, and returns their results."""
    count = v.shape[-2]
    stop = start + count
    chunk.keys[..., start:stop, :], chunk.log_decays[..., start:stop] = k, log_decay
    totals = f.cumsum(chunk.log_decays[..., :stop], axis=-1)
    own = totals[..., start:, None]
    is_seen = arange(stop) <= arange(start, stop)[:, None]
    # The delta rule's keys read what the queries do, so one product serves both.
    readers = q[..., None, :] if beta is None else np.stack([q, k], -2)
    readers = readers.reshape(*q.shape[:-2], -1, q.shape[-1])
    by_token = (count, 1 if beta is None else 2)
    recalled = (readers @ chunk.states).reshape(*v.shape[:-2], *by_token, v.shape[-1])
    recalled = recalled * f.exp(own)[..., None]
    scores = (readers @ chunk.keys[..., :stop, :].mT).reshape(*q.shape[:-2], *by_token, stop)
    scores = scores * f.where(is_seen, f.exp(own - totals[..., None, :]), 0)[..., None, :]
    if beta is None:
        chunk.values[..., start:stop, :] = v
    else:
        errors = v - recalled[..., 1, :]
        _substitute(chunk.values, start, errors, scores[..., 1, :], beta)
    return recalled[..., 0, :] + scores[..., 0, :] @ chunk.values[..., :stop, :]


def _substitute(values: Any, start: Any, errors: Any, overlaps: Any, beta: Any) -> None:
    """Solves for each token's u, which depends on those before it, by forward substitution."""

    def solve(n: Any, _: None) -> None:
        row, at = slice(n, n + 1), start + n
        known = overlaps[..., row, :at] @ values[..., :at, :]
        values[..., at : at + 1, :] = beta[..., row, None] * (errors[..., row, :] - known)

    fori_loop(0, errors.shape[-2], solve, None)
