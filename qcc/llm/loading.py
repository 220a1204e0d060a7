"""Makes a model of a checkpoint."""

import warnings
from dataclasses import replace
from typing import Any

from qcc.api import driver
from qcc.api.program import Program
from qcc.api.saving import Saved
from qcc.compiler.recipe import Recipe
from qcc.llm.checkpoints import open_checkpoint
from qcc.llm.model import Model
from qcc.llm.sampling import checked_count
from qcc.llm.step_source import Part, StepOptions, StepSource
from qcc.llm.text.tokenizer import Tokenizer
from qcc.runtime import cache as disk_cache
from qcc.runtime.executable import Executable
from qcc.support import garbage
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.precision import FAST
from qcc.symbolic.schedule import Schedule


def load(
    source: Any, *, weights: str | None = None, precision: str = "fast", context: int | None = None,
    cache: str | None = None, draft: Any = None, target: str = "host", threads: int | None = None,
    simulate: bool = False,
) -> Model:  # fmt: skip
    """Loads and compiles a GGUF file, a Hugging Face folder, or a name on that hub.

    `weights`, such as "Q4_K_M", rounds the matrices, and None keeps the file's formats. `context`
    is how many tokens a session may hold, and `cache` the type of its keys and values. `draft` is a
    smaller checkpoint that guesses for it. With None its own multi-token head does, if it has one.
    """
    context = None if context is None else checked_count(context, "context", least=1)
    options = StepOptions(weights, precision, target, cache)
    if draft is True or isinstance(draft, Model):
        raise InvalidType(f"draft is a checkpoint's path or name, or False; got {draft!r:.60}")
    driver.check_options(threads, simulate)
    checkpoint = open_checkpoint(source)
    step = StepSource(
        checkpoint, replace(options, part=Part.WITH_HIDDEN) if draft is None else options
    )
    with checkpoint.reading():
        if (context or 0) > step.config.context:
            raise InvalidValue(
                f"context is {context}, and the model's limit is {step.config.context}"
            )
    drafting = None
    if step.has_draft_head:
        drafting = StepSource(checkpoint, replace(options, part=Part.HEAD))
    elif draft is not None and draft is not False:
        options = StepOptions("Q8_0", FAST, target, cache, rounds_only_floats=True)
        _check_same_tokens(step, drafting := StepSource(open_checkpoint(draft), options))
    running = threads and int(threads), simulate
    return _model(step, *running, context, drafting and _model(drafting, *running))


def _model(
    step: StepSource, threads: int | None, simulate: bool, context: int | None = None,
    draft: Model | None = None,
) -> Model:  # fmt: skip
    recipe, tokenizer = Recipe.of(step, step.target, Schedule()), step.tokenizer
    recipe = recipe.with_permitted_target()
    with garbage.seldom_collected():
        executable = recipe.cached() or _compile(recipe)
        step.release_memory()
    program = Program(Saved(executable, recipe, threads, simulate))
    return Model(program, step.config, tokenizer, context or step.config.context, draft)


def _check_same_tokens(model: StepSource, draft: StepSource) -> None:
    """Other tokens would cost only time, but surely by mistake. Vocabularies may differ in their
    padding and their special tokens, so a sample from the middle is compared."""
    size, other = sorted(step.config.vocabulary for step in (model, draft))
    sample, is_same = range(size // 8, size * 7 // 8, size // 256 + 1), size == other
    if model.tokenizer and draft.tokenizer:
        is_same = all(model.tokenizer.decode([n]) == draft.tokenizer.decode([n]) for n in sample)
    if not is_same:
        raise InvalidValue(f"the draft {draft.path} has another vocabulary than the model")


def _compile(recipe: Recipe) -> Executable:
    """Returns the cache's copy of the executable where there is one, since that takes only the
    pages that are read, and shares them with other processes."""
    built = replace(recipe).executable()  # by a copy, so that the model keeps no IR
    mapped = recipe.cached()
    if mapped:
        return mapped
    if disk_cache.capacity():
        size = sum(array.nbytes for array in built.constants)
        cause = (
            disk_cache.obstacle(size)
            or f"{disk_cache.folder()} cannot be written; set QCC_CACHE_DIR"
        )
        problem = f"{size / 2**20:.0f} MB of weights will be packed again at each start"
        warnings.warn(f"{problem}, since {cause}", RuntimeWarning, stacklevel=4)
    return built


def step_recipe(source: Any, options: StepOptions, schedule: Schedule) -> Recipe:
    """Returns a checkpoint's step, for the commands that take any source."""
    return Recipe.of(StepSource(open_checkpoint(source), options), options.target, schedule)


def load_tokenizer(source: Any) -> Tokenizer:
    """Loads only the tokenizer of a checkpoint, which need have no tensors."""
    checkpoint = open_checkpoint(source, weights=False)
    with checkpoint.reading():
        tokenizer = checkpoint.tokenizer()
        if tokenizer is None:
            raise InvalidValue("it has no tokenizer: no tokenizer.json, or no vocabulary in GGUF")
    return tokenizer
