"""Makes a kernel's title from the names of its ops, which `frontend/op_names.py` gave them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from xdsl.ir import Operation

from qcc.dialects import kernel, locations
from qcc.dialects.pointwise import ApplyOp

_MOST_NAMES = 3
_LAYER_NUMBER = re.compile(r"(?<![^./_])\d+(?=[./])")
_LAST_NUMBER = re.compile(r"(?<=\.)\d+$")
_STEM_AND_END = re.compile(r"([^(]*\(|.*[./]|)(.*?)\)?")
_BY_COST = kernel.ContractOp, kernel.ReduceOp, ApplyOp, Operation


def principal_ops(unit: Operation) -> list[Operation]:
    """Returns the ops that say what a kernel is: its products, or else the costliest kind."""
    located = [op for op in unit.walk() if locations.source_of(op)]
    kinds = ([op for op in located if isinstance(op, kind)] for kind in _BY_COST)
    return next(filter(None, kinds), [])


def title(ops: Iterable[Operation], is_repeated: bool) -> str:
    """Joins names as in `layers.*.mlp.{gate, up}`. A repeated layer has its first instance's."""
    by_stem: dict[str, dict[str, str]] = {}
    for name in filter(None, map(printable, dict.fromkeys(map(locations.name_of, ops)))):
        if is_repeated:
            name = (
                for_any_layer(name) if _LAYER_NUMBER.search(name) else _LAST_NUMBER.sub("*", name)
            )
        stem, end = cast(re.Match[str], _STEM_AND_END.fullmatch(name)).groups()
        by_stem.setdefault(stem, {})[name] = end
    return _listed([_joined(stem, ends) for stem, ends in by_stem.items()])


def for_any_layer(name: str) -> str:
    return _LAYER_NUMBER.sub("*", name, count=1)


def printable(text: str) -> str:
    """A model's names are shown on a terminal, which must not take them for commands."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _joined(stem: str, ends: Mapping[str, str]) -> str:
    if len(ends) == 1 or not stem:
        return _listed(list(ends))
    listed = _listed(list(ends.values()))
    return f"{stem}{listed})" if stem.endswith("(") else f"{stem}{{{listed}}}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MOST_NAMES], "..."] if len(names) > _MOST_NAMES else names)
