"""Makes a model of a checkpoint."""

import gc
import warnings
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

from qcc import targets
from qcc.api import driver
from qcc.api.program import Program
from qcc.api.saving import Saved
from qcc.compiler.recipe import Recipe
from qcc.frontend.digest import GraphSource, digest
from qcc.frontend.graph import Graph
from qcc.frontend.trace.scalars import Size
from qcc.llm import decoder, families, trees
from qcc.llm.architecture import USUAL_CONTEXT
from qcc.llm.checkpoints import open_checkpoint
from qcc.llm.checkpoints.checkpoint import Checkpoint
from qcc.llm.layers import kv_scales
from qcc.llm.model import Model
from qcc.llm.rope import Rope
from qcc.llm.rounding import checked_format, with_weights
from qcc.llm.sampling import checked_count
from qcc.llm.text.tokenizer import Tokenizer
from qcc.runtime import cache
from qcc.runtime.executable import Executable
from qcc.runtime.signature import Spec
from qcc.support import garbage, pages
from qcc.support.errors import InvalidValue
from qcc.symbolic.precision import FAST, checked_level
from qcc.symbolic.schedule import Schedule
from qcc.targets import host


class StepSource:
    """A checkpoint, as the source of its step. Cached code needs none of its matrices."""

    def __init__(
        self, checkpoint: Checkpoint, weights: Any, precision: str, target: str,
        context: int | None = None,
    ):  # fmt: skip
        host.check_system()
        self._checkpoint, self._context, self._graph = checkpoint, context, cast(Graph | None, None)
        self._format, self._precision = checked_format(weights), precision
        self._for_gpu = targets.find(target).is_gpu
        with checkpoint.reading():
            model, self.config = checkpoint.decoder(context)
            ropes = list(dict.fromkeys(trees.parts(model, Rope)))  # which may follow the context
            options = self._format, precision, self._for_gpu
            self._digest = repr((checkpoint.identity, ropes, options))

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
        with self._checkpoint.reading():
            model, config = self._checkpoint.decoder(self._context)
            model = with_weights(model, self._format, self._precision, config.layers)
        halves = set[Any]()
        if self._precision == FAST:
            blocks, halves = kv_scales.for_float16(model.blocks, rounds_queries=self._for_gpu)
            model = model._replace(blocks=blocks)
        caches = [
            own.specs("float16" if own in halves else "float32", self._for_gpu)
            for own in config.caches
        ]
        inputs = Spec(("count",), "int32"), caches, Size("past"), Size("last")
        return driver.traced(partial(decoder.step, model, self._for_gpu), inputs, {})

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


def load(
    source: Any, *, weights: str | None = None, precision: str = "fast", context: int | None = None,
    target: str = "host", threads: int | None = None, simulate: bool = False,
) -> Model:  # fmt: skip
    """Loads and compiles a GGUF file, a Hugging Face folder, or a name on that hub.

    `weights`, such as "Q4_K_M", rounds the matrices, and None keeps the file's formats. `context`
    is how many tokens a session holds: by default the model's limit, up to 4096.
    """
    _check_options(weights, precision)
    driver.check_options(threads, simulate)
    context = None if context is None else checked_count(context, "context", least=1)
    checkpoint = open_checkpoint(source)
    step = StepSource(checkpoint, weights, precision, target, context)
    with checkpoint.reading():
        config, tokenizer = step.config, checkpoint.tokenizer()
        context = context or min(config.context, USUAL_CONTEXT)
        if context > config.context:
            raise InvalidValue(f"context is {context}, and the model's limit is {config.context}")
    recipe = Recipe.of(step, target, Schedule()).with_permitted_target()
    with garbage.seldom_collected():
        executable = recipe.cached() or _compile(recipe)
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
