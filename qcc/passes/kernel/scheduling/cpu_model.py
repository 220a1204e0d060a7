"""Chooses the options that a schedule leaves out, for a CPU.

The registers and the caches limit the candidates for a register tile, a cache block and an
overlapped epilogue, and `analysis/cycles.py` predicts the time of each. A choice may depend on
earlier ones, whether those came from the user or from here.
"""

import math
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, TypeVar

from qcc.passes.analysis import cycles
from qcc.passes.analysis.agreement import TINY
from qcc.passes.analysis.legality import divides
from qcc.passes.analysis.problem import (
    FEW_ROWS,
    PACED_TILES,
    Given,
    Problem,
    capacity,
    estimate,
    multiple,
    power_of_two,
)
from qcc.passes.kernel.scheduling import matrix_model
from qcc.symbolic.expr import Expr, total
from qcc.symbolic.schedule import Options
from qcc.targets import Atom

T = TypeVar("T")
Block = tuple[int, int, int]

_CYCLES_PER_WORKER = 12_000
"""Handing work to another thread costs about a microsecond, so each must get several microseconds
of it."""

_CYCLES_TO_MOVE = 4
"""To read a vector and write one, beyond L1."""

_VECTORS_IN_FLIGHT = 4
"""This many independent vectors in one step of pointwise code cover the latency of its chains."""

_PLAIN_WORK = 12
"""Up to this many instructions for a vector, a longer step still fits in the registers."""
_MAX_TILE_ROWS = 8
_GROUPED_ROWS = 6
_LONG_GROUP_STEPS = 128
"""After so many steps, running totals may as well be reloaded."""
_UNROLL = 2
_ACCURACY = 0.02
"""Predictions that differ by less are a tie, which the earlier, plainer candidate wins."""
_PREFETCH_BYTES = 6144
_TASK_ELEMENTS = 16384
_TASK_WORK = 2**18
_TASK_COLUMNS = 64
_STAGED_COLUMNS = 512
_FEWEST_STREAMED_ROWS = 512
_MOST_ROWS, _MOST_STAGING_ROWS = 1024, 384
"""The rows of a task, which must leave tasks enough for all threads."""


def complete(problem: Problem, variant: str, options: Given) -> None:
    if problem.atom is None:
        _pointwise(problem, options)
    elif along_k := _atom_along_k(problem, problem.atom, variant, options):
        _dot_products(problem.using(along_k.name), along_k, variant, options)
    elif _is_tiny(problem, problem.atom):
        _tiny_contraction(problem, problem.atom, options)
    else:
        _variant(problem, problem.atom, variant, options)


def _fastest(candidates: Iterable[T], time: Callable[[T], float]) -> T:
    times = {candidate: time(candidate) for candidate in candidates}
    least = min(times.values())
    return next(candidate for candidate, own in times.items() if own <= least * (1 + _ACCURACY))


def _time(problem: Problem, options: Given, **changes: Any) -> float:
    return cycles.predict(problem, Options(**options | changes)).cycles


def _atom_along_k(problem: Problem, atom: Atom, variant: str, options: Given) -> Atom | None:
    """Returns the atom whose lanes lie along K, if the variant should use it. It needs no packing,
    and packing run-time weights takes longer than multiplying a few rows, or one column."""
    along_k = [a for a in problem.target.atoms if a.base and a.can_replace(atom)]
    if options.keys() & {"atom", "tile", "block", "stage", "epilogue"}:
        return next((a for a in along_k if a.name == options.get("atom")), None)
    plain = not (problem.packed or problem.group or problem.converted or problem.threads)
    few = problem.columns == 1 or (variant == "small" and not problem.row_major)
    if not (along_k and plain and few):
        return None
    step, masks = along_k[0].shape[2], problem.target.smallest_masked == 1
    suits = all(
        estimate(d) >= 2 * step and (masks or d.divisor % step == 0) for d in problem.k_sizes
    )
    return along_k[0] if suits else None


def _dot_products(problem: Problem, atom: Atom, variant: str, options: Given) -> None:
    """Completes the options for an atom along K, which reads a few rows of each operand from end to
    end."""
    k_size, across = max(map(estimate, problem.k_sizes)), min(4, estimate(problem.columns))
    down = min(4, (problem.target.registers - 2 - atom.scratch_registers) // across - 1)
    best = dividing((down, across, atom.shape[2]), atom.shape, options.get("block"))
    tile = options.setdefault("tile", best)
    options.setdefault("atom", atom.name)
    spills = options.setdefault("epilogue", (1, tile[1])) is not None
    options.setdefault("edges", "shrink" if spills and across > 1 else "mask")
    if variant != "wide":  # each result needs a horizontal sum, which a long K amortizes
        options.setdefault("max_rows", down * max(2, min(k_size // 512, 6)))
    rows = multiple(24 * spills, tile[0])
    step = math.lcm(tile[1], problem.span)
    columns = multiple(_TASK_COLUMNS, step, estimate(problem.columns))
    options.setdefault("block", (rows, columns, multiple(2**24, tile[2], max(k_size, 8192))))


def _variant(problem: Problem, atom: Atom, variant: str, options: Given) -> None:
    """Completes one variant. With few rows, an atom of one row wastes less, but it must read the
    panels that were packed for the larger atom."""
    others = [
        a for a in problem.target.atoms if a.default and a.shape[0] == 1 and a.can_replace(atom)
    ]
    if (
        atom.shape[0] > 1
        and others
        and variant == "small"
        and not matrix_model.suits_few_rows(problem, atom)
        and not options.keys() & {"atom", "tile", "block"}
    ):
        columns = _register_tile(problem, atom)[1]
        rows = min(FEW_ROWS, atom.shape[0] - 1)
        options |= {"atom": others[0].name, "tile": (rows, columns, problem.granule[1])}
        options.setdefault("max_rows", matrix_model.most_vector_rows(problem, atom) or rows)
    problem = problem.using(options.get("atom"))
    _contraction(problem, problem.atom or atom, variant, options)


def workers(stages: Iterable[tuple[Problem, Expr]]) -> Expr:
    """Returns how many threads some kernels are worth, given how often each runs."""
    return total(work(problem) * count for problem, count in stages) // (64 * _CYCLES_PER_WORKER)


def work(problem: Problem) -> Expr:
    """Returns a kernel's time, in 64ths of a cycle. It is cruder than `cycles.predict`, so that a
    call can compute it from its sizes."""
    lanes = problem.lanes
    moving = 0 if problem.atom or problem.threads else _CYCLES_TO_MOVE * 64 // lanes
    each = Expr.of(max(1 + 64 * problem.work // (2 * lanes), moving))  # for 64 elements
    rows = capacity(problem.rows)
    if atom := problem.atom:
        each += total(map(capacity, problem.k_sizes)) * math.ceil(
            64 * atom.cycles / math.prod(atom.shape)
        )
        rows += 2  # fetching the right operand costs as much as a few rows do
    return problem.batch * rows * capacity(problem.columns) * each


def dividing(sizes: tuple[int, ...], steps: tuple[int, ...], block: Any) -> tuple[int, ...]:
    """Returns the largest tile, of whole steps and within `sizes`, that divides the user's
    block."""
    if block is None:
        return sizes
    return tuple(
        max((s for s in range(step, size + 1, step) if whole % s == 0), default=step)
        for size, step, whole in zip(sizes, steps, block, strict=True)
    )


def _pointwise(problem: Problem, options: Given) -> None:
    lanes = problem.lanes
    columns = estimate(problem.columns, unknown=2**30)
    step = lanes * _VECTORS_IN_FLIGHT
    if problem.only_extremes and problem.work <= _PLAIN_WORK and columns >= 64 * step:
        # Each step waits for the partial results that the last one stored.
        step *= 4 if problem.work <= _VECTORS_IN_FLIGHT else 2
    if problem.reduces_columns and problem.target.registers >= 32 and columns >= 8 * step:
        step *= 2  # each step is in another row, where it should use a long run of lines
    best = 1, 1 if problem.reduces_in_vectors else min(step, power_of_two(columns))
    if (
        problem.transposes and not problem.reduces_in_vectors
    ):  # a square that is transposed in registers
        best = min(16 // problem.widest, power_of_two(estimate(problem.rows))), min(lanes, best[1])
    elif (
        problem.threads and not problem.reduces_in_vectors and best[1] < step
    ):  # short rows, several at once
        best = min(step // max(best[1], lanes), power_of_two(estimate(problem.rows))), best[1]
    if problem.span > 1:
        best = min(_groups_at_once(problem), power_of_two(estimate(problem.rows))), problem.span
    elements = min(_TASK_ELEMENTS, _TASK_WORK // problem.work)
    tile = options.setdefault("tile", dividing(best, (1, 1), options.get("block")))
    width = multiple(elements, tile[1], columns + step)
    height = multiple(elements // min(width, estimate(problem.columns)), tile[0])
    if problem.ordered:  # only columns can be shared among tasks
        height, width = 1, min(width, multiple(_STAGED_COLUMNS, tile[1]))
    if problem.transposes:  # a square uses whole cache lines in both directions
        height, width = (multiple(problem.target.caches.line, size) for size in tile)
    options.setdefault("block", (height, width))


def _groups_at_once(problem: Problem) -> int:
    """Returns how many groups to reduce in one step. They share its shuffles, and hide its long
    chain of latencies, while their elements fit in the registers."""
    return max(1, problem.target.registers // 2 * problem.lanes // problem.span)


def _is_tiny(problem: Problem, atom: Atom) -> bool:
    """Whether the kernel is a stage whose whole K can be unrolled, on operands read in place."""
    short_k = all(estimate(k_size) <= TINY for k_size in problem.k_sizes)
    in_place = atom.shape[2] == 1 and (problem.packed or problem.row_major)
    in_place = in_place and problem.granule == atom.shape[1:]
    static = None not in (problem.rows.constant, problem.columns.constant)
    return problem.threads is not None and short_k and in_place and static


def _tiny_contraction(problem: Problem, atom: Atom, options: Given) -> None:
    """Completes the options of a tiny stage, whose accumulators stay in registers. The tile is the
    one with the least work, partial tiles included."""
    rows, vectors = estimate(problem.rows), -(-estimate(problem.columns) // atom.shape[1])
    k_size, (loads, others) = max(map(estimate, problem.k_sizes)), problem.prologue

    def step(down: int, across: int) -> float:
        # The caller's arrays are seldom aligned, and a vector across two lines is two loads.
        fetching = down + across * loads * (1 if problem.local[1] else 2)
        return cycles.step_cycles(
            problem.target.core, atom, down * across, fetching, across * others
        )

    def versions(tile: tuple[int, int]) -> int:
        """Partial tiles are code of their own."""
        return math.prod(map(len, map(cycles.tile_sizes, (rows, vectors), tile)))

    def cost(tile: tuple[int, int]) -> float:
        heights, widths = map(cycles.tile_sizes, (rows, vectors), tile)
        steps = sum(m * n * step(h, w) for h, m in heights for w, n in widths)
        return steps * (1 + _ACCURACY * versions(tile))

    free = problem.target.registers - 1 - atom.scratch_registers

    def fits(down: int, across: int) -> bool:
        """Whether the registers hold all accumulators, and a step's or the epilogue's
        temporaries."""
        temporaries = max(across + others, min(problem.work, free) // 4)
        return down * across * len(problem.k_sizes) + temporaries <= free or down == across == 1

    tiles = product(range(1, min(rows, TINY) + 1), range(1, min(vectors, 4) + 1))
    fitting = sorted((tile for tile in tiles if fits(*tile)), key=cost)
    down, across = _fastest(sorted(fitting, key=versions), cost)
    best = dividing((down, across * atom.shape[1], k_size), atom.shape, options.get("block"))
    tile = options.setdefault("tile", best)
    options.setdefault("atom", atom.name)
    options.setdefault("block", (*tile[:2], multiple(2**24, tile[2], k_size)))
    options.setdefault("lookahead", 1)


def _contraction(problem: Problem, atom: Atom, variant: str, options: Given) -> None:
    small = variant == "small" and not matrix_model.suits_few_rows(problem, atom)
    options.setdefault("atom", atom.name)
    steps = atom.shape[0], *problem.granule
    tile = dividing(_register_tile(problem, atom), steps, options.get("block"))
    if "block" in options and not divides(tile, options["block"]):  # the weights stay in bytes
        tile = dividing(tile, atom.shape, options["block"])
    tile = options.setdefault("tile", tile)
    # Staging pays once enough rows share the converted block.
    nearby = small or problem.local[1]
    is_laid_out = problem.in_fragments or (problem.row_major and atom.shape[2] == 1)
    in_place = problem.packed or (nearby and is_laid_out)
    converts = not in_place or (problem.widened and not small)
    # A fragment of several rows is loaded in one piece, from a copy in its own order.
    gathers = problem.gathered or (atom.shape[0] > 1 and not problem.lhs_packed)
    options.setdefault(
        "stage",
        ("lhs",) * gathers + ("rhs",) * bool(converts or (problem.widened and atom.registers)),
    )
    lanes = problem.lanes
    most = lanes * _VECTORS_IN_FLIGHT
    width = tile[1] if tile[1] <= most else math.gcd(tile[1], most)
    height = 1 if small else math.gcd(tile[0], most // width)
    if problem.span > 1 and not small:
        most = _groups_at_once(problem) * problem.span // max(width, problem.span)
        height = dividing((max(most, 1),), (1,), tile[:1])[0]
    spills = options.setdefault("epilogue", (height, width)) is not None
    options.setdefault("edges", "shrink" if spills else "mask")
    if spills and not small and atom.registers and not problem.row_major:
        matrix_model.complete(problem, atom, tile, options)
    blocks = _cache_blocks(problem, atom, tile, small)
    block = blocks[0] if small else _fastest(blocks, lambda b: _time(problem, options, block=b))
    if spills and not small and _can_overlap(problem, atom, tile):
        plan, widths = {"block": block} | options, (0, math.gcd(tile[1], lanes))
        options.setdefault("overlap", _fastest(widths, lambda n: _time(problem, plan, overlap=n)))
    if variant != "wide" and not small:
        options.setdefault("max_rows", block[0] if variant == "medium" else atom.shape[0])
    if small:
        # Each tile of rows would convert the weights again, or fetch them from far apart.
        converts_floats = in_place and problem.prologue[1] > 1 and not problem.group
        one_row_tile = problem.row_major or converts_floats
        rows = options.setdefault("max_rows", tile[0] * (1 if one_row_tile else PACED_TILES))
        block = multiple(block[0], tile[0], rows), *block[1:]
    may_be_few = problem.rows.variables and problem.rows.divisor == 1 and atom.shape[0] == 1
    if problem.packed and not options["stage"] and (small or (may_be_few and problem.group)):
        distance = _PREFETCH_BYTES / problem.weight_bytes / tile[1]
        options.setdefault("prefetch", max(1, int(distance)))
    # A step's share of the next block is largest when the block has the fewest tiles of rows.
    lines = tile[1] * tile[2] * problem.weight_bytes / problem.target.caches.line
    options.setdefault("lookahead", min(math.ceil(lines / (3 if small else 4)), 8))
    block = block[0], multiple(2**24, math.lcm(tile[1], problem.span), block[1]), block[2]
    options.setdefault("block", block if spills else (tile[0], *block[1:]))


def _can_overlap(problem: Problem, atom: Atom, tile: tuple[int, ...]) -> bool:
    """Whether an epilogue finds free units and registers between the K steps. Each of its vectors
    needs two turns of the K loop to stand between, and its instructions wait for each other, so
    they take a cycle each."""
    roomy = problem.target.registers >= 32 and atom.shape[0] == 1 and not atom.scratch_registers
    plain = problem.packed and not (problem.group or problem.widened or problem.threads)
    plain = plain and problem.span == 1
    k_size, vectors = estimate(problem.k_sizes[-1]), tile[0] * tile[1] // problem.lanes
    long = k_size >= 2 * vectors * tile[2] and k_size / atom.shape[2] * atom.cycles >= problem.work
    return problem.target.spare_units and roomy and plain and atom.shape[2] > 1 and long


def _register_tile(problem: Problem, atom: Atom) -> tuple[int, int, int]:
    """Returns the tile that fills the registers, and whose K steps are quickest over all panels.
    Both variants read the same panels, so the count of rows has no say."""
    (m, n, _), core = atom.shape, problem.target.core
    registers = atom.registers or problem.target.registers
    free = registers - 1 - atom.scratch_registers  # one holds the left operand
    fewest, k = problem.granule[0] // n, problem.granule[1]
    roomy, unrolled = free >= 4 * _GROUPED_ROWS, math.lcm(k, 8 * atom.shape[2])
    is_short = problem.group and problem.group < _LONG_GROUP_STEPS * atom.shape[2]
    if problem.group and (atom.chain > 1 or (is_short and roomy and not atom.scratch_registers)):
        # The running totals need registers too.
        return (_GROUPED_ROWS if roomy else 4) * m, 2 * n, math.gcd(problem.group, unrolled)
    vectors = -(-estimate(problem.columns) // n)
    is_padded = problem.packed and m == 1 and problem.columns.constant

    def filling(widths: Iterable[int]) -> list[tuple[int, int]]:
        return [(min(free // a - 1, _MAX_TILE_ROWS), a) for a in widths if free // a > 1]

    def time(tile: tuple[int, int]) -> float:
        """Of one row."""
        wastes = is_padded and not (tile[1] == 2 and cycles.narrows_last_panel(problem, 2 * n))
        panels = -(-vectors // tile[1]) if wastes else vectors / tile[1]
        return panels * cycles.step_cycles(core, atom, math.prod(tile), sum(tile)) / tile[0]

    usual = filling(a for a in (1, 2, 4, 8) if fewest <= a <= max(fewest, power_of_two(vectors)))
    best = min(usual, key=lambda tile: sum(tile) / math.prod(tile), default=(1, fewest))
    # A narrower tile loads more for each atom, but may waste less in the last panel.
    others = filling(range(fewest, best[1], fewest)[::-1]) if is_padded else []
    down, across = _fastest([best, *others], time)
    # Unrolled, LLVM overlaps the steps, and has no register left for a second product.
    steps = atom.chain if atom.scratch_registers or m > 1 else _UNROLL
    return down * m, across * n, math.lcm(k, steps * atom.shape[2])


def _depth(problem: Problem, most: int, step: int) -> int:
    """Returns the K of the fewest equal blocks that have about `most` or less. Those of a long sum
    make up one of its parts."""
    k_size = problem.part or max(map(estimate, problem.k_sizes))
    blocks = math.ceil(k_size / max(most, step))
    return multiple(2**24, step, math.ceil(k_size / blocks))


def _cache_blocks(problem: Problem, atom: Atom, tile: tuple[int, ...], small: bool) -> list[Block]:
    """Returns the candidates. Their rows of the left operand stay in L2 if they can, while panels
    of the right one pass through L2 or L1."""
    if problem.row_major and not problem.local[1]:
        return _row_major_blocks(problem, atom, tile, small)
    caches, k_size = problem.target.caches, max(map(estimate, problem.k_sizes))
    resident = min(caches.l2 // 2 // (k_size * atom.dtypes[0].itemsize), _MOST_ROWS)
    heights = [
        multiple(max(resident, n * tile[0]), tile[0], estimate(problem.rows)) for n in (16, 32, 64)
    ]
    sizes = [caches.l2 // 4, caches.l1]
    if problem.widened and atom.shape[2] == 1 and not small:  # each task converts its panels again
        heights, sizes = heights[1:], sizes[::-1]
    depths = [
        _panel_depth(problem, tile, size // (tile[1] * atom.dtypes[1].itemsize)) for size in sizes
    ]
    return [_with_width(problem, atom, tile, small, *pair) for pair in product(heights, depths)]


def _panel_depth(problem: Problem, tile: tuple[int, ...], most: int) -> int:
    step = math.lcm(tile[2], problem.group or 16)
    if math.lcm(step, problem.run) <= most:  # so that no step needs a division
        step = math.lcm(step, problem.run)
    elif parts := [k for k in range(step, most + 1, step) if problem.run % k == 0]:
        step = most = parts[-1]
    return _depth(problem, most, step)


def _with_width(
    problem: Problem, atom: Atom, tile: tuple[int, ...], small: bool, rows: int, depth: int
) -> Block:
    columns, is_split = estimate(problem.columns), depth < max(map(estimate, problem.k_sizes))
    # With K in blocks, only a block of one panel reads packed weights in their order.
    width = tile[1] if is_split and problem.packed else multiple(_TASK_COLUMNS, tile[1], columns)
    if not small and _has_resident_weights(problem):
        # The results are most of the traffic, and whole rows of them are one stream.
        width = multiple(2**24, tile[1], columns)
        rows = min(
            rows, multiple(problem.target.caches.l2 // 8 // (width * problem.widest), tile[0])
        )
    if atom.shape[0] > 1 or problem.gathered:  # its staged rows must serve many columns
        width = multiple(min(_STAGED_COLUMNS, columns / 2), tile[1])
    return rows, width, depth


def _row_major_blocks(
    problem: Problem, atom: Atom, tile: tuple[int, ...], small: bool
) -> list[Block]:
    """A panel of run-time weights takes a cache line from each of thousands of rows. A wider block
    reads longer runs, which matters most if reading is all the cost, and a deeper one spills
    less."""
    l2, k_size = problem.target.caches.l2, max(map(estimate, problem.k_sizes))
    step, item = math.lcm(tile[2], problem.group or 8), atom.dtypes[1].itemsize
    rows = multiple(_MOST_STAGING_ROWS, tile[0], estimate(problem.rows))
    most = estimate(problem.columns) / (1 if problem.threads else 2)
    if small:
        return [(rows, multiple(min(4096, most), tile[1]), multiple(8, step, k_size))]
    widths = [multiple(min(l2 // share, most), tile[1]) for share in (4096, 8192)]
    shapes = [(widths[0], multiple(1024 // item, step, k_size))]
    if not (problem.threads or atom.registers):  # tiles' operands and spill already fill L2
        shapes += [(w, _depth(problem, l2 // 2 // (w * item), step)) for w in widths]
    return [(rows, *shape) for shape in shapes]


def _has_resident_weights(problem: Problem) -> bool:
    """Whether all the weights stay in L2, and there are rows enough to share among the threads."""
    size = sum(map(estimate, problem.k_sizes)) * estimate(problem.columns) * problem.weight_bytes
    many = problem.rows.divisor >= _FEWEST_STREAMED_ROWS
    return problem.packed and many and size <= problem.target.caches.l2 // 4
