"""The names by which a schedule finds a kernel. None of them has any say in the graph.

A *label*, such as `kernel3`, counts kernels, so it moves whenever the compiler fuses differently. A
*key*, such as `matmul(i8[?, 768], const i8[768, 64])`, says only what a kernel computes, and stands
for every kernel that does. `KEY#1` is the second of those. `fuse` records both, and the later
passes see a schedule in terms of labels alone.
"""

import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from qcc.dialects import kernel, module, tile
from qcc.dialects.fields import Text
from qcc.dialects.kernel import ROLES, ContractOp, MapOp, ReduceOp
from qcc.dialects.syntax import DTYPE_NAMES
from qcc.dialects.types import dtype_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.agreement import sides_of
from qcc.support.errors import InvalidSchedule
from qcc.symbolic.expr import Expr, product
from qcc.symbolic.schedule import ATTENTION, EVERY_KERNEL, Schedule

KEYS = "keys"
"""The module's note `qcc.keys`, which holds `LABEL: KEY; ...` from `fuse` until `schedule`."""
CHAIN = "chain"
"""The suffix that names the task which starts with a kernel."""
_SUFFIXES = re.compile(rf"(_({'|'.join([*ROLES, CHAIN])})\d*)+$")

Entry = dict[str, dict[str, Any]]
"""One kernel's options, for each variant."""


def name_kernels(program: ModuleOp, constant: set[Operation]) -> None:
    """Numbers each function's kernels, and records their keys."""
    prefixes = {function: f"{function.sym_name.data}_" for function in module.calls(program)}
    prefixes[module.entry(program)] = "main_" if module.layers(program) else ""
    for function, prefix in prefixes.items():
        for number, op in enumerate(op for op in kernels.maps_in(function) if op not in constant):
            op.properties["label"] = Text(f"{prefix}kernel{number}")
    running = (op for op in kernels.maps(program) if op not in constant)
    module.note(
        program, KEYS, "; ".join(f"{op.label.data}: {_key(op, constant)}" for op in running)
    )


def keys(program: ModuleOp) -> dict[str, str]:
    """Returns the key of each label, in the order in which the kernels first run."""
    return dict(re.findall(r"(\w+): ([^;]+)", module.noted(program, KEYS) or ""))


def scheduled_tasks(tasks: Iterable[tile.ParallelOp]) -> list[str]:
    """Returns the names of the tasks that take options of their own, besides their stages'."""
    labels = (task.label.data for task in tasks if task.schedule)
    return list(dict.fromkeys(ATTENTION if n.startswith(ATTENTION) else n for n in labels))


def split_suffixes(name: str) -> tuple[str, str]:
    """Splits a helper's name, such as `kernel0_lhs`, into its kernel's and the rest."""
    base = _SUFFIXES.sub("", name)
    return base, name[len(base) :]


def _key(op: MapOp, constant: set[Operation]) -> str:
    """The epilogue, the order of the loops and the names of run-time sizes are left out."""
    if op.contractions:
        return "+".join(sorted(_product_key(item, constant) for item in op.contractions))
    reductions = (inner for inner in op.block.ops if isinstance(inner, ReduceOp))
    parts = sorted({f"{item.kind.data} of {_size(item.bounds[0])}" for item in reductions})
    result = f"{DTYPE_NAMES[dtype_of(op.writes[0].value)]}[{_size(product(op.bounds))}]"
    return (
        f"{'scan' if op.ordered else 'reduce' if parts else 'map'}({', '.join([result, *parts])})"
    )


def _product_key(op: ContractOp, constant: set[Operation]) -> str:
    lhs, rhs = sides_of(op)
    loops = kernel.kernel_of(op).loops

    def extent(chosen: Container[object]) -> Expr:
        return product(loop.extent or Expr.of(0) for loop in loops if loop.key in chosen)

    batch = [extent(lhs & rhs)] if extent(lhs & rhs) != 1 else []
    shapes = (*batch, extent(lhs - rhs), op.k_size), (*batch, op.k_size, extent(rhs - lhs))
    parts: list[str] = []
    for value, shape in zip(op.inputs, shapes, strict=True):
        is_constant = all(kernels.is_constant(r.source, constant) for r in kernel.reads_of(value))
        type_ = f"{DTYPE_NAMES[dtype_of(value)]}[{', '.join(map(_size, shape))}]"
        parts.append(f"const {type_}" if is_constant else type_)
    if op.group:
        parts.append(f"groups of {op.length}")
    return f"matmul({', '.join(parts)})"


def _size(size: Expr) -> str:
    return "?" if size.constant is None else str(size.constant)


class KernelNames:
    """Translates schedules between keys and labels, for IR from `fuse` on."""

    def __init__(self, program: ModuleOp):
        self._keys = keys(program)
        self._alike: dict[str, list[str]] = {}
        for label, key in self._keys.items():
            self._alike.setdefault(key, []).append(label)
        self._aliases = {
            f"{key}#{number}": label
            for key, labels in self._alike.items()
            for number, label in enumerate(labels)
        }
        # Whether a graph has layers is the compiler's choice, so both numberings always hold.
        launched = (label for label in _launched(program) if label in self._keys)
        for number, label in enumerate(launched):
            self._aliases[f"kernel{number}"] = label
            if label.startswith("kernel"):
                self._aliases[f"main_{label}"] = label

    def labels(self, name: str) -> list[str]:
        """Returns the labels that a name stands for. An unknown one stands for itself."""
        base, suffixes = split_suffixes(name)
        if base in self._keys:
            return [name]
        found = self._alike.get(base) or [self._aliases.get(base, base)]
        return [label + suffixes for label in found]

    def is_known(self, name: str) -> bool:
        """IR that was written without keys may have any label."""
        served = (split_suffixes(label)[0] for label in self.labels(name))
        if name in (EVERY_KERNEL, ATTENTION):  # `schedule` sees whether there is any
            return True
        return not self._keys or any(label in self._keys for label in served)

    def _is_general(self, name: str) -> bool:
        """Whether a name is a whole key, whose options those for one kernel override."""
        return split_suffixes(name)[0] in self._alike

    def by_label(self, schedule: Schedule) -> Schedule:
        general, own = dict[str, Entry](), dict[str, Entry]()
        for name, entry in schedule.kernels.items():
            for label in self.labels(name):
                if self._is_general(name):
                    general[label] = entry
                else:
                    own[label] = _agreed(label, own.get(label, {}), entry)
        labels = general | own
        return Schedule({n: _overridden(general.get(n, {}), own.get(n, {})) for n in labels})

    def by_structure(self, schedule: Schedule) -> Schedule:
        """Returns the same schedule, with a key in place of each label."""
        entries, found = self.by_label(schedule).kernels, dict[str, Entry]()
        for label, entry in entries.items():
            base, suffixes = split_suffixes(label)
            if base not in self._keys:
                found[label] = entry
                continue
            alike = self._alike[self._keys[base]]
            is_shared = all(entries.get(other + suffixes) == entry for other in alike)
            number = "" if is_shared else f"#{alike.index(base)}"
            found[self._keys[base] + number + suffixes] = entry
        return Schedule(found)


def _launched(program: ModuleOp) -> Iterator[str]:
    """Yields the kernels' labels as they run, so that a layer's recur."""
    for op in module.unfolded(program):
        own = [op] if isinstance(op, MapOp) else kernels.maps_in(op)
        yield from (item.label.data for item in own)


def _overridden(first: Entry, second: Entry) -> Entry:
    return {name: first.get(name, {}) | second.get(name, {}) for name in first | second}


def _agreed(label: str, first: Entry, second: Entry) -> Entry:
    if _overridden(first, second) != _overridden(second, first):
        raise InvalidSchedule.of(
            label, f"schedule of {label}: two of its names have different values for one option"
        )
    return _overridden(first, second)
