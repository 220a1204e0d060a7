"""Checks that a variant's options are legal. Later passes can carry out any that pass here."""

import math

from qcc.passes.analysis.problem import Problem
from qcc.support.errors import InvalidValue
from qcc.symbolic.schedule import OPERANDS, Options
from qcc.targets import Atom
from qcc.targets.target import Device

# A tile is unrolled in full, so these bound the time to compile it.
MAX_ATOMS = 1024
MAX_VECTORS = 512

LARGEST_GROUP = 128
"""A row that is reduced whole may also have groups, of a power of two up to this."""

SHALLOW_BLOCK = 16
"""A block with at most this much of K has few enough rows to be staged one panel at a time."""

_POINTWISE_OPTIONS = {"block", "tile", "warps", "group"}
_CPU_OPTIONS = {"epilogue", "overlap", "edges", "prefetch", "lookahead", "stationary", "stream"}
_GPU_OPTIONS = {"warps", "stages", "interleave", "split"}


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidValue(message)


def check_ranks(problem: Problem, *shapes: tuple[int, ...]) -> None:
    rank = 3 if problem.atom else 2
    for shape in shapes:
        require(len(shape) == rank, f"a block or a tile has {rank} sizes here, got {shape}")


def check(problem: Problem, variant: str, options: Options) -> None:
    block, tile, problem = options.block, options.tile, problem.using(options.atom)
    check_ranks(problem, block, tile)
    require(divides(tile, block), f"block {block} must be a multiple of tile {tile}")
    require(variant != "wide" or options.max_rows is None, "the wide variant has no max_rows")
    require(not problem.ordered or tile[0] == 1, "its rows run in order, so a tile has one")
    given = options.as_dict().keys()
    if not problem.atom and (extra := sorted(given - _POINTWISE_OPTIONS)):
        raise InvalidValue(f"{extra[0]} needs a contraction, and this kernel has none")
    device = problem.target.device
    if extra := sorted(given & (_CPU_OPTIONS if device else _GPU_OPTIONS)):
        raise InvalidValue(f"{extra[0]} is not an option on a {'GPU' if device else 'CPU'}")
    if problem.span > 1:
        _check_span(problem, options)
    if problem.atom:
        _check_contraction(problem, problem.atom, options)
    if device:
        _check_threads(problem, device, options)
    subtile = largest_subtile(options)
    vectors = (
        math.prod(subtile) // math.gcd(subtile[1], problem.lanes) // threads(problem, options.warps)
    )
    require(vectors <= MAX_VECTORS, f"a step of {subtile} takes more than {MAX_VECTORS} vectors")


def _check_span(problem: Problem, options: Options) -> None:
    span, why = problem.span, f"it reduces groups of {problem.span} columns, so"
    if problem.atom:
        fits = options.epilogue and options.block[1] % span == 0 and not options.overlap
        return require(fits, f"{why} it needs whole ones in a block, an epilogue, and no overlap")
    covers = problem.columns == span and options.tile[1] >= span
    require(covers or options.tile[1] % span == 0, f"{why} a tile must hold whole ones")
    require(options.tile[1] % math.gcd(span, LARGEST_GROUP) == 0, f"{why} a tile must be aligned")


def largest_subtile(options: Options) -> tuple[int, ...]:
    """Returns the shape of the largest subtile that the epilogue computes at once."""
    return max(options.epilogue or options.tile[:2], options.overlapped_subtile, key=math.prod)


def threads(problem: Problem, warps: tuple[int, ...]) -> int:
    return problem.target.lanes * math.prod(warps)


def adjacent_columns(atom: Atom) -> int:
    """Returns how many adjacent columns of an atom's accumulator one thread holds."""
    first = atom.layouts[2].element[:1]
    return first[0].size if first and first[0].axis == 1 == first[0].stride else 1


def accumulator_registers(
    problem: Problem, tile: tuple[int, ...], warps: tuple[int, ...], split: int
) -> int:
    atom = problem.atom
    whole_tile_promoted = atom and atom.promoted and atom.reads_in_place
    tiles = len(problem.k_sizes) + bool(problem.group or whole_tile_promoted) + bool(split)
    # Without a tensor core, the operands take as many registers again.
    words = atom.dtypes[2].itemsize // 4 * (1 if atom.intrinsic else 2) if atom else 1
    return words * tiles * tile[0] * tile[1] // threads(problem, warps)


def free_registers(problem: Problem, warps: tuple[int, ...]) -> int:
    """Returns the registers that a GPU thread has for accumulators, beside operands and
    addresses."""
    shared = problem.target.device.registers if problem.target.device else 0
    return min(problem.target.registers, shared // threads(problem, warps)) * 5 // 8


def _check_threads(problem: Problem, device: Device, options: Options) -> None:
    tile, warps, count = options.tile, options.warps, threads(problem, options.warps)
    require(count <= device.max_threads, f"warps {warps} exceed {device.max_threads} threads")
    require(
        problem.threads in (None, count), f"its task has {problem.threads} threads, not {count}"
    )
    if not (atom := problem.atom):
        even = math.prod(tile) % count == 0 or tile == (1, 1)
        return require(even, f"{count} threads cannot share tile {tile}")
    if atom.reads_in_place:
        _check_warpgroups(problem, atom, options)
    share = atom.shape[0] * warps[0], atom.shape[1] * warps[1] * options.interleave
    require(
        divides(share, tile), f"with these warps and interleave, a tile is a multiple of {share}"
    )
    if options.split:
        _check_split(problem, atom, options)
    used = accumulator_registers(problem, tile, warps, options.split)
    free = free_registers(problem, warps)
    require(
        used <= free,
        f"tile {tile} needs {used} registers a thread for its accumulators; {free} are free, "
        "so take a smaller tile or atom",
    )
    require(options.stage or options.stages == 1, "stages needs an operand in stage")
    copied = not (problem.threads or problem.converted or problem.gathered)
    require(copied or options.stages == 1, "stages needs operands that are copied as they are")
    for side, name in enumerate(OPERANDS):
        block = *tile[:2], options.block[2]
        even = name not in options.stage or shares_evenly(problem, side, block, math.prod(warps))
        require(even, f"{count} threads cannot share a block of {name} in whole words")


def _check_split(problem: Problem, atom: Atom, options: Options) -> None:
    require(
        problem.is_splittable or problem.part,
        "split needs a graph's product, whose K is static, or a float sum that may be long",
    )
    require(not atom.reads_in_place, f"{atom.name} takes no split")
    require(
        options.split % options.block[2] == 0, f"split must be a multiple of {options.block[2]}"
    )


def _check_warpgroups(problem: Problem, atom: Atom, options: Options) -> None:
    plain = not (problem.widened or problem.converted or problem.threads)
    require(
        plain and (problem.group or atom.shape[2]) == atom.shape[2],
        f"{atom.name} needs a graph's weights as they are stored, with no groups or with groups "
        f"of {atom.shape[2]}",
    )
    stacked = options.warps[0] % 4 == 0 and options.warps[1] == options.interleave == 1
    require(stacked, f"{atom.name} needs warps such as (4, 1) or (8, 1), and no interleave")
    whole = "rhs" in options.stage and options.block[2] == atom.shape[2]
    require(whole, f"{atom.name} needs rhs in stage, and a block whose K is {atom.shape[2]}")


def shares_evenly(problem: Problem, side: int, block: tuple[int, ...], warps: int) -> bool:
    assert problem.atom is not None
    item = problem.weight_bytes if side and problem.packed else problem.atom.dtypes[side].itemsize
    return block[side] * block[2] * item % (max(4, item) * warps * problem.target.lanes) == 0


def divides(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    return not any(b % a for a, b in zip(small, large, strict=False))


def _check_contraction(problem: Problem, atom: Atom, options: Options) -> None:
    block, tile = options.block, options.tile
    require(divides(atom.shape, tile), f"tile {tile} must be a multiple of the atom, {atom.shape}")
    require(block[2] % (problem.group or 1) == 0, f"a block holds whole groups, of {problem.group}")
    in_place = not (problem.packed or problem.group or options.stage)
    require(in_place or not atom.base, f"{atom.name} takes no packed weights, groups or stage")
    atoms = math.prod(tile) // math.prod(atom.shape) // math.prod(options.warps)
    if options.edges == "shrink":
        require(options.epilogue, 'edges "shrink" needs an epilogue size')
        atoms = atoms * (tile[0] // atom.shape[0] + 1) // 2
    require(atoms <= MAX_ATOMS, f"tile {tile} unrolls into more than {MAX_ATOMS} atoms")
    if options.epilogue:
        require(divides(options.epilogue, tile), f"epilogue must divide tile {tile}")
    else:
        require(block[0] == tile[0], "with no epilogue size, a block has the rows of one tile")
        require(options.stationary == "rhs", 'stationary "lhs" needs an epilogue size')
    if options.overlap:
        require(
            options.epilogue and not problem.group, "overlap needs an epilogue size, and no groups"
        )
        subtile = options.overlapped_subtile
        require(
            divides(subtile, tile) and math.prod(subtile) == options.overlap,
            f"overlap must divide the columns of tile {tile}, or be whole rows that divide it",
        )
    used, local = scratch_bytes(problem, atom, options), problem.target.local_memory
    need = f"block {block} needs {used} bytes of {local.name}"
    require(used <= local.limit, f"{need}, and the limit is {local.limit}")


def stages_whole_block(problem: Problem, options: Options, side: int) -> bool:
    """Whether a staged operand is copied for the whole block at once, and not a tile at a time.
    The moving operand must be. A row-major right operand is too, so that it is read in long runs,
    unless the block's K is short."""
    if options.epilogue is None:
        return False
    long_rows = side == 1 and problem.row_major and options.block[2] > SHALLOW_BLOCK
    return OPERANDS[side] != options.stationary or long_rows


def slot_bytes(problem: Problem, atom: Atom, block: tuple[int, ...]) -> int:
    """Returns the shared memory in which a GPU stages one block of K, of every operand."""
    rows, columns, k_size = block
    rhs = atom.dtypes[1].itemsize
    rhs = min(rhs, problem.weight_bytes) if problem.packed else rhs
    scales = sum(item * math.ceil(k_size / length) for item, length in problem.scales)
    each = (rows * problem.lhs_bytes + columns * rhs) * k_size + columns * scales
    return len(problem.k_sizes) * math.ceil(each)


def scratch_bytes(problem: Problem, atom: Atom, options: Options) -> int:
    if problem.target.async_copies:
        staged = (
            options.tile[side] * (name in options.stage) for side, name in enumerate(OPERANDS)
        )
        return options.stages * slot_bytes(problem, atom, (*staged, options.block[2]))
    lhs, rhs, acc = (dtype.itemsize for dtype in atom.dtypes)
    staged = sum(
        item * (options.block if stages_whole_block(problem, options, side) else options.tile)[side]
        for side, item in enumerate((lhs, rhs))
        if OPERANDS[side] in options.stage
    )
    rows, columns, k_size = options.block
    spilled = rows * columns * acc if options.epilogue else 0
    return len(problem.k_sizes) * math.ceil(staged * k_size * options.stages + spilled)
