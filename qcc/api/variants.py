"""Further programs of an ONNX model, for the calls that its general one cannot take.

That one assumes that no run-time size of 1 broadcasts, and that results are new arrays. A variant
is imported again for one such call, and has conditions that say which other calls it serves.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qcc.compiler.recipe import Recipe
from qcc.frontend.import_options import Occasion
from qcc.frontend.model_file import Importable
from qcc.runtime.arguments import listed, returned
from qcc.runtime.signature import Signature
from qcc.support.errors import Error, InvalidValue

_CAUSES = "broadcast", "fixed by sizes="
"""A refusal that says neither is the caller's mistake, for which nothing is imported."""
Aliases = tuple[tuple[int, int], ...]


class Variants:
    def __init__(self, recipe: Recipe, signature: Signature, build: Callable[[Recipe], Any]):
        assert isinstance(recipe.source, Importable)
        self._recipe, self._source, self._signature = recipe, recipe.source, signature
        self._build, self._lock = build, threading.Lock()
        self._programs: dict[Occasion, Any] = {}

    def aliases(self, given: Sequence[Any], out: Any) -> Aliases:
        """Returns each result that is to be written over an input, with that input."""
        places = {id(array): number for number, array in enumerate(given)}
        outputs = enumerate(listed(out, len(self._signature.results)))
        return tuple((number, places[id(own)]) for number, own in outputs if id(own) in places)

    def in_place(self, given: Sequence[Any], out: Any, aliases: Aliases) -> Any:
        outputs, written = listed(out, len(self._signature.results)), dict(aliases)
        others = tuple(own for number, own in enumerate(outputs) if number not in written)
        self._call(given, others or None, aliases, None)
        return returned(outputs)

    def after(self, refusal: InvalidValue, given: Sequence[Any], out: Any) -> Any:
        if not _may_help(refusal):
            raise refusal
        return self._call(given, out, (), refusal)

    def _call(
        self, given: Sequence[Any], out: Any, aliases: Aliases, refusal: InvalidValue | None
    ) -> Any:
        """Tries those that there are. One that takes the call's sizes and still refuses it has met
        a size from data. That is final if it allows for those, or may have written an input."""
        shapes = tuple(np.shape(array) for array in given[: len(self._signature.inputs)])
        is_late = refusal is not None and _takes(self._signature, given)
        for occasion, program in (tried := self._programs).items():
            try:
                if occasion.aliases == aliases:
                    return program.call_flat(given, out)
            except InvalidValue as error:
                if _takes(program.signature, given):
                    if occasion.broadcasts_late or aliases:
                        raise
                    refusal, is_late = error, True
        if refusal and not _may_help(refusal):
            raise refusal
        occasion = Occasion(shapes, is_late, aliases)
        with self._lock:
            if occasion not in self._programs:
                program = self._compiled(occasion, given, refusal)
                self._programs = {occasion: program} | self._programs
            elif occasion in tried:
                _bind(tried[occasion].signature, given)  # which refuses its other sizes
        return self._call(given, out, aliases, refusal)

    def _compiled(self, occasion: Occasion, given: Sequence[Any], refusal: Error | None) -> Any:
        from qcc.dialects import module

        own = self._recipe
        source = self._source.with_options(replace(self._source.options, occasion=occasion))
        recipe = Recipe.of(source, own.target, own.schedule)
        signature = module.signature(recipe.pipeline.source)
        if refusal and not _takes(signature, given):
            raise refusal
        _bind(signature, given)
        return self._build(recipe)


def _bind(signature: Signature, given: Sequence[Any]) -> None:
    arrays, sizes = signature.split(given)
    signature.bind(list(map(np.shape, arrays)), sizes)


def _takes(signature: Signature, given: Sequence[Any]) -> bool:
    try:
        _bind(signature, given)
    except InvalidValue:
        return False
    return True


def _may_help(refusal: InvalidValue) -> bool:
    return any(cause in str(refusal) for cause in _CAUSES)
