"""Valid inputs of a step, for the commands that check and time it. Random tables would not be."""

from collections.abc import Mapping, Sequence

import numpy as np

from qcc.llm.layers.kv_cache import PAGE
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import Array


def sizes(given: Mapping[str, int], usual: int) -> dict[str, int]:
    """By default one sequence has all tokens, and just the pages that they need."""
    sequences = given.get("sequences", 1)
    count = given.get("count", max(usual, sequences))
    if not 0 < sequences <= count:
        raise InvalidValue(f"{count} tokens cannot be a step of {sequences} sequences")
    width = -(-count // (sequences * PAGE))
    least = {"width": width, "capacity": sequences * given.get("width", width), "slots": sequences}
    for name in (name for name, size in least.items() if given.get(name, size) < size):
        raise InvalidValue(f"this step needs {name} of at least {least[name]}, got {given[name]}")
    if given.get("last", 0) > count:
        raise InvalidValue(f"last must be at most count, which is {count}, got {given['last']}")
    return least | {"count": count, "sequences": sequences, "last": sequences} | dict(given)


def fill(arrays: Sequence[Array]) -> None:
    """Each sequence ends in the last page of its row, after keys and values that are zeros."""
    tokens, sequences, pages, wanted, *caches = arrays
    count, width = len(sequences), pages.shape[-1]
    bounds = np.arange(count + 1) * len(tokens) // count
    rows = np.diff(bounds)
    lengths = rows + (width * PAGE - rows) // PAGE * PAGE
    sequences[:] = np.stack([bounds[:-1], rows, lengths, np.arange(count), lengths], 1)
    pages[:] = np.arange(count * width).reshape(count, width)
    from_end = np.repeat(bounds[1:], rows) - np.arange(len(tokens))
    wanted[:] = np.sort(np.argsort(from_end, kind="stable")[: len(wanted)])
    for cache in caches:
        cache[...] = 0
