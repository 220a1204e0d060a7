"""When a variant's options are legal. What passes these checks, the later passes can carry out."""

import math

from qcc.core.errors import InvalidValue
from qcc.core.schedule import Options
from qcc.passes.problem import Problem
from qcc.targets import Atom

# A tile is unrolled in full, so these bound the time to compile it.
MAX_ATOMS = 1024
MAX_VECTORS = 512
MAX_SCRATCH_BYTES = 2**26

_POINTWISE_OPTIONS = {"block", "tile", "warps", "group"}


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidValue(message)


def check(problem: Problem, variant: str, options: Options) -> None:
    block, tile, rank = options.block, options.tile, 3 if problem.atom else 2
    require(len(block) == len(tile) == rank, f"block and tile must have {rank} sizes")
    require(_divides(tile, block), f"block {block} must be a multiple of tile {tile}")
    require(variant == "small" or options.max_rows is None, "only the small variant has max_rows")
    if problem.atom:
        _check_contraction(problem, problem.atom, options)
    elif extra := sorted(options.as_dict().keys() - _POINTWISE_OPTIONS):
        raise InvalidValue(f"{extra[0]} needs a contraction, and this kernel has none")
    require(options.warps == (1, 1), "a CPU has no warps")
    require(options.stages == 1, "more than one stage needs asynchronous copies")
    lanes = problem.target.vector_bytes // problem.widest
    piece = options.epilogue or tile[:2]
    vectors = math.prod(piece) // math.gcd(piece[1], lanes)
    require(vectors <= MAX_VECTORS, f"a step of {piece} takes more than {MAX_VECTORS} vectors")


def _divides(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    return not any(b % a for a, b in zip(small, large, strict=False))


def _check_contraction(problem: Problem, atom: Atom, options: Options) -> None:
    block, tile = options.block, options.tile
    require(options.atom in (None, atom.name), f"the kernel was legalized for {atom.name}")
    require(_divides(atom.shape, tile), f"tile {tile} must be a multiple of the atom, {atom.shape}")
    atoms = math.prod(tile) // math.prod(atom.shape) // math.prod(options.warps)
    if options.edges == "shrink":
        require(options.epilogue, 'edges "shrink" needs an epilogue size')
        atoms = atoms * (tile[0] // atom.shape[0] + 1) // 2
    require(atoms <= MAX_ATOMS, f"tile {tile} unrolls into more than {MAX_ATOMS} atoms")
    if options.epilogue:
        require(_divides(options.epilogue, tile), f"epilogue must divide tile {tile}")
    else:
        require(block[0] == tile[0], "with no epilogue size, a block has the rows of one tile")
    used = scratch_bytes(problem, atom, options)
    require(used <= MAX_SCRATCH_BYTES, f"block {block} needs {used} bytes of scratch; too many")


def scratch_bytes(problem: Problem, atom: Atom, options: Options) -> int:
    lhs, rhs, acc = (dtype.itemsize for dtype in atom.dtypes)
    rows, columns, depth = options.block[0], options.tile[1], options.block[2]
    staged = rows * lhs * ("lhs" in options.stage) + columns * rhs * ("rhs" in options.stage)
    sums = rows * columns * acc if options.epilogue else 0
    return len(problem.depths) * (staged * depth * options.stages + sums)
