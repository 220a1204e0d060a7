"""Records a schedule on each kernel: the user's options, completed by the cost model.

Only then are the tasks known, so this pass also splits each whole-tensor minimum or maximum into
partial results for each task, and a kernel that combines them.
"""

import math
from contextlib import nullcontext, suppress
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from qcc.dialects import module, tile
from qcc.dialects.base import expect
from qcc.dialects.fields import Flag, Number, Variants
from qcc.dialects.kernel import MapOp
from qcc.passes.analysis import kernels, legality
from qcc.passes.analysis.problem import Given, Problem
from qcc.passes.kernel import extremes, naming
from qcc.passes.kernel.scheduling import cpu_model, gpu_model
from qcc.passes.settings import Settings
from qcc.support.errors import InvalidSchedule, InvalidValue
from qcc.symbolic.dtypes import I32
from qcc.symbolic.expr import Expr, ceildiv, product, total
from qcc.symbolic.schedule import EVERY_KERNEL, VARIANTS, Options, Schedule


def schedule(program: ModuleOp, settings: Settings) -> None:
    ops, constant = kernels.running(program), kernels.constants(program)
    tasks = [
        op for f in module.bodies(program) for op in f.body.ops if isinstance(op, tile.ParallelOp)
    ]
    for task in tasks:
        if settings.target.is_gpu:
            stages = [Problem.of(op, settings.target, constant) for op in kernels.maps_in(task)]
            task.properties["threads"] = Number(gpu_model.task_threads(stages, settings.target))
            given = (settings.schedule.options(s.name, "wide", s.starred) for s in stages)
            if any(given) and not task.schedule:
                task.properties["pinned"] = Flag(True)
    record(ops, constant, settings)
    added = [extremes.split(op, *_partial_shape(op, settings)) for op in ops if op.extremes]
    record(added, constant, settings)
    labels = [op.label.data for op in (*ops, *added)]
    _check_names([*labels, *naming.scheduled_tasks(tasks)], settings.schedule)
    settings.schedule.attention_options()  # which refuses an illegal one
    module.erase_note(program, naming.KEYS)


def _check_names(labels: list[str], given: Schedule) -> None:
    """Refuses a schedule that names an unknown kernel. An unknown helper of a known kernel is
    ignored, since which helpers exist depends on the target."""
    for name in sorted(given.kernels.keys() - {EVERY_KERNEL, *labels}):
        served, suffixes = naming.split_suffixes(name)
        if served not in labels or naming.CHAIN in suffixes:
            known = f"kernels are {', '.join(labels)}, and `explain` gives their keys"
            raise InvalidSchedule.of(name, f"schedule: there is no kernel {name!r}; {known}")


def record(ops: list[MapOp], constant: set[Operation], settings: Settings) -> None:
    for op in ops:
        problem = Problem.of(op, settings.target, constant)
        op.properties["schedule"] = Variants(_variants(problem, settings))


def _partial_shape(op: MapOp, settings: Settings) -> tuple[Expr, int]:
    """Returns the shape of the partial results: a row for each task, as long as a subtile."""
    cause = "is for a CPU, since it has a write that reduces; start from the graph instead"
    expect(not settings.target.is_gpu, f"{op.label.data} {cause}")
    variants: list[Options] = [options for _, options in op.fields()["schedule"]]
    width = max(math.prod(legality.largest_subtile(options)) for options in variants)
    if task := tile.enclosing_kernel(op):
        return product(task.bounds), width
    batch, *sizes = op.bounds
    least = (min(options.block[axis] for options in variants) for axis in (0, 1))
    return batch * product(map(ceildiv, sizes, least)), width


def _variants(problem: Problem, settings: Settings) -> tuple[tuple[str, Options], ...]:
    contracts, rows = problem.atom is not None, problem.rows.constant
    given = {v: settings.schedule.options(problem.name, v, problem.starred) for v in VARIANTS}
    asked = [variant for variant in VARIANTS if given[variant]]
    if not contracts and set(asked) - {"wide"}:
        message = f"schedule of {problem.name}: with no contraction, it is only `wide`"
        raise InvalidSchedule.of(problem.name, message)
    usual = {"small", "medium"} if settings.target.is_gpu and rows is None else {"small"}
    # One column needs no variant for few rows, except to spread its K over a GPU's blocks.
    has_few = problem.columns != 1 or (settings.target.is_gpu and rows == 1)
    has_few = has_few and not _is_small_filter(problem)
    wanted = {"wide", *asked, *(usual if contracts and has_few else ())}
    chosen = _completed(problem, {v: given[v] for v in VARIANTS if v in wanted})
    if chosen.keys() == {"small", "wide"} and not asked and _are_alike(*chosen.values()):
        del chosen["small"]
    if rows is None:
        fewest = problem.rows.divisor  # such as the positions of one image of a batch
        kept = [v for v, o in chosen.items() if v in asked or fewest <= (o.max_rows or fewest)]
        return tuple((v, chosen[v]) for v in (["wide"] if problem.threads else kept))
    # One variant will do. If the user spoke of only one, and set no limit, it is that one.
    fitting = next(v for v, o in chosen.items() if o.max_rows is None or rows <= o.max_rows)
    variant = asked[0] if len(asked) == 1 and "max_rows" not in given[asked[0]] else fitting
    return ((variant, chosen[variant]),)


def _is_small_filter(problem: Problem) -> bool:
    """Whether the rows are a batch of images' pixels, and the weights stay in a CPU's cache. Few
    rows are then rare and gain little from a variant, which would double the time to compile."""
    size = (total(problem.k_sizes) * problem.columns).constant
    if problem.target.is_gpu or size is None or len(problem.rows.variables) < 3:
        return False
    return size * problem.weight_bytes <= problem.target.caches.l2


def _completed(problem: Problem, given: dict[str, Given]) -> dict[str, Options]:
    """A split that the user does not give is used if all variants allow it. Those of a float sum
    share it, so that a row's bits do not depend on the count of rows."""
    device, asked = problem.target.device, [o["split"] for o in given.values() if "split" in o]
    length = asked[0] if asked else gpu_model.split(problem, device) if device else 0
    is_exact = problem.atom and problem.atom.dtypes[2] == I32 and not problem.group

    def with_split(variant: str) -> Options:
        own = length if variant == "small" or not is_exact else 0
        return _options(problem, variant, {"split": own} | given[variant])

    if length:
        with nullcontext() if asked else suppress(InvalidValue):
            return {variant: with_split(variant) for variant in given}
    return {variant: _options(problem, variant, own) for variant, own in given.items()}


def _are_alike(small: Options, wide: Options) -> bool:
    """Whether a variant for few rows would only double the code."""
    block = wide.block[0], *small.block[1:]
    same = {"lookahead": wide.lookahead, "overlap": wide.overlap}
    if wide.prefetch:  # it serves a few rows itself
        block, same = wide.block, same | {"epilogue": wide.epilogue}
    return replace(small, block=block, max_rows=None, **same) == wide


def _options(problem: Problem, variant: str, given: Given) -> Options:
    try:
        legality.check_ranks(problem, *(given[key] for key in ("block", "tile") if key in given))
        if device := problem.target.device:
            gpu_model.complete(
                problem.using(given.get("atom")), device, variant, given := dict(given)
            )
        else:
            cpu_model.complete(problem, variant, given := dict(given))
        legality.check(problem, variant, options := Options(**given))
    except InvalidValue as error:
        message = f"schedule of {problem.name}, {variant}: {error}"
        raise InvalidSchedule.of(problem.name, message) from None
    return options
