"""Makes a kernel's title from the names of its ops, which `frontend/op_names.py` gave them."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from xdsl.ir import Operation

from qcc.dialects import kernel, locations
from qcc.dialects.pointwise import ApplyOp

_MOST_NAMES = 3
_LAYER_NUMBER = re.compile(r"(?<![^./_])\d+(?=[./])")
_LAST_NUMBER = re.compile(r"(?<=\.)\d+$")
_SEPARATOR = re.compile(r"([./()])")
_BY_COST = kernel.ContractOp, kernel.ReduceOp, ApplyOp, Operation


def principal_ops(unit: Operation) -> list[Operation]:
    """Returns the ops that say what a kernel is: its products, or else the costliest kind."""
    located = [op for op in unit.walk() if locations.source_of(op)]
    kinds = ([op for op in located if isinstance(op, kind)] for kind in _BY_COST)
    return next(filter(None, kinds), [])


def title(ops: Iterable[Operation], is_repeated: bool) -> str:
    """Joins names as in `layers.*.mlp.{gate, up}`. A repeated layer has its first instance's."""
    names = [printable(name) for name in dict.fromkeys(map(locations.name_of, ops)) if name]
    families: list[list[list[str]]] = []
    for name in dict.fromkeys(map(_in_every_instance, names) if is_repeated else names):
        words = _SEPARATOR.split(name)
        family = next((f for f in families if len(_differences([*f, words])) == 1), None)
        if family is None:
            families.append(family := [])
        family.append(words)
    return _listed(list(map(_joined, families)))


def for_any_layer(title: str) -> str:
    return ", ".join(_LAYER_NUMBER.sub("*", name, count=1) for name in title.split(", "))


def _in_every_instance(name: str) -> str:
    return for_any_layer(name) if _LAYER_NUMBER.search(name) else _LAST_NUMBER.sub("*", name)


def printable(text: str) -> str:
    """A model's names are shown on a terminal, which must not take them for commands."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _differences(paths: Sequence[Sequence[str]]) -> list[int]:
    return [at for at, words in enumerate(zip_longest(*paths)) if len(set(words)) > 1]


def _joined(family: Sequence[Sequence[str]]) -> str:
    """Writes paths that differ in one word as one."""
    words = list(family[0])
    for at in _differences(family):
        listed = _listed([path[at] for path in family])
        is_delimited = len(words) == 1 or words[at - 1] == "("
        words[at] = listed if is_delimited else f"{{{listed}}}"
    return "".join(words)


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MOST_NAMES], "..."] if len(names) > _MOST_NAMES else names)
