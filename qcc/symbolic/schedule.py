"""Schedules: how each kernel is tiled, as frozen data. Passes only carry a schedule out."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import Any, cast

from qcc.support import files, migrations
from qcc.support.errors import InvalidSchedule, InvalidType, InvalidValue

VERSION = 2
_ATTENTION_BLOCKS = range(16, 513, 16)
VARIANTS = ("small", "medium", "wide")
EVERY_KERNEL = "*"
ATTENTION = "attention"
"""It names every `qcc.attention` in a program."""
SPLIT_SUFFIX = "_split"
"""It names the task of attention that splits the keys of a few queries."""
JOINER = "_and_"
"""It stands between the labels of kernels that share a launch."""
OPERANDS = ("lhs", "rhs")


@dataclass(frozen=True)
class Options:
    """The options of one variant of one kernel. Sizes are (M, N, K): rows, columns and the
    contracted axis."""

    block: tuple[int, ...]
    """The block that one task or GPU thread block computes. Each size is a multiple of the
    tile's."""

    tile: tuple[int, ...]
    """The register tile, which one step computes. Each size is a multiple of the atom's."""

    atom: str | None = None
    """The matrix instruction of a contraction. Only integer variants may differ in it."""

    max_rows: int | None = None
    """The first variant whose limit the kernel's rows do not exceed runs. `wide` has none."""

    warps: tuple[int, ...] = (1, 1)
    """How many warps share the tile's rows and columns. A CPU has one."""

    interleave: int = 1
    """How many atoms interleave their columns, so that a thread's accumulators are adjacent."""

    stage: tuple[str, ...] = ()
    """Which of "lhs" and "rhs" are copied, a block at a time, into local memory."""

    stages: int = 1
    """How many blocks of staged operands are in flight. Above 1 needs asynchronous copies."""

    epilogue: tuple[int, ...] | None = None
    """Each finished tile is spilled, and the epilogue runs on subtiles of this size, which divides
    the tile's. With None it runs on the registers, and a block must be one tile high."""

    overlap: int = 0
    """A tile's epilogue runs between the next tile's K steps, this many elements at a time: a part
    of a row, or several whole rows. With 0 it runs straight after its own tile."""

    edges: str = "mask"
    """"shrink" gives the last rows a tile of their own height; "mask" guards a whole tile."""

    prefetch: int = 0
    """The right operand is prefetched into L1 this far ahead along K."""

    lookahead: int = 0
    """How many cache lines of the right operand's next block each step prefetches. If it is not 0,
    the epilogue also prefetches the lines that the next tile will write."""

    group: int = 1
    """Blocks run down this many block rows before moving right, to share the right operand."""

    stationary: str = "rhs"
    """The operand whose tile stays in L1 while the inner loop walks the other's tiles."""

    stream: tuple[str, ...] = ()
    """Which of "lhs" and "rhs" are loaded with a hint not to displace what is in L1."""

    split: int = 0
    """K is summed in parts of this length, which are then added first to last. In the variant for
    few rows, each part is a task of its own. With 0 it is one sum."""

    @property
    def overlapped_subtile(self) -> tuple[int, int]:
        return max(1, self.overlap // self.tile[1]), min(self.overlap, self.tile[1])

    def as_dict(self) -> dict[str, Any]:
        """Returns the options that differ from their defaults, as JSON holds them."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        return {
            f.name: _thawed(values[f.name]) for f in fields(self) if values[f.name] != f.default
        }


def _count(low: int, high: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and low <= value <= high


def _sizes(*lengths: int) -> Callable[[Any], bool]:
    def check(value: Any) -> bool:
        items = cast(tuple[Any, ...], value) if isinstance(value, tuple) else ()
        return len(items) in lengths and all(map(_count(1, 2**24), items))

    return check


_SOME_OPERANDS: tuple[Callable[[Any], bool], str] = (
    lambda value: value in ((), ("lhs",), ("rhs",), ("lhs", "rhs"), ("rhs", "lhs")),
    'a list of "lhs" and "rhs"',
)
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "block": (_sizes(2, 3), "two or three sizes from 1 to 2^24"),
    "tile": (_sizes(2, 3), "two or three sizes from 1 to 2^24"),
    "atom": (lambda value: isinstance(value, str), "an atom's name"),
    "max_rows": (_count(0, 2**24), "a number of rows"),
    "warps": (_sizes(2), "two positive counts"),
    "interleave": (_count(1, 64), "a count from 1 to 64"),
    "stage": _SOME_OPERANDS,
    "stages": (_count(1, 16), "a count from 1 to 16"),
    "epilogue": (lambda value: value is None or _sizes(2)(value), "two positive sizes, or null"),
    "overlap": (_count(0, 2**24), "a number of elements"),
    "edges": (lambda value: value in ("mask", "shrink"), '"mask" or "shrink"'),
    "prefetch": (_count(0, 2**20), "a distance from 0 to 2^20"),
    "lookahead": (_count(0, 64), "a count of cache lines from 0 to 64"),
    "group": (_count(1, 2**16), "a count from 1 to 2^16"),
    "stationary": (lambda value: value in OPERANDS, '"lhs" or "rhs"'),
    "stream": _SOME_OPERANDS,
    "split": (_count(0, 2**24), "a length of K"),
}


def checked_options(given: Any, place: str) -> dict[str, Any]:
    """Returns some or all of one variant's options, after checking the form of each."""
    options: dict[str, Any] = {}
    for key, value in _table(given, place).items():
        if key not in _RULES:
            raise InvalidValue(f"{place}: unknown option {key!r}; options are {', '.join(_RULES)}")
        options[key] = tuple(cast(list[Any], value)) if isinstance(value, list) else value
        accepts, expected = _RULES[key]
        if not accepts(options[key]):
            raise InvalidValue(f"{place}: {key} must be {expected}, got {value!r}")
    return options


@dataclass(frozen=True, init=False)
class Schedule:
    """Maps kernels and their variants to options. What it leaves out, the compiler chooses.

    >>> Schedule({"kernel0": {"wide": {"tile": (4, 16, 8)}}})

    A kernel is named by its key, which `explain` gives, or by its label. "*" stands for every
    kernel that has a contraction. An entry that fits no kernel is refused, or with `strict=False`
    left out and reported.
    """

    _text: str  # canonical JSON, which makes the schedule immutable and hashable
    strict: bool = field(compare=False)

    def __init__(
        self,
        kernels: Mapping[str, Mapping[str, Mapping[str, Any]]] | None = None,
        *,
        strict: bool = True,
    ):
        if not isinstance(strict, bool):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise InvalidType(f"strict must be True or False, got {strict!r}")
        object.__setattr__(self, "strict", strict)
        checked: dict[str, dict[str, Any]] = {}
        for kernel, variants in _table({} if kernels is None else kernels, "schedule").items():
            checked[kernel] = {}
            for variant, options in _table(variants, f"schedule of {kernel}").items():
                if variant not in VARIANTS:
                    raise InvalidValue(
                        f"schedule of {kernel}: unknown variant {variant!r}; "
                        f"variants are {', '.join(VARIANTS)}"
                    )
                place = f"schedule of {kernel}, {variant}"
                checked[kernel][variant] = checked_options(options, place)
        object.__setattr__(self, "_text", json.dumps(checked, sort_keys=True))

    def __repr__(self) -> str:
        return f"Schedule({self.kernels}{'' if self.strict else ', strict=False'})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.pickled_schedule(state))

    @property
    def kernels(self) -> dict[str, dict[str, dict[str, Any]]]:
        """A copy of the content, to change and pass to `Schedule` again."""
        return json.loads(self._text)

    def options(self, kernel: str, variant: str, starred: bool) -> dict[str, Any]:
        """Returns the options given for one variant. `starred` is whether "*" applies to the
        kernel."""
        kernels = _parsed(self._text)
        shared = kernels.get(EVERY_KERNEL, {}).get(variant, {}) if starred else {}
        return checked_options(shared | kernels.get(kernel, {}).get(variant, {}), kernel)

    def attention_options(self) -> dict[str, Any]:
        """Returns attention's `block`, which is the rows of a task and the keys of a step, and its
        `atom`, if they are given."""
        entry, place = _parsed(self._text).get(ATTENTION, {}), f"schedule of {ATTENTION}"
        given = self.options(ATTENTION, "wide", starred=False)
        if entry.keys() - {"wide"} or given.keys() - {"block", "atom"}:
            raise InvalidSchedule.of(ATTENTION, f"{place}: it takes only a `wide` block and atom")
        block = given.get("block")
        if block and (len(block) != 2 or not all(size in _ATTENTION_BLOCKS for size in block)):
            problem = f"a block is two multiples of 16, up to {_ATTENTION_BLOCKS[-1]}, got {block}"
            raise InvalidSchedule.of(ATTENTION, f"{place}, wide: {problem}")
        return given

    def save(self, path: files.PathLike) -> None:
        files.write(files.as_path(path, "path"), self.text())

    def text(self) -> str:
        """Returns the schedule as the JSON text of its file."""
        entries = [
            f"    {json.dumps(kernel)}: {{\n"
            + ",\n".join(f'      "{name}": {json.dumps(o)}' for name, o in variants.items())
            + "\n    }"
            for kernel, variants in self.kernels.items()
        ]
        body = ",\n".join(entries)
        strict = "" if self.strict else '  "strict": false,\n'
        return f'{{\n  "version": {VERSION},\n{strict}  "kernels": {{\n{body}\n  }}\n}}\n'

    @staticmethod
    def load(path: files.PathLike) -> Schedule:
        text = files.read_text(files.as_path(path, "schedule"))
        try:
            content = migrations.schedule_file(_table(json.loads(text), "the file"))
            if unknown := content.keys() - {"version", "strict", "kernels"}:
                raise InvalidValue(
                    f"unknown key {min(unknown)!r}; keys are version, strict, kernels"
                )
            if content.get("version") != VERSION:
                got = content.get("version")
                raise InvalidValue(f"expected a version from 1 to {VERSION}, got {got!r}")
            return Schedule(content.get("kernels"), strict=content.get("strict", True))
        except (ValueError, InvalidType, RecursionError) as error:
            raise InvalidValue(f"{path}: not a valid schedule: {error}") from None


@lru_cache(maxsize=8)
def _parsed(text: str) -> dict[str, dict[str, dict[str, Any]]]:
    """Parses a schedule once, for all of the kernels that consult it. The result is shared, and
    must not be changed."""
    return json.loads(text)


def _table(value: Any, place: str) -> dict[str, Any]:
    items = dict(cast(Mapping[Any, Any], value)) if isinstance(value, Mapping) else None
    if items is None or not all(isinstance(key, str) for key in items):
        raise InvalidType(f"{place}: expected a mapping with names as keys, got {value!r}")
    return items


def _thawed(value: Any) -> Any:
    return list(cast(tuple[Any, ...], value)) if isinstance(value, tuple) else value
