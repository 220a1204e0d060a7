"""Finds where a graph depends on how its inputs lie in memory, which their values do not say."""

import operator
from collections.abc import Iterator

from torch import fx


def _name(node: fx.Node) -> str:
    is_call = node.op in ("call_function", "call_method")
    return getattr(node.target, "__name__", str(node.target)) if is_call else ""


def uses_storage_offset(node: fx.Node) -> bool:
    """Whether a node asks for an offset, or gives `as_strided` one."""
    name = _name(node)
    if not name.startswith("as_strided"):
        return "storage_offset" in name
    position = 4 if name.startswith("as_strided_scatter") else 3
    return any(x is not None for x in (*node.args[position:], node.kwargs.get("storage_offset")))


def reads_storage(node: fx.Node) -> bool:
    """Whether a node may depend on more of a storage than its argument's elements."""
    return "as_strided" in _name(node) or "storage" in _name(node)


def strided_reads(source: fx.Node) -> Iterator[fx.Node]:
    """Yields each `as_strided` of a tensor in an ATen graph, or of what shares its storage."""
    for user in (user for user in source.users if user.args[:1] == (source,)):
        if _name(user).startswith("as_strided"):
            yield user
        if _may_alias_its_argument(user):
            yield from strided_reads(user)


def _may_alias_its_argument(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return node.target is operator.getitem
    return any(result.alias_info is not None for result in schema.returns)
