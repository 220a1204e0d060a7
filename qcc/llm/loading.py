"""Makes a model of a checkpoint."""

import gc
import warnings
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from qcc import targets
from qcc.api import driver
from qcc.api.program import Program
from qcc.api.saving import Saved
from qcc.compiler.recipe import Recipe
from qcc.frontend.digest import digest
from qcc.frontend.graph import Graph
from qcc.frontend.trace.scalars import Size
from qcc.llm import decoder, kv_scales
from qcc.llm.checkpoints import open_checkpoint
from qcc.llm.checkpoints.checkpoint import Checkpoint, checked_format
from qcc.llm.model import Model
from qcc.llm.sampling import checked_count
from qcc.llm.text.tokenizer import Tokenizer
from qcc.runtime import cache
from qcc.runtime.executable import Executable
from qcc.runtime.signature import Spec
from qcc.support import pages
from qcc.support.errors import InvalidValue
from qcc.symbolic.precision import FAST, checked_level
from qcc.symbolic.schedule import Schedule
from qcc.targets import host

_USUAL_CONTEXT = 4096


class StepSource:
    """A checkpoint, as the source of its step. Cached code needs none of its tensors."""

    def __init__(self, checkpoint: Checkpoint, weights: Any, precision: str, target: str):
        host.check_system()
        self._checkpoint = checkpoint
        self._options = decoder.Options(precision, for_gpu=targets.find(target).is_gpu)
        self._graph: Graph | None = None
        self._format = checked_format(weights)
        self._cache_dtype = "float16" if precision == FAST else "float32"
        with checkpoint.reading():
            self._digest = repr((checkpoint.identity, self._format, self._options))

    @property
    def graph(self) -> Graph:
        if self._graph is None:
            self._graph = self._trace()
        return self._graph

    def release_memory(self) -> None:
        """Drops the graph and the tensors that it has read. They are read again on demand."""
        self._graph = None
        self._checkpoint.release_pages()
        gc.collect()  # the IR has cycles, and holds the tensors
        pages.release_heap()

    def _trace(self) -> Graph:
        self.check_unchanged()
        with self._checkpoint.reading():
            config, weights = self._checkpoint.config, self._checkpoint.weights(self._format)
        if self._cache_dtype == "float16":
            kv_scales.add_scales(config, weights["layers"], self._options.for_gpu)
        shape, dtype = (config.kv_heads, "capacity", config.head_dim), self._cache_dtype
        # As separate tensors, keys and values cannot alias, so one launch may write both.
        kv_cache = [Spec(shape, dtype)] * 2 if self._options.for_gpu else Spec((2, *shape), dtype)
        inputs = Spec(("count",), "int32"), [kv_cache] * config.layers, Size("past"), Size("last")
        return driver.traced(partial(decoder.step, config, self._options, weights), inputs, {})

    @cached_property
    def structure(self) -> str:
        return digest(self.graph)

    def digest(self) -> str:
        return self._digest

    def check_unchanged(self) -> None:
        self._checkpoint.check_unchanged()


def load(
    source: Any, *, weights: str | None = None, precision: str = "fast", context: int | None = None,
    target: str = "host", threads: int | None = None, simulate: bool = False,
) -> Model:  # fmt: skip
    """Loads and compiles a GGUF file, a Hugging Face folder, or a name on that hub.

    `weights`, such as "Q4_0", quantizes every matrix, and None keeps the file's formats. `context`
    is how many tokens a session holds: by default the model's limit, up to 4096.
    """
    _check_options(weights, precision)
    driver.check_options(threads, simulate)
    context = None if context is None else checked_count(context, "context", least=1)
    checkpoint = open_checkpoint(source)
    with checkpoint.reading():
        config, tokenizer = checkpoint.config, checkpoint.tokenizer()
        context = context or min(config.context, _USUAL_CONTEXT)
        if context > config.context:
            raise InvalidValue(f"context is {context}, and the model's limit is {config.context}")
    step = StepSource(checkpoint, weights, precision, target)
    recipe = Recipe.of(step, target, Schedule()).with_permitted_target()
    executable = recipe.cached()
    if executable is None:
        executable = _compile(recipe)
        step.release_memory()
    program = Program(Saved(executable, recipe, threads and int(threads), simulate))
    return Model(program, config, tokenizer, context)


def _compile(recipe: Recipe) -> Executable:
    """Returns the cache's copy of the executable where there is one, since that takes only the
    pages that are read, and shares them with other processes."""
    built = replace(recipe).executable()  # by a copy, so that the model keeps no IR
    mapped = recipe.cached()
    if mapped:
        return mapped
    if cache.capacity():
        size = sum(array.nbytes for array in built.constants)
        cause = cache.obstacle(size) or f"{cache.folder()} cannot be written; set QCC_CACHE_DIR"
        problem = f"{size / 2**20:.0f} MB of weights will be packed again at each start"
        warnings.warn(f"{problem}, since {cause}", RuntimeWarning, stacklevel=3)
    return built


def step_recipe(
    source: Any, weights: str | None, precision: str, target: str, schedule: Schedule
) -> Recipe:
    """Returns a checkpoint's step, for the commands that take any source."""
    _check_options(weights, precision)
    step = StepSource(open_checkpoint(source), weights, precision, target)
    return Recipe.of(step, target, schedule)


def _check_options(weights: Any, precision: Any) -> None:
    """These are checked before anything is downloaded."""
    checked_format(weights)
    checked_level(precision)


def load_tokenizer(source: Any) -> Tokenizer:
    """Loads only the tokenizer of a checkpoint, which need have no tensors."""
    checkpoint = open_checkpoint(source, weights=False)
    with checkpoint.reading():
        tokenizer = checkpoint.tokenizer()
        if tokenizer is None:
            raise InvalidValue("it has no tokenizer: no tokenizer.json, or no vocabulary in GGUF")
    return tokenizer
