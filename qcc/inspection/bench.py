"""Times each kernel within whole calls, and compares it with this machine's measured limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from qcc.compiler.recipe import Recipe
from qcc.dialects import module
from qcc.inspection import limits
from qcc.inspection.explain import amount
from qcc.inspection.kernels import Kernel, describe, variant_of
from qcc.inspection.timing import race
from qcc.runtime import loading
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F32, Array
from qcc.targets import Target

_SMALLEST_READ, _LARGEST_READ = 2**19, 2**28
"""These bound the bandwidth test. In a smaller one, call overhead would hide the caches' speed."""


@dataclass(frozen=True)
class Row:
    """The measurements of one kernel function, over all of its launches in one call."""

    kernel: str
    launches: int
    seconds: float
    operations: int
    bytes: int
    instruction: str
    bound: str
    share_of_limit: float


@dataclass(frozen=True)
class Report:
    target: str
    threads: int
    sizes: Mapping[str, int]
    seconds: float
    operations_per_second: Mapping[str, float]
    """One core's peak rate for each instruction."""
    bytes_per_second: float
    """One core's bandwidth when it reads as much data as the program has."""
    kernels: list[Row]


def bench(recipe: Recipe, inputs: Sequence[Array], threads: int) -> Report:
    target = recipe.pipeline.target
    if target.device:
        raise InvalidValue(f"bench times CPU targets, not {target.name}; use NVIDIA's Nsight there")
    known = {module.identifier(item.label): item for item in describe(recipe.pipeline)}
    executable, counters = recipe.code.timed()
    call = partial(loading.callable_for(executable, threads, simulate=False), inputs, None)
    call()
    sizes, best = executable.signature.bind([array.shape for array in inputs]), dict[str, Array]()

    def counted() -> None:
        for counter in counters.values():
            counter[:] = 0
        call()
        best.update(
            {name: np.minimum(best.get(name, c), c) for name, c in counters.items() if c[1]}
        )

    plain = loading.callable_for(recipe.executable(), threads, simulate=False)
    seconds = race({"counted": counted, "plain": partial(plain, inputs, None)}, rounds=5)["plain"]
    labels = {name: variant_of(name.rstrip("_"), known) for name in best}  # see `fresh_name`
    runs = {name: (known[label], variant) for name, (label, variant) in labels.items()}
    atoms = {name: _instruction(item, variant, target) for name, (item, variant) in runs.items()}
    footprint = sum(array.nbytes for array in (*executable.constants, *inputs))
    peaks, bandwidth = _limits(target, set(atoms.values()), footprint)

    rows: list[Row] = []
    for name, (item, _) in runs.items():
        time, launches = int(best[name][0]) * 1e-9, int(best[name][1])
        operations = launches * (item.products if item.products != 0 else item.others).at(sizes)
        moved = launches * item.moved.at(sizes)
        floors = {"arithmetic": operations / peaks[atoms[name]], "memory": moved / bandwidth}
        bound = max(floors, key=floors.__getitem__)
        share = floors[bound] / threads / max(time, 1e-9)
        rows.append(Row(name, launches, time, operations, moved, atoms[name], bound, share))
    return Report(target.name, threads, sizes, seconds, peaks, bandwidth, rows)


def _instruction(kernel: Kernel, variant: str, target: Target) -> str:
    """Returns the atom whose peak a kernel is compared with. A kernel that has no contraction is
    compared with float32's multiply-add."""
    names = (o.atom for s in kernel.stages for v, o in s.variants if variant in ("", v))
    floats = (atom.name for atom in target.atoms if atom.dtypes[0] == F32)
    return next(filter(None, names), None) or next(floats)


def _limits(target: Target, atoms: set[str], footprint: int) -> tuple[dict[str, float], float]:
    loops = {name: limits.multiplier(target.atom(name), target) for name in sorted(atoms)}
    size = min(max(footprint, _SMALLEST_READ), _LARGEST_READ)
    calls = {name: call for name, (call, _) in loops.items()} | {"": limits.reader(size, target)}
    seconds = race(calls, rounds=5)
    return {name: count / seconds[name] for name, (_, count) in loops.items()}, size / seconds[""]


def table(report: Report) -> str:
    width = max([6, *(len(row.kernel) for row in report.kernels)])
    lines = [
        f"{'Kernel':{width}} {'Launches':>8} {'Time, us':>10} {'GOPS':>7} {'GB/s':>7}  Of the limit"
    ]
    for row in sorted(report.kernels, key=lambda row: -row.seconds):
        rates = (1e-9 * count / max(row.seconds, 1e-9) for count in (row.operations, row.bytes))
        limit = row.instruction if row.bound == "arithmetic" else "memory"
        cached = row.bound == "memory" and row.share_of_limit > 1
        share = "in a nearer cache" if cached else f"{row.share_of_limit:4.0%} of {limit}"
        lines.append(
            f"{row.kernel:{width}} {row.launches:8} {1e6 * row.seconds:10.1f} "
            f"{next(rates):7.1f} {next(rates):7.1f}  {share}"
        )
    sizes = "".join(f", {name} = {size}" for name, size in report.sizes.items())
    threads = f"threads = {report.threads}"
    peaks = [f"{name} {amount(n, 'ops')}/s" for name, n in report.operations_per_second.items()]
    lines += [
        "",
        f"One call: {1e6 * report.seconds:.1f} us on {report.target}, {threads}{sizes}",
        f"One core's limits: {', '.join(peaks)}, reading {1e-9 * report.bytes_per_second:.1f} GB/s",
    ]
    return "\n".join(lines) + "\n"
