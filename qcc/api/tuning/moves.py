"""Lists the schedules one change away from a given one. The compiler refuses illegal ones."""

from collections.abc import Iterator
from typing import Any

from qcc.symbolic.schedule import OPERANDS, Options
from qcc.targets import Target

Change = dict[str, Any]
"""A change maps options to new values. None leaves an option to the cost model."""


def moves(options: Options, target: Target) -> Iterator[Change]:
    yield from _tiles(options, target)
    current = target.atom(options.atom or "")
    for atom in (a for a in target.atoms if a != current and a.dtypes == current.dtypes):
        yield dict.fromkeys(options.as_dict().keys() - {"max_rows"}) | {"atom": atom.name}
    yield from _on_gpu(options) if target.is_gpu else _on_cpu(options)


def _with_size(sizes: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return *sizes[:axis], size, *sizes[axis + 1 :]


def _tiles(options: Options, target: Target) -> Iterator[Change]:
    rows, columns, k_size = tile = options.tile
    step = target.atom(options.atom or "").shape[0]
    tiles = [_with_size(tile, a, size) for a in range(3) for size in (tile[a] // 2, tile[a] * 2)]
    tiles += [(rows * 2, columns // 2, k_size), (rows // 2, columns * 2, k_size)]
    tiles += [(rows + step, columns, k_size), (rows - step, columns, k_size)] * (not target.is_gpu)
    dependent = dict.fromkeys(("block", "epilogue", "overlap", "warps", "interleave", "stages"))
    yield from (dependent | {"tile": other} for other in tiles if min(other) > 0)


def _on_cpu(options: Options) -> Iterator[Change]:
    for axis, (size, step) in enumerate(zip(options.block, options.tile, strict=True)):
        for count in {size // step // 4, size // step // 2, size // step * 2, size // step * 4} - {
            0
        }:
            yield {"tile": options.tile, "block": _with_size(options.block, axis, count * step)}
    yield from ({"prefetch": n} for n in {0, 16, 32, 64, 128} - {options.prefetch})
    yield from ({"lookahead": n} for n in {0, 1, 2, 4} - {options.lookahead})
    for side in OPERANDS:
        yield {"stage": sorted(set(options.stage) ^ {side})}
    swapped = OPERANDS[options.stationary == "lhs"]
    yield {"stationary": swapped, "stream": None, "block": None}
    if options.stream:
        yield {"stream": ()}
    if subtile := options.epilogue:
        for other in (
            (subtile[0] * 2, subtile[1]),
            (subtile[0] * 3, subtile[1]),
            (subtile[0], subtile[1] // 2),
        ):
            yield {"tile": options.tile, "epilogue": other}
        for columns in {0, subtile[1] // 4, subtile[1] // 2} - {options.overlap}:
            yield {"tile": options.tile, "overlap": columns}


def _on_gpu(options: Options) -> Iterator[Change]:
    warps_m, warps_n = options.warps
    for warps in (
        (warps_m * 2, warps_n),
        (warps_m, warps_n * 2),
        (warps_m // 2, warps_n),
        (warps_m, warps_n // 2),
    ):
        yield {"tile": options.tile, "warps": warps, "interleave": None}
    yield from ({"stages": options.stages + step} for step in (-1, 1))
    yield from ({"group": n} for n in {1, 4, 8, 16} - {options.group})
    yield from ({"split": n} for n in {options.split // 2, options.split * 2} - {0})
    yield {"interleave": max(options.interleave // 2, 1)}
