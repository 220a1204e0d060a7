"""A checkpoint, as the source of its step. Cached code needs none of its matrices."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

import numpy as np

from qcc import targets
from qcc.api import driver
from qcc.formats import Weight
from qcc.frontend.digest import GraphSource, digest
from qcc.frontend.graph import Graph
from qcc.frontend.trace.tracer import names_by_content
from qcc.llm import decoder, families, sample_steps, trees
from qcc.llm.checkpoints.checkpoint import Checkpoint
from qcc.llm.decoder import Config, Decoder
from qcc.llm.layers import KvCache, kv_scales
from qcc.llm.layers.kv_cache import DTYPES, CacheFormat
from qcc.llm.layers.step import Cache
from qcc.llm.rounding import checked_format, with_weights
from qcc.llm.text.tokenizer import Tokenizer
from qcc.support import pages
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import I16
from qcc.symbolic.precision import FAST, checked_level
from qcc.targets import host


class Part(Enum):
    MODEL = auto()
    WITH_HIDDEN = auto()
    """The model, which also gives its hidden states if it has a multi-token head."""
    HEAD = auto()


@dataclass(frozen=True)
class StepOptions:
    weights: str | None
    precision: str
    target: str
    cache: str | None = None
    rounds_only_floats: bool = False
    part: Part = Part.MODEL

    def __post_init__(self) -> None:
        """They are checked before anything is downloaded."""
        object.__setattr__(self, "weights", checked_format(self.weights))
        checked_level(self.precision)
        if self.cache is not None and not (isinstance(self.cache, str) and self.cache in DTYPES):
            raise InvalidValue(f"cache is one of {', '.join(DTYPES)}, got {self.cache!r:.60}")


def _matrices(model: Decoder) -> Iterator[tuple[str, Any]]:
    """Yields the arrays of each matrix with its path, which names the kernels that read it."""
    for path, matrix in trees.named_parts(model, Weight | np.ndarray):
        arrays = matrix.tensors if isinstance(matrix, Weight) else [matrix]
        yield from ((path, array) for array in arrays if len(array.shape) > 1)


class StepSource:
    sample_sizes, mend_sample = staticmethod(sample_steps.sizes), staticmethod(sample_steps.fill)

    def __init__(self, checkpoint: Checkpoint, options: StepOptions):
        host.check_system()
        self._checkpoint, self._options, self.target = checkpoint, options, options.target
        self.path = checkpoint.path
        self._graph: Graph | None = None
        target = targets.find(options.target)
        self._for_gpu = target.is_gpu
        has_int16 = any(atom.default and atom.dtypes[0] == I16 for atom in target.atoms)
        self._in_integers = has_int16 and options.precision == FAST
        with checkpoint.reading():
            model, architecture = self._decoder()
            self.config = Config.of(model, architecture.layers, architecture.declared_context)
            self.has_draft_head = model.draft is not None
            settings = vars(options) | {"target": (self._for_gpu, self._in_integers)}
            settings["part"] = self.has_draft_head, self.config.is_head
            self._digest = repr((checkpoint.identity, settings))

    def _decoder(self) -> tuple[Decoder, Any]:
        model, architecture = self._checkpoint.decoder()
        parts = {Part.MODEL: model._replace(draft=None), Part.HEAD: model.draft or model}
        return parts.get(self._options.part, model), architecture

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        with self._checkpoint.reading():
            return self._checkpoint.tokenizer()

    @property
    def graph(self) -> Graph:
        if self._graph is None:
            self._graph = self._trace()
        return self._graph

    def release_memory(self) -> None:
        """Drops the graph and the tensors that it has read. They are read again on demand."""
        if self._graph is None:
            return
        self._graph = None
        self._checkpoint.release_pages()
        gc.collect()  # the IR has cycles, and holds the tensors
        pages.release_heap()

    def _trace(self) -> Graph:
        self.check_unchanged()
        options = self._options
        with self._checkpoint.reading():
            model = with_weights(
                self._decoder()[0]._replace(draft=None), options.weights, options.precision,
                self.config.layers, options.rounds_only_floats,
            )  # fmt: skip
        model, formats = self._with_caches(model)
        gives_hidden = self.has_draft_head or self.config.is_head
        step = partial(decoder.step, model, formats, self._for_gpu, gives_hidden)
        graph = driver.traced(step, decoder.inputs(model, formats), {})
        graph.names.update(names_by_content(graph, _matrices(model)))
        return graph

    def _with_caches(self, model: Decoder) -> tuple[Decoder, dict[Cache, CacheFormat]]:
        asked, is_fast = self._options.cache, self._options.precision == FAST
        usual = "int16" if self._in_integers else "float16" if is_fast else "float32"
        wanted, bounded = CacheFormat(asked or usual, self._for_gpu), set[KvCache]()
        if wanted.dtype != "float32":
            rounds_queries = self._for_gpu and is_fast and not wanted.has_steps
            blocks, bounded = kv_scales.fitted(model.blocks, wanted, rounds_queries)
            model = model._replace(blocks=blocks)

        def format_of(cache: Cache) -> CacheFormat:
            in_pairs = isinstance(cache, KvCache) and cache.parts == 2 and cache.head_dim % 2 == 0
            dtype = wanted.dtype if asked or in_pairs or not wanted.has_steps else "float16"
            dtype = "float32" if dtype == "float16" and cache not in bounded else dtype
            in_integers = self._in_integers and in_pairs and wanted.has_steps
            return CacheFormat(dtype, self._for_gpu, in_integers)

        return model, {cache: format_of(cache) for cache in model.caches}

    @cached_property
    def structure(self) -> str:
        return digest(self.graph)

    def digest(self) -> str:
        """The cache knows qcc's own code. A user's may have changed, which only its graph shows."""
        is_own = self._checkpoint.family.__module__.startswith(f"{families.__name__}.")
        return self._digest if is_own else self._content

    @cached_property
    def _content(self) -> str:
        return GraphSource(self.graph).digest()

    def check_unchanged(self) -> None:
        self._checkpoint.check_unchanged()
