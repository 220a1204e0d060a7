"""Structural equality: whether two pieces of IR are the same but for the names of their values."""

from collections.abc import Callable, Hashable, Iterable

from xdsl.ir import Operation, SSAValue

_NAMES = ("label", "serves", "sym_name")
"""Properties that identify an op, and do not affect what it computes."""


def fingerprint(roots: Iterable[Operation], free: Callable[[SSAValue], Hashable]) -> Hashable:
    """Returns a key that is equal for structurally equal sequences of ops, regions included.

    `free` stands in for each value that the ops use but do not define.
    """
    numbers: dict[SSAValue, int] = {}
    key: list[Hashable] = []
    for root in roots:
        for op in root.walk():
            properties = tuple(item for item in op.properties.items() if item[0] not in _NAMES)
            operands = [numbers[v] if v in numbers else (free(v),) for v in op.operands]
            blocks = [region.blocks.first for region in op.regions]
            # The sizes of the regions say where each ends in this flat list.
            sizes = tuple(len(block.ops) if block else 0 for block in blocks)
            key.append((op.name, properties, tuple(op.result_types), sizes, *operands))
            for value in (*op.results, *(arg for block in blocks if block for arg in block.args)):
                numbers[value] = len(numbers)
    return tuple(key)
