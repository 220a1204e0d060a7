"""Tunes by hill climbing: each candidate is compiled, checked and timed against the best."""

import random
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from qcc.api import driver
from qcc.api.program import Program
from qcc.api.tuning.moves import Change, moves
from qcc.compiler.pass_manager import Pipeline
from qcc.compiler.recipe import Recipe
from qcc.inspection.kernels import Stage, describe
from qcc.inspection.timing import DEFAULT_SIZE, generated, race, sizes_for
from qcc.runtime.gpu.cuda import Cuda
from qcc.support import progress
from qcc.support.arrays import as_bytes
from qcc.support.errors import Error, InternalError, InvalidValue
from qcc.symbolic.dtypes import Array
from qcc.symbolic.schedule import Options, Schedule

MIN_SPEED_UP = 1.015
"""A candidate must be this much faster to win, since a smaller gain is likely to be noise."""
_ILLEGAL, _WRONG = "refused by the compiler", "rejected for giving other bits"


@dataclass(frozen=True)
class Trial:
    """One change of one kernel's options."""

    kernel: str
    change: Change
    schedule: Schedule
    speed_up: float = 0.0
    failure: str = ""
    """Why it was not timed."""


@dataclass
class Outcome:
    schedule: Schedule
    speed_up: float = 1.0
    trials: list[Trial] = field(default_factory=list[Trial])
    untried: int = 0

    @property
    def tried(self) -> int:
        return sum(trial.failure != _ILLEGAL for trial in self.trials)

    @property
    def wrong(self) -> list[Schedule]:
        return [trial.schedule for trial in self.trials if trial.failure == _WRONG]


def search(
    recipe: Recipe,
    sizes: Mapping[str, int] | None,
    budget: float,
    threads: int | None,
    given: Sequence[Array] | None = None,
) -> Outcome:
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < np.inf:
        raise InvalidValue(f"budget must be a positive number of seconds, got {budget!r}")
    start, rng = time.monotonic(), random.Random(0)
    first = best = driver.build(recipe, threads)
    signature = first.signature
    sizes = signature.sizes_of(given) if given else sizes_for(signature, sizes, recipe.source)
    # Use two sets of inputs, so that stale data from one run cannot pass for the next's result.
    samples = [generated(signature, sizes, seed, recipe.source) for seed in (0, 1)]
    if given:  # they may be indices, which must stay in range
        samples = [given, [np.flip(array).copy() for array in given]]
    expected = [_outputs(first, inputs) for inputs in samples]
    pipeline, sizes = recipe.pipeline, sizes | dict.fromkeys(signature.bound, DEFAULT_SIZE)
    outcome = Outcome(pipeline.by_label(pipeline.schedule))
    seen, pending = {outcome.schedule}, _neighbours(pipeline, outcome.schedule, sizes, rng)
    with progress.bar("qcc: tuning") as show:
        while pending and (spent := time.monotonic() - start) < budget:
            show(spent / budget, f"{outcome.tried} tried, {outcome.speed_up:.2f}x")
            trial = pending.pop()
            if trial.schedule in seen:
                continue
            seen.add(trial.schedule)
            changed = replace(recipe, schedule=trial.schedule, source=None, saved=None)  # uncached
            candidate = _checked_candidate(changed, threads, samples, expected)
            if isinstance(candidate, str):
                outcome.trials.append(replace(trial, failure=candidate))
                continue
            gain = _confirmed_gain(best, candidate, samples[0])
            outcome.trials.append(replace(trial, speed_up=gain))
            if gain > MIN_SPEED_UP:
                best, outcome.schedule = candidate, trial.schedule
                outcome.speed_up *= gain
                pending = _neighbours(changed.pipeline, trial.schedule, sizes, rng)
    outcome.untried = len({trial.schedule for trial in pending} - seen)
    outcome.speed_up = 1.0 if best is first else _gain(first, best, samples[0], 12)
    if outcome.speed_up <= 1:
        outcome = replace(outcome, schedule=pipeline.schedule, speed_up=1.0)
    return replace(outcome, schedule=pipeline.by_structure(outcome.schedule))


def _checked_candidate(
    recipe: Recipe, threads: int | None, samples: Sequence[Sequence[Array]],
    expected: list[list[bytes]],
) -> Program | str:  # fmt: skip
    """Returns a program that gives the expected bits, or why there is none."""
    try:
        candidate = driver.build(recipe, threads)
        outputs = [_outputs(candidate, inputs) for inputs in samples]
    except InternalError:
        raise
    except Error:
        return _ILLEGAL
    return candidate if outputs == expected else _WRONG


def _confirmed_gain(old: Program, new: Program, inputs: Sequence[Array]) -> float:
    """Only the winner of a short race gets a long one."""
    gain = _gain(old, new, inputs, 3)
    return _gain(old, new, inputs, 12) if gain > MIN_SPEED_UP else gain


def _outputs(program: Program, inputs: Sequence[Array]) -> list[bytes]:
    """Returns the bytes of the results and inputs after one run. The results are poisoned first, so
    that a kernel which writes nothing is caught."""
    signature, inputs = program.signature, [array.copy() for array in inputs]
    if signature.late_results:
        return [array.tobytes() for array in (*_as_tuple(program.call_flat(inputs)), *inputs)]
    sizes = signature.sizes_of(inputs)
    out = tuple(np.empty(result.shape_at(sizes), result.dtype) for result in signature.results)
    for array in out:
        as_bytes(array)[:] = 0xA5
    program.call_flat(inputs, out)
    return [array.tobytes() for array in (*out, *inputs)]


def _as_tuple(results: Any) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)


@contextmanager
def _timed(program: Program, inputs: Sequence[Array]) -> Generator[Callable[[], object]]:
    if isinstance(call := program._call, Cuda):  # pyright: ignore[reportPrivateUsage]
        with call.resident(inputs) as run:
            yield run
    else:
        inputs = [array.copy() for array in inputs] if program.signature.updated else inputs
        out = None if program.signature.late_results else program.call_flat(inputs)
        yield partial(program.call_flat, inputs, out)


def _gain(old: Program, new: Program, inputs: Sequence[Array], rounds: int) -> float:
    with _timed(old, inputs) as before, _timed(new, inputs) as after:
        seconds = race({"old": before, "new": after}, rounds, seconds=0.005)
    return seconds["old"] / seconds["new"]


def _active_variant(stage: Stage, sizes: Mapping[str, int]) -> tuple[str, Options]:
    rows = stage.extents[1].at(sizes)
    fitting = (v for v in stage.variants if v[1].max_rows is None or rows <= v[1].max_rows)
    return next(fitting, stage.variants[-1])


def _neighbours(
    pipeline: Pipeline, start: Schedule, sizes: Mapping[str, int], rng: random.Random
) -> list[Trial]:
    """Returns the schedules one change away, in random order. Structurally equal kernels change
    together, so that they still share their code."""
    families: dict[object, list[Stage]] = {}
    titles: dict[str, str] = {}
    for kernel in describe(pipeline):
        for stage in (stage for stage in kernel.stages if stage.k_sizes):
            families.setdefault(replace(stage, label="", origins=(), stopped=""), []).append(stage)
            titles[stage.label] = f"{kernel.title} | {stage.label}" if kernel.title else stage.label
    found: list[Trial] = []
    for stages in families.values():
        variant, options = _active_variant(stages[0], sizes)
        for change in moves(options, pipeline.target):
            if schedule := _changed(start, [s.label for s in stages], variant, change):
                found.append(Trial(titles[stages[0].label], change, schedule))
    rng.shuffle(found)
    return found


def _changed(
    schedule: Schedule, labels: list[str], variant: str, change: Change
) -> Schedule | None:
    kernels: dict[str, Any] = schedule.kernels
    for label in labels:
        options = kernels.setdefault(label, {}).get(variant, {}) | change
        kernels[label][variant] = {
            key: value for key, value in options.items() if value is not None
        }
    try:
        return Schedule(kernels)
    except Error:
        return None
