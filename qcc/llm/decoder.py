"""The step that every architecture takes: an embedding, some blocks, and a head."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import qcc
from qcc.frontend.trace.scalars import Size
from qcc.frontend.trace.unchecked import take
from qcc.llm import trees
from qcc.llm.layers import Embedding, Experts, Head, Step
from qcc.llm.layers.kv_cache import CacheFormat, KvCache
from qcc.llm.layers.step import Cache, State
from qcc.llm.rope import Rope
from qcc.llm.stored import Stored

LIKELIEST = 64


class Decoder(NamedTuple):
    embedding: Embedding
    blocks: Sequence[Any]
    head: Head
    draft: "Decoder | None" = None
    """A multi-token head. From a token and the hidden state before it, it guesses the next."""
    join: Any = None
    """In such a head, what makes one row of those two."""

    @property
    def caches(self) -> tuple[Cache, ...]:
        return tuple(dict.fromkeys(trees.parts(self.blocks, Cache)))

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Caches of one window share a table of pages. None stands for no window."""
        own = (cache.window for cache in self.caches if isinstance(cache, KvCache))
        return tuple(dict.fromkeys(own)) or (None,)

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
    windows: tuple[int | None, ...]
    work: int
    """The multiplications of a token by its blocks' weights."""
    has_experts: bool
    is_head: bool
    """Whether it is a multi-token head."""
    switch: int
    """If it is not 0, a sequence that grows past so many tokens is computed anew, as a long one."""

    @cached_property
    def has_states(self) -> bool:
        return any(isinstance(cache, State) for cache in self.caches)

    @staticmethod
    def of(model: Decoder, layers: int, declared_context: int) -> "Config":
        """A file with a RoPE scaling often still declares the length that it was trained on."""
        vocabulary, hidden_size = model.embedding.table.weight.shape
        ropes = list(trees.parts(model.blocks, Rope))
        reach = min((rope.reach for rope in ropes), default=0)
        switch = max((rope.switch for rope in ropes), default=0)
        routed = list(trees.parts(model.blocks, Experts))
        work = _elements(model.blocks) - _elements([experts.mlp for experts in routed])
        work += sum(experts.router.top * _elements(experts.mlp, 2) for experts in routed)
        context = max(declared_context, reach)
        caches, kinds = (model.caches, model.windows), (bool(routed), model.join is not None)
        return Config(vocabulary, hidden_size, layers, context, *caches, work, *kinds, switch)


def _elements(tree: Any, axes: int = 3) -> int:
    return sum(math.prod(matrix.shape[-axes:]) for matrix in trees.parts(tree, Stored))


def inputs(model: Decoder, formats: Mapping[Cache, CacheFormat]) -> list[Any]:
    """Returns the specs of `step`'s arguments. Every model's step has the same sizes, in the same
    order, so that one C program can call any."""
    tables = len(model.windows), "sequences", "width"
    shapes = ("count",), ("sequences", 5), tables, ("last",)
    caches = [cache.specs(formats[cache]) for cache in model.caches]
    indices = [qcc.Spec(shape, "int32") for shape in shapes]
    specs = [*indices, Size("capacity"), Size("slots"), caches]
    hidden = qcc.Spec(("count", model.embedding.table.weight.shape[1]), "float32")
    return [*specs, hidden] if model.join else specs


def step(
    model: Decoder, formats: Mapping[Cache, CacheFormat], for_gpu: bool, gives_hidden: bool,
    tokens: Any, sequences: Any, pages: Any, wanted: Any, capacity: Any, slots: Any,
    cache: Sequence[Any], hidden: Any = None,
) -> Any:  # fmt: skip
    """Appends tokens to some sequences, and returns logits for the `wanted` rows. A GPU also
    returns the likeliest of those, and their tokens. The hidden states come last, if a multi-token
    head needs them."""
    vocabulary = model.embedding.table.weight.shape[0]
    known = qcc.clip(tokens, 0, vocabulary - 1)
    if for_gpu:  # an id that is no token gives NaN, since an error would make the host wait
        x = qcc.where((known == tokens)[:, None], model.embedding(known), np.nan)
    else:
        x = model.embedding(tokens)
    x = model.join(x, hidden) if model.join else x
    tables = {window: pages[number] for number, window in enumerate(model.windows)}
    arrays = dict(zip(model.caches, cache, strict=True))
    given = Step(known, sequences, tables, arrays, formats, for_gpu)
    for block in model.blocks[: model.writers]:
        x = block(x, given)
    # What follows the last write to a cache matters only for the rows whose logits are wanted.
    x, given = take(x, wanted), given.only(wanted)
    for block in model.blocks[model.writers :]:
        x = block(x, given)
    results = [logits := model.head(x)]
    results += qcc.top_k(logits, min(LIKELIEST, vocabulary)) if for_gpu else ()
    results += [model.head.norm(x)] if gives_hidden else []
    return tuple(results) if len(results) > 1 else logits
