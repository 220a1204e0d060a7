"""Walks a model, which is a tree of tuples, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def parts(tree: Any, kind: type[T] | Any) -> Iterator[T]:
    """Yields the outermost parts of a kind, in order."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from parts(child, kind)


def named_parts(tree: Any, kind: type[T] | Any, path: str = "") -> Iterator[tuple[str, T]]:
    """Yields those parts with their paths through tuples and lists, such as `blocks.1.mlp.up`."""
    if isinstance(tree, kind):
        yield path, tree
    elif isinstance(tree, tuple | list):
        for key, child in zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True):
            yield from named_parts(child, kind, f"{path}.{key}" if path else str(key))


def replaced(tree: Any, kind: type[T], change: Callable[[T], Any]) -> Any:
    """Returns a copy with those parts changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: replaced(child, kind, change) for key, child in tree.items()}
    if isinstance(tree, tuple | list):
        make: Any = getattr(tree, "_make", type(tree))
        return make([replaced(child, kind, change) for child in tree])
    return tree
