"""Chooses the options that a schedule leaves out, for a GPU. A block computes one tile."""

import math
from collections.abc import Sequence
from dataclasses import replace

from qcc.passes.analysis import legality
from qcc.passes.analysis.problem import Given, Problem, estimate, multiple, power_of_two
from qcc.passes.analysis.rows import LONGEST_ROW
from qcc.symbolic.expr import at_most
from qcc.targets import Atom, Target
from qcc.targets.target import Device

_LARGE_ROWS = 4096
_WARPS, _MOST_WARPS = 4, 16
_ROW_VECTORS = 4
"""With so many loads in flight for each thread, a processor's blocks saturate the memory."""
_SHARED_ELEMENTS = 1024

_LOAD_COST = 64
"""Staging one row or column of a tile takes about as long as computing this many elements."""

_TILES = (
    ((8, 32), (2, 4)),
    ((8, 16), (2, 2)),
    ((4, 16), (2, 2)),
    ((4, 8), (2, 2)),
    ((2, 4), (2, 2)),
)
"""The candidate tiles in atoms, each with the warps that share it. A warp gets at most 4x8 atoms,
which is 128 registers of accumulators."""


_SPLIT_COLUMNS, _SHORTEST_SPLIT_K, _SHORTEST_PART = 32, 2048, 512
_WIDENED_COLUMNS, _WIDENED_K = 64, 256
"""The block of few rows by codes. A warp's two atoms share each load of the rows."""


def split(problem: Problem, device: Device) -> int:
    """Returns the length of the parts of K, or 0 for one sum. The rows and the batch have no say,
    since it sets the order of a float sum."""
    # A second set of accumulators halves a large tile, so the models' own K is spared that.
    spared = problem.part and all(at_most(k, 8 * problem.part) for k in problem.k_sizes)
    accurate = None if spared else problem.part
    return min(filter(None, (_parallel_part(problem, device), accurate)), default=0)


def _parallel_part(problem: Problem, device: Device) -> int | None:
    """Returns a length for the parts, if the columns alone would leave half of the processors
    idle."""
    if not (problem.is_splittable and problem.columns.constant):
        return None
    # A block that widens its weights is bound by latency, so each processor needs several.
    width = 4 * _WIDENED_COLUMNS if problem.scales else _SPLIT_COLUMNS
    k_size, across = max(map(estimate, problem.k_sizes)), estimate(problem.columns) / width
    if k_size < _SHORTEST_SPLIT_K or 2 * across > device.processors:
        return None
    even = math.ceil(k_size * across / device.processors)
    return max(_SHORTEST_PART, power_of_two(even) // (1 if problem.scales else 2))


def complete(problem: Problem, device: Device, variant: str, options: Given) -> None:
    if problem.span > 1:
        _whole_rows(problem, options)
    elif problem.atom is None:
        _pointwise(problem, options)
    elif problem.threads:
        _stage(problem, problem.atom, problem.threads // device.lanes, options)
    elif problem.atom.reads_in_place:
        _warpgroups(problem, device, problem.atom, variant, options)
    else:
        _contraction(problem, device, problem.atom, variant, options)


def _warpgroups(problem: Problem, device: Device, atom: Atom, variant: str, options: Given) -> None:
    """Completes the options for wgmma. Two warpgroups alternate on the tensor cores, each while the
    other loads its left operand. With few rows, single warps spread over more processors, if they
    give the same bits."""
    finer = [a for a in problem.target.atoms if a.default and a.can_replace(atom)]
    if finer and variant != "wide" and not options.keys() - {"split"}:
        return _contraction(problem, device, finer[0], variant, options)
    (m, n, k), count = atom.shape, 8 if variant == "wide" else 4
    if variant != "wide":
        options.setdefault("max_rows", 4 * m * (1 if variant == "small" else 4))
    options.setdefault("atom", atom.name)
    tile = options.setdefault("tile", options.get("block", (count * m, n, k)))
    options.setdefault("block", tile)
    options.setdefault("warps", (max(4, math.gcd(tile[0] // m, 8)), 1))
    options.setdefault("stage", ("lhs", "rhs"))
    slot = len(problem.k_sizes) * sum(tile[:2]) * k * atom.dtypes[0].itemsize
    options.setdefault("stages", max(1, min(4, (device.shared_bytes - 2048) // slot)))
    options.setdefault("group", 8)


def task_threads(stages: Sequence[Problem], target: Target) -> int:
    """Returns a task's count of threads: one warp, unless there is enough work for several."""
    products = [stage for stage in stages if stage.atom]
    longest = max((stage.columns.constant or 0 for stage in stages), default=0)
    if not products and longest > LONGEST_ROW:  # few blocks at a time, so that rows stay in L2
        return target.lanes * _MOST_WARPS
    if products:
        largest = min(estimate(stage.rows * stage.columns) for stage in products)
    else:
        largest = max((estimate(s.batch * s.rows * s.columns) for s in stages), default=0)
    return target.lanes * (_WARPS if largest >= _SHARED_ELEMENTS else 1)


def _stage(problem: Problem, atom: Atom, count: int, options: Given) -> None:
    """Completes the options of a stage. Its tile is modest, to leave room for the task's
    buffers."""
    (m, n, k), sizes = atom.shape, (estimate(problem.rows), estimate(problem.columns))
    options.setdefault("atom", atom.name)
    needed = [-(-size // step) for size, step in zip(sizes, (m, n), strict=True)]
    splits = [(down, count // down) for down in range(1, count + 1) if count % down == 0]
    warps = options.setdefault(
        "warps",
        min(
            splits, key=lambda w: (-(-needed[0] // w[0]) * -(-needed[1] // w[1]), abs(w[0] - w[1]))
        ),
    )
    shares = [-(-atoms // ways) for atoms, ways in zip(needed, warps, strict=True)]
    down, across = (
        -(-share // -(-share // most)) for share, most in zip(shares, (2, 4), strict=True)
    )
    steps = -(-max(map(estimate, problem.k_sizes)) // k)
    k_size = k * (steps if steps * k <= 16 else max(2, 16 // k))
    tile = options.setdefault(
        "tile", options.get("block", (down * warps[0] * m, across * warps[1] * n, k_size))
    )
    block = options.setdefault("block", tile)
    # A single warp would read back just what it staged.
    options.setdefault("stage", _shareable(problem, block, count) if count > 1 else ())


def _shareable(problem: Problem, block: tuple[int, ...], warps: int) -> tuple[str, ...]:
    """Returns the operands that are worth staging, and large enough for each thread to copy a
    part."""
    return tuple(
        name
        for side, name in enumerate(("lhs", "rhs"))
        if not problem.local[side] and legality.shares_evenly(problem, side, block, warps)
    )


def _whole_rows(problem: Problem, options: Given) -> None:
    """Completes the options of a kernel that keeps rows in registers. They follow from the length
    alone, since they set the order of its sums."""
    length, lanes, warp = problem.span, problem.lanes, problem.target.lanes
    if length < warp * lanes:
        count = _WARPS
    else:
        count = min(power_of_two(math.ceil(length / (warp * lanes * _ROW_VECTORS))), _MOST_WARPS)
    vectors = math.prod(options.setdefault("warps", (1, count))) * warp * lanes
    if length < vectors and count == _WARPS:
        tile = vectors // power_of_two(length), power_of_two(length)
    else:
        tile = 1, multiple(2**24, math.lcm(vectors, legality.LARGEST_GROUP), length)
    options.setdefault("block", options.setdefault("tile", options.get("block", tile)))


def _pointwise(problem: Problem, options: Given) -> None:
    one_thread = problem.ordered and problem.columns == 1
    serial = problem.reduces_in_vectors or one_thread
    usual = 1 if one_thread else _WARPS
    count = problem.threads // problem.target.lanes if problem.threads else usual
    warps = options.setdefault("warps", (1, count))
    threads, lanes = math.prod(warps) * problem.target.lanes, problem.lanes
    if serial:
        tile = 1, 1
    elif problem.ordered:
        tile = 1, threads
    elif problem.transposes:  # a thread takes a square, to move words in both directions
        tile = threads // 2, 8 * lanes
    else:
        elements = threads * lanes * (2 if problem.work < 100 else 1)
        if problem.threads:  # a task's small stage should not work mostly on padding
            sizes = (power_of_two(estimate(size)) for size in (problem.rows, problem.columns))
            elements = min(elements, threads * power_of_two(-(-math.prod(sizes) // threads)))
        unknown = elements if problem.rows == 1 else 32 * lanes
        columns = math.gcd(elements, power_of_two(estimate(problem.columns, unknown)))
        tile = elements // columns, columns
    options.setdefault("block", options.setdefault("tile", options.get("block", tile)))


def _contraction(
    problem: Problem, device: Device, atom: Atom, variant: str, options: Given
) -> None:
    m, n, k = atom.shape
    options.setdefault("atom", atom.name)
    # From this many rows on, the largest tiles keep most processors busy.
    across = math.ceil(estimate(problem.columns) / (32 * n)) * estimate(problem.batch, 1)
    filled = 8 * m * math.ceil(0.6 * device.processors / across)
    length = options.get("split", 0)
    if variant == "small":
        options.setdefault("max_rows", 4 * m)
        is_apart = length and problem.is_splittable
        parts = math.ceil(max(map(estimate, problem.k_sizes)) / length) if is_apart else 1
        tile, warps = _narrow_tile(problem, device, atom, parts)
    else:
        most = options.setdefault("max_rows", filled) if variant == "medium" else None
        rows = estimate(
            problem.rows, max(_LARGE_ROWS, filled) if most is None else min(most, 8 * m)
        )
        tile, warps = _square_tile(problem, device, atom, rows, length)
    # Whole cache lines of K make the fewest barriers. Few rows need more in flight still, unless
    # one warp would then hold the addresses of several products' copies, and spill.
    is_deep = variant == "small" and (len(problem.k_sizes) == 1 or math.prod(warps) > 1)
    k_size, stages = (8 if is_deep else 4) * k, 6 if variant == "small" else 4
    if problem.scales and variant == "small":
        k_size, stages = _WIDENED_K // len(problem.k_sizes), 3
    least = problem.granule[1] if problem.scales else k
    k_size = max(
        least, min(power_of_two(k_size), power_of_two(max(map(estimate, problem.k_sizes))))
    )
    stages = options.get("stages", 1 if problem.converted or problem.gathered else stages)
    tile = (options.get("tile") or options.get("block") or tile)[:2]
    while k_size > least and stages * _slot(problem, atom, (*tile, k_size)) > device.shared_bytes:
        k_size //= 2
    tile = options.setdefault(
        "tile", options.get("block") or (*tile, math.gcd(k_size, problem.group or 0))
    )
    whole = math.lcm(tile[2], problem.group or 1)
    block = options.setdefault(
        "block", (*tile[:2], whole * max(1, k_size // whole) if problem.group else whole)
    )
    warps = max(warps[0], tile[0] // (4 * m)), max(warps[1], tile[1] // (8 * n))
    warps = options.setdefault("warps", tuple(map(math.gcd, warps, (tile[0] // m, tile[1] // n))))
    options.setdefault("stage", _shareable(problem, block, math.prod(warps)))
    fitting = device.shared_bytes // _slot(problem, atom, (*tile[:2], block[2]))
    steps = max(math.ceil(estimate(size) / block[2]) for size in problem.k_sizes)
    options.setdefault("stages", max(1, min(stages, fitting, steps + 1)) if options["stage"] else 1)
    wanted = problem.target.vector_bytes // problem.narrowest // legality.adjacent_columns(atom)
    options.setdefault("interleave", math.gcd(max(wanted, 1), tile[1] // n // warps[1]))
    options.setdefault("group", 1 if variant == "small" else 8)


def _slot(problem: Problem, atom: Atom, block: tuple[int, ...]) -> int:
    """Weights with no scales count at the atom's width, which leaves room for several blocks."""
    return legality.slot_bytes(replace(problem, packed=bool(problem.scales)), atom, block)


def _narrow_tile(
    problem: Problem, device: Device, atom: Atom, parts: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns a tile and its warps for few rows. Loading the weights is then the whole cost, so
    every processor must stream a share of them. All have as many warps, to share a launch."""
    atoms = estimate(problem.batch, 1) * math.ceil(estimate(problem.columns, 4096) / atom.shape[1])
    fills_gpu = parts * atoms / (2 * _WARPS) >= 0.9 * device.processors
    across = 2 * _WARPS if problem.scales or (fills_gpu and parts == 1) else _WARPS
    return (atom.shape[0], across * atom.shape[1]), (1, _WARPS)


def _square_tile(
    problem: Problem, device: Device, atom: Atom, rows: int, split: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    def time(tile: tuple[int, ...]) -> int:
        sizes = rows, estimate(problem.columns, 4096)
        blocks = math.prod(math.ceil(size / step) for size, step in zip(sizes, tile, strict=True))
        waves = math.ceil(estimate(problem.batch, 1) * blocks / device.processors)
        return waves * (math.prod(tile) + _LOAD_COST * sum(tile))

    tiles = [((a * atom.shape[0], b * atom.shape[1]), warps) for (a, b), warps in _TILES]
    fitting = [
        t
        for t in tiles
        if len(problem.k_sizes) * sum(t[0]) * (problem.group or 0) <= device.shared_bytes
        and legality.accumulator_registers(problem, *t, split)
        <= legality.free_registers(problem, t[1])
    ]
    return min(fitting or tiles[-1:], key=lambda candidate: time(candidate[0]))
