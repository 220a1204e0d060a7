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

_MIN_SPEED_UP = 1.015
"""A candidate must be this much faster to win, since a smaller gain is likely to be noise."""


@dataclass
class Outcome:
    schedule: Schedule
    speed_up: float = 1.0
    tried: int = 0
    wrong: list[Schedule] = field(default_factory=list[Schedule])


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
            if (schedule := pending.pop()) in seen:
                continue
            seen.add(schedule)
            changed = replace(recipe, schedule=schedule, source=None, saved=None)  # and uncached
            try:
                candidate = driver.build(changed, threads)
                outputs = [_outputs(candidate, inputs) for inputs in samples]
            except InternalError:
                raise
            except Error:
                continue
            outcome.tried += 1
            if outputs != expected:
                outcome.wrong.append(schedule)
            elif all(
                (gain := _gain(best, candidate, samples[0], n)) > _MIN_SPEED_UP for n in (3, 12)
            ):
                best, outcome.schedule, outcome.speed_up = (
                    candidate,
                    schedule,
                    outcome.speed_up * gain,
                )
                pending = _neighbours(changed.pipeline, schedule, sizes, rng)
    outcome.speed_up = 1.0 if best is first else _gain(first, best, samples[0], 12)
    if outcome.speed_up <= 1:
        outcome = replace(outcome, schedule=pipeline.schedule, speed_up=1.0)
    return replace(outcome, schedule=pipeline.by_structure(outcome.schedule))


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
) -> list[Schedule]:
    """Returns the schedules one change away, in random order. Structurally equal kernels change
    together, so that they still share their code."""
    families: dict[object, list[Stage]] = {}
    for stage in (s for kernel in describe(pipeline) for s in kernel.stages if s.k_sizes):
        families.setdefault(replace(stage, label="", origins=(), stopped=""), []).append(stage)
    found: list[Schedule] = []
    for stages in families.values():
        variant, options = _active_variant(stages[0], sizes)
        for change in moves(options, pipeline.target):
            if schedule := _changed(start, [s.label for s in stages], variant, change):
                found.append(schedule)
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
