"""Finds a graph's code and its packed weights in the cache, or puts them there. It needs no xDSL.

Code is kept under the graph's structure, which leaves out the values of its weights. With it go the
derivations that pack the weights, and the facts about their values that it relies on. Weights that
contradict a fact lead on to another key, so the versions of one graph form a decision tree.

Packed weights are kept under the graph's whole content. They name their code by its key and its
facts, since a key goes to whichever version is compiled first, and again after that is evicted.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from qcc.frontend.graph import Graph
from qcc.runtime import cache
from qcc.runtime.container import Container
from qcc.runtime.executable import Executable
from qcc.support import notices
from qcc.support.arrays import owned
from qcc.support.names import identifier
from qcc.symbolic import constants
from qcc.symbolic.constants import Constant, Fact


class Source(Protocol):
    @property
    def graph(self) -> Graph: ...

    @cached_property
    def structure(self) -> str:
        """Identifies the graph, but for the values of its weights."""
        ...

    def digest(self) -> str:
        """Identifies the graph and its weights, if possible without building the graph."""
        ...

    def check_unchanged(self) -> None:
        """Raises if weights that are mapped from a file are no longer what they were."""
        ...


@dataclass(frozen=True)
class Code:
    """A compiled program, apart from its weights."""

    executable: Executable
    constants: Sequence[Constant]
    facts: Sequence[Fact] = ()
    notices: Sequence[str] = ()
    """The warnings that compiling it gave."""

    @property
    def version(self) -> str:
        """Tells apart the versions of one graph, which may pack their weights differently."""
        return cache.key([fact.answer for fact in self.facts])

    def with_weights(self) -> Executable:
        arrays = constants.compute(self.constants)
        return replace(self.executable, constants=list(map(owned, arrays)))


def executable(source: Source, options: object, compile: Callable[[], Code]) -> Executable:
    """`options` is all else that decides the code."""
    weights_key = cache.key(source.digest(), options)
    if found := _find_whole(weights_key):
        return found
    with notices.recording() as import_notices:
        graph = source.graph
    code_key, code = _find_code(cache.key(source.structure, options), graph.weights)
    if code:
        notices.warn(*code.notices)
    is_new, code = code is None, code or compile()
    made = code.with_weights().renamed(identifier(graph.name))
    source.check_unchanged()  # or a mixture of two versions would be kept under the first's key
    if is_new:
        cache.keep(code_key, _stored(code, graph.weights), trimming=False)
    table = {
        "code": code_key,
        "code_version": code.version,
        "name": made.name,
        "notices": [*import_notices, *code.notices],
    }
    cache.keep(weights_key, Container(table, made.constants), cache.WEIGHTS)
    return made


def with_new_weights(
    source: Source, options: object, compile: Callable[[], Code], memory: dict[str, Container]
) -> Executable:
    """For weights that may change at any time, which are neither hashed nor kept. `memory` holds
    the code as well, so that it is found even with the cache turned off."""
    weights = source.graph.weights
    first = cache.key(source.structure, options)
    key, code = _find_code(first, weights, lambda key: memory.get(key) or cache.find(key))
    if code is None:
        cache.keep(key, memory.setdefault(key, _stored(code := compile(), weights)))
    else:
        notices.warn(*code.notices)
    return code.with_weights()


def find_whole(source: Source, options: object) -> Executable | None:
    return _find_whole(cache.key(source.digest(), options))


def _find_whole(key: str) -> Executable | None:
    weights = cache.find(key, cache.WEIGHTS)
    code = weights and cache.find(weights.table["code"])
    if not weights or not code or code.table["code_version"] != weights.table["code_version"]:
        return None
    notices.warn(*weights.table["notices"])
    found = Executable.restored(code).renamed(weights.table["name"])
    return replace(found, constants=weights.blobs)


def _find_code(
    key: str, weights: Sequence[Constant], find: Callable[[str], Container | None] = cache.find
) -> tuple[str, Code | None]:
    """Returns the key under which code for these weights is kept, and that code if it is there."""
    while found := find(key):
        code = _restored(found, weights)
        # A later fact may make no sense unless the earlier ones hold, as that an index is in range.
        answers = ((number, fact, fact.ask_again()) for number, fact in enumerate(code.facts))
        other = next(((n, answer) for n, fact, answer in answers if answer != fact.answer), None)
        if other is None:
            return key, code
        key = cache.key(key, other)
    return key, None


def _stored(code: Code, weights: Sequence[Constant]) -> Container:
    """Pickles the derivations, with a number in place of each weight. Whoever could plant a pickle
    in the cache could as well plant machine code."""
    numbers = {id(weight): number for number, weight in enumerate(weights)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return numbers.get(id(obj))

    # With the operands first, a long chain of derivations does not make `pickle` recurse.
    every = constants.in_order([*code.constants, *(fact.constant for fact in code.facts)])
    Pickler(data := io.BytesIO()).dump((every, code.constants, code.facts))
    stored = code.executable.stored()
    table = stored.table | {"code_version": code.version, "notices": code.notices}
    return Container(table, [*stored.blobs, np.frombuffer(data.getbuffer(), np.uint8)])


def _restored(stored: Container, weights: Sequence[Constant]) -> Code:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Constant:
            return weights[pid]

    _, derived, facts = Unpickler(io.BytesIO(stored.blobs[-1].data)).load()
    return Code(Executable.restored(stored), derived, facts, stored.table["notices"])
