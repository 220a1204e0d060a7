"""Times each kernel within whole calls, and compares it with this machine's measured limits."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from qcc.compiler.recipe import Recipe
from qcc.inspection import limits
from qcc.inspection.explain import short_sources
from qcc.inspection.kernels import Kernel, describe, functions, task_label
from qcc.inspection.timing import race
from qcc.runtime import loading
from qcc.runtime.executable import Executable
from qcc.runtime.gpu.cuda import Cuda
from qcc.symbolic.dtypes import F32, Array
from qcc.symbolic.schedule import JOINER
from qcc.targets import Target

_SMALLEST_READ, _LARGEST_READ = 2**19, 2**28
"""These bound the bandwidth test. In a smaller one, call overhead would hide the caches' speed."""
_BURSTS = 200


@dataclass(frozen=True)
class Row:
    """The measurements of one kernel, over all of its launches. Kernels that share a function have
    its mean time."""

    kernel: str
    """Its label, as a schedule has it."""
    name: str
    source: str
    variant: str
    launches: int
    seconds: float
    operations: int
    bytes: int
    instruction: str
    bound: str
    share_of_limit: float
    is_counted: bool
    """If not, data decides its work, and the counts and the share of the limit are only bounds."""


@dataclass(frozen=True)
class Report:
    target: str
    threads: int
    sizes: Mapping[str, int]
    seconds: float
    operations_per_second: Mapping[str, float]
    """One core's peak rate for each instruction. A GPU's are not measured."""
    bytes_per_second: float
    """One core's bandwidth when it reads as much data as the program has, or a GPU's in a copy."""
    kernels: list[Row]


def bench(recipe: Recipe, inputs: Sequence[Array], threads: int) -> Report:
    target = recipe.pipeline.target
    kernels, executable = describe(recipe.pipeline), recipe.executable()
    signature = executable.signature
    sizes = signature.sizes_of(inputs)
    early = sizes | dict.fromkeys(signature.bound, 0)  # no work is counted for such a size
    variants, sites = [_variant(kernel, early) for kernel in kernels], functions(recipe.pipeline)
    work = [_work(k, variant, early, target) for k, variant in zip(kernels, variants, strict=True)]
    footprint = sum(array.nbytes for array in (*executable.constants, *inputs))
    footprint = min(max(footprint, _SMALLEST_READ), _LARGEST_READ)
    if target.is_gpu:
        seconds, launch_times, counts, bandwidth = _measure_on_gpu(executable, inputs)
        names, peaks, threads = dict(sites), dict[str, float](), 1
    else:
        labels = [label for label, _ in sites]
        seconds, launch_times, counts = _measure(recipe, inputs, threads, labels)
        names = {label: label for label in labels}
        peaks, bandwidth = _limits(target, set[str]().union(*work), footprint)

    rows, launches = list[Row](), _launches(kernels, variants, names, counts)
    for kernel, variant, operations in zip(kernels, variants, work, strict=True):
        label = task_label(kernel.label, variant)
        time = launch_times.get(names.get(label, ""))
        count = launches[kernel.label] if signature.bound else kernel.count
        moved = max(kernel.moved.at(early), 0)
        if time and JOINER in names[label]:  # kernels that share a launch, by their bytes
            sharers = (
                k for k in kernels if names.get(task_label(k.label, variant)) == names[label]
            )
            together = sum(k.count * k.moved.at(early) for k in sharers) / counts[names[label]]
            time *= moved / together
        arithmetic = {a: n / peaks.get(a, math.inf) for a, n in operations.items()}
        # A vector holds more elements of a type that is narrower than float32.
        density = 4 / kernel.narrowest if kernel.products == 0 else 1
        floors = {"arithmetic": sum(arithmetic.values()) / density, "memory": moved / bandwidth}
        bound = max(floors, key=floors.__getitem__)
        row = Row(
            kernel=kernel.label,
            name=kernel.title,
            source=short_sources([kernel.source]),
            variant=variant,
            launches=count * (time is not None),
            seconds=count * (time or 0.0),
            operations=count * operations.total(),
            bytes=count * moved,
            instruction=max(arithmetic, key=arithmetic.__getitem__),
            bound=bound,
            share_of_limit=floors[bound] / threads / time if time else 0.0,
            is_counted=kernel.is_counted and not _has_late_size(kernel, signature.bound),
        )
        rows.append(row)
    return Report(target.name, threads, sizes, seconds, peaks, bandwidth, rows)


def _has_late_size(kernel: Kernel, bound: Container[object]) -> bool:
    return any(var.key in bound for var in (kernel.moved + kernel.products).variables)


def _launches(
    kernels: Sequence[Kernel],
    variants: Sequence[str],
    names: Mapping[str, str],
    counts: Mapping[str, int],
) -> dict[str, int]:
    """Returns how often each kernel ran in a program that loops. A GPU counts by function, so there
    equal kernels are taken to have shared its launches evenly."""
    called = [names.get(task_label(k.label, v), "") for k, v in zip(kernels, variants, strict=True)]
    sharers = Counter(called)
    return {
        kernel.label: math.ceil(counts.get(name, 0) / sharers[name])
        for kernel, name in zip(kernels, called, strict=True)
    }


def _measure(
    recipe: Recipe, inputs: Sequence[Array], threads: int, labels: Sequence[str]
) -> tuple[float, dict[str, float], dict[str, int]]:
    """Returns the best time of a call, that of one launch of each kernel that the call runs, and
    how often it launches each. `labels` names the plan's launches."""
    executable, counters = recipe.code.timed()
    timed, best = loading.callable_for(executable, threads, simulate=False), dict[str, float]()
    totals = {label: np.zeros(2, np.int64) for label in labels}

    def counted() -> None:
        counters[:] = 0
        timed(inputs, None)
        totals.update((label, np.zeros(2, np.int64)) for label in totals)
        for label, row in zip(labels, counters, strict=True):
            totals[label] += row
        for label, (nanoseconds, launches) in totals.items():
            if launches:
                best[label] = min(best.get(label, math.inf), float(1e-9 * nanoseconds / launches))

    plain = loading.callable_for(recipe.executable(), threads, simulate=False)
    seconds = race({"counted": counted, "plain": partial(plain, inputs, None)}, rounds=5)
    return seconds["plain"], best, {label: int(count) for label, (_, count) in totals.items()}


def _measure_on_gpu(
    executable: Executable, inputs: Sequence[Array]
) -> tuple[float, dict[str, float], dict[str, int], float]:
    """Returns the same from the GPU's own clock, and the bandwidth of its memory."""
    with cast(Cuda, loading.callable_for(executable, 1, simulate=False)).resident(inputs) as call:
        rounds = np.array([call.seconds() for _ in range(_BURSTS // 10)])
        names = [s.launch.kernel.removeprefix(f"{executable.prefix}_") for s in call.launches]
        best = rounds.min(axis=0)
        each = {name: float(best[np.equal(names, name)].mean()) for name in names}
        return float(rounds.sum(axis=1).min()), each, Counter(names), call.bandwidth(_LARGEST_READ)


def _variant(kernel: Kernel, sizes: Mapping[str, int]) -> str:
    """Returns the variant that runs at these sizes, or "" for a kernel that has no choice."""
    stage = kernel.stages[0]
    if stage.label != kernel.label or len(stage.variants) == 1:
        return ""
    *limited, (last, _) = stage.variants
    rows = stage.extents[1].at(sizes)
    return next((name for name, options in limited if rows <= (options.max_rows or 0)), last)


def _work(kernel: Kernel, variant: str, sizes: Mapping[str, int], target: Target) -> Counter[str]:
    """Returns the operations that a kernel does with each atom. A kernel that has no contraction
    is compared with float32's multiply-add."""
    work = Counter[str]()
    for stage in kernel.stages:
        options = dict(stage.variants).get(variant, stage.variants[0][1])
        if options.atom:
            work[options.atom] += stage.products.at(sizes)
    plain = next(atom.name for atom in target.atoms if atom.dtypes[0] == F32)
    return work or Counter({plain: kernel.others.at(sizes)})


def _limits(target: Target, atoms: set[str], size: int) -> tuple[dict[str, float], float]:
    """Returns each atom's peak rate, and the bandwidth. A kernel's time is its best, so a peak is
    the best of many short bursts too: an average would count the time lost to other processes."""
    loops = {name: limits.multiplier(target.atom(name), target) for name in sorted(atoms)}
    bursts = race({name: call for name, (call, _) in loops.items()}, _BURSTS, seconds=0)
    reading = race({"": limits.reader(size, target)}, rounds=5)[""]
    return {name: count / bursts[name] for name, (_, count) in loops.items()}, size / reading
