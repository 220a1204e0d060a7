"""Arguments and results that are nested in tuples, lists and dicts. Compiled code has only leaves.

A tree is plain data, for JSON: None for a leaf, and else a kind, its keys and its subtrees.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

from qcc.support.errors import InvalidType

Tree = Any
_DEEPEST = 32


def tree_of(value: Any, depth: int = 0, allows_none: bool = False) -> Tree:
    if value is None and allows_none and depth:
        return ["none", [], []]
    if not isinstance(value, Mapping | tuple | list):
        return None
    if depth == _DEEPEST:
        raise InvalidType(f"tuples, lists and dicts may be nested at most {_DEEPEST} deep")
    items: Any = value
    keys = list(items) if isinstance(value, Mapping) else list(range(len(items)))
    for key in (key for key in keys if type(key) not in (str, int)):
        raise InvalidType(f"the keys of a dict of tensors are strings or integers, got {key!r}")
    kind = "dict" if isinstance(value, Mapping) else "list" if isinstance(value, list) else "tuple"
    return [kind, keys, [tree_of(items[key], depth + 1, allows_none) for key in keys]]


def leaves(tree: Tree, value: Any, what: str) -> list[Any]:
    """Returns the leaves of a value that must have this tree. A list may stand for a tuple, and a
    dict's keys may come in any order."""
    if tree is None:
        return [value]
    kind, keys, subtrees = tree
    if kind == "none":
        return []
    if kind == "dict" and not (isinstance(value, Mapping) and set(value) == set(keys)):
        got = list(value) if isinstance(value, Mapping) else type(value).__name__
        raise InvalidType(f"{what}: expected a dict with the keys {keys}, got {got}")
    if kind != "dict" and not (isinstance(value, tuple | list) and len(value) == len(keys)):
        got = len(value) if isinstance(value, tuple | list) else type(value).__name__
        raise InvalidType(f"{what}: expected a {kind} of {len(keys)}, got {got}")
    pairs = zip(keys, subtrees, strict=True)
    return [leaf for key, sub in pairs for leaf in leaves(sub, value[key], f"{what}[{key!r}]")]


def built(tree: Tree, values: Iterator[Any]) -> Any:
    if tree is None:
        return next(values)
    kind, keys, subtrees = tree
    parts = [built(subtree, values) for subtree in subtrees]
    return dict(zip(keys, parts, strict=True)) if kind == "dict" else _KINDS[kind](parts)


_KINDS: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "list": list, "none": lambda _: None}


def names(tree: Tree, stem: str) -> list[str]:
    """Returns a name for each leaf, such as `cache_0_keys`."""
    if tree is None:
        return [stem]
    pairs = zip(tree[1], tree[2], strict=True)
    return [name for key, subtree in pairs for name in names(subtree, f"{stem}_{key}")]


@dataclass(frozen=True)
class Nesting:
    text: str
    """The JSON of each argument's name and tree, and of the results' tree. That is None where the
    results are one array or a flat tuple."""

    @staticmethod
    def of(arguments: Mapping[str, Tree], results: Tree) -> Nesting | None:
        is_flat = results is None and not any(arguments.values())
        return None if is_flat else Nesting(json.dumps([arguments, results]))

    @cached_property
    def trees(self) -> tuple[dict[str, Tree], Tree]:
        arguments, results = json.loads(self.text)
        return dict(arguments), results

    @property
    def names(self) -> list[str]:
        return list(self.trees[0])

    def fits(self, arguments: int, results: int) -> bool:
        """Whether the text is well formed, for these counts of leaves."""
        try:
            trees, returned = self.trees
            counts = [len(names(tree, "")) for tree in trees.values()]
            every = *trees.values(), returned
            if any(tree_of(built(t, repeat(0)), allows_none=True) != t for t in every):
                return False
            return sum(counts) == arguments and (
                not returned or len(names(returned, "")) == results
            )
        except (ValueError, TypeError, LookupError, RecursionError):
            return False

    def flat_arguments(self, given: Sequence[Any]) -> list[Any]:
        pairs = zip(self.trees[0].items(), given, strict=True)
        return [
            x for (name, tree), value in pairs for x in leaves(tree, value, f"argument '{name}'")
        ]

    def flat_out(self, out: Any) -> Any:
        tree = self.trees[1]
        return out if out is None or tree is None else tuple(leaves(tree, out, "out"))

    def nested_results(self, results: Any) -> Any:
        if (tree := self.trees[1]) is None:
            return results
        return built(tree, iter(results if isinstance(results, tuple) else (results,)))
