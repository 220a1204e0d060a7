"""Further programs of an ONNX model, for the calls that its general one cannot take.

That one assumes that no run-time size of 1 broadcasts, and that results are new arrays. A variant
is imported again for one such call, and has conditions that say which other calls it serves.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qcc.compiler.recipe import Recipe
from qcc.frontend.import_options import Occasion
from qcc.frontend.model_file import Importable
from qcc.runtime.arguments import listed, returned
from qcc.runtime.signature import IF_FIXED, Signature, SizesDiffer
from qcc.support.errors import Error, InvalidFile, InvalidValue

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
        """A call that fails is not tried again, since it may have written an input."""
        outputs, written = listed(out, len(self._signature.results)), dict(aliases)
        others = tuple(own for number, own in enumerate(outputs) if number not in written)
        occasion = Occasion(self._shapes(given), False, aliases)
        program = next(self._fitting(given, aliases), None) or self._made(occasion, given)
        program.call_flat(given, others or None)
        return returned(outputs)

    def after(self, refusal: InvalidValue, given: Sequence[Any], out: Any) -> Any:
        """Tries each variant that takes the call's sizes, and then up to two new ones. Where a
        program that takes them refuses the call, it has met a size from data."""
        if not _may_help(refusal):
            raise refusal
        has_met_data, final = _takes(self._signature, given), None
        for program in self._fitting(given, ()):
            try:
                return program.call_flat(given, out)
            except InvalidValue as error:
                final = final if _may_help(error) else error
                refusal, has_met_data = error, True
        if final:
            raise final
        for is_late in (True,) if has_met_data else (False, True):
            try:
                program = self._made(Occasion(self._shapes(given), is_late), given, refusal)
                return program.call_flat(given, out)
            except InvalidValue as error:
                if error is refusal or not _may_help(error):
                    raise
                refusal = error
        raise refusal

    def _shapes(self, given: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
        return tuple(np.shape(array) for array in given[: len(self._signature.inputs)])

    def _fitting(self, given: Sequence[Any], aliases: Aliases) -> Iterator[Any]:
        for occasion, program in self._programs.items():
            if occasion.aliases == aliases and _takes(program.signature, given):
                yield program

    def _made(self, occasion: Occasion, given: Sequence[Any], refusal: Error | None = None) -> Any:
        with self._lock:
            if occasion not in self._programs:
                program = self._compiled(occasion, given, refusal)
                self._programs = self._programs | {occasion: program}  # others may be reading it
            return self._programs[occasion]

    def _compiled(self, occasion: Occasion, given: Sequence[Any], refusal: Error | None) -> Any:
        from qcc.dialects import module

        own = self._recipe
        try:
            source = self._source.with_options(replace(self._source.options, occasion=occasion))
            recipe = Recipe.of(source, own.target, own.schedule)
            signature = module.signature(recipe.pipeline.source)
        except InvalidFile:
            raise
        except InvalidValue as error:  # the first refusal has the call's sizes in it
            raise refusal or error from None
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
    """Any other refusal is the caller's mistake, for which nothing is imported."""
    return isinstance(refusal, SizesDiffer) or IF_FIXED in str(refusal)
