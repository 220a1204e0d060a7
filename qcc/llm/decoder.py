"""The step that every architecture takes: an embedding, some blocks, and a head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import qcc
from qcc.llm import trees
from qcc.llm.layers import Embedding, Experts, Head, Step
from qcc.llm.layers.step import Cache
from qcc.llm.rope import Rope
from qcc.llm.stored import Stored

LIKELIEST = 64


class Decoder(NamedTuple):
    embedding: Embedding
    blocks: Sequence[Any]
    head: Head

    @property
    def caches(self) -> tuple[Cache, ...]:
        return tuple(dict.fromkeys(trees.parts(self.blocks, Cache)))

    @property
    def writers(self) -> int:
        """How many blocks it takes to fill the caches. Each is written by the first to name it."""
        firsts: dict[Cache, int] = {}
        for number, block in enumerate(self.blocks, 1):
            for cache in trees.parts(block, Cache):
                firsts.setdefault(cache, number)
        return max(firsts.values(), default=0)


@dataclass(frozen=True)
class Config:
    """What a session needs to know of a model."""

    vocabulary: int
    hidden_size: int
    layers: int
    context: int
    """The longest that it allows."""
    caches: tuple[Cache, ...]
    work: int
    """The multiplications of a token by its blocks' weights."""
    has_experts: bool

    @staticmethod
    def of(model: Decoder, layers: int, declared_context: int) -> "Config":
        """A file with a RoPE scaling often still declares the length that it was trained on."""
        vocabulary, hidden_size = model.embedding.table.weight.shape
        reach = min((rope.reach for rope in trees.parts(model.blocks, Rope)), default=0)
        routed = list(trees.parts(model.blocks, Experts))
        work = _elements(model.blocks) - _elements([experts.mlp for experts in routed])
        work += sum(experts.router.top * _elements(experts.mlp, 2) for experts in routed)
        context = max(declared_context, reach)
        return Config(vocabulary, hidden_size, layers, context, model.caches, work, bool(routed))


def _elements(tree: Any, axes: int = 3) -> int:
    return sum(math.prod(matrix.shape[-axes:]) for matrix in trees.parts(tree, Stored))


def step(
    model: Decoder, for_gpu: bool, tokens: Any, cache: Sequence[Any], past: Any, last: Any
) -> Any:
    """Appends tokens to the `past` ones in the cache, and returns logits for the `last` few. A GPU
    also returns the likeliest of those, and their tokens."""
    count, vocabulary = tokens.shape[0], model.embedding.table.weight.shape[0]
    known = qcc.clip(tokens, 0, vocabulary - 1)
    if for_gpu:  # an id that is no token gives NaN, since an error would make the host wait
        x = qcc.where((known == tokens)[:, None], model.embedding(known), np.nan)
    else:
        x = model.embedding(tokens)
    given = Step(known, past, past + count, dict(zip(model.caches, cache, strict=True)), for_gpu)
    for block in model.blocks[: model.writers]:
        x = block(x, given)
    # What follows the last write to a cache matters only for the rows whose logits are wanted.
    first = qcc.as_size(count - last)
    x, given = x[first:], replace(given, tokens=known[first:], past=past + first)
    for block in model.blocks[model.writers :]:
        x = block(x, given)
    logits = model.head(x)
    return (logits, *qcc.top_k(logits, min(LIKELIEST, vocabulary))) if for_gpu else logits
