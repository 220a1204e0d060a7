"""Generates inputs and times calls. Machines are noisy, so the calls are interleaved."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from qcc.runtime.signature import STORAGE_OFFSET, Signature, SizeArgument, checked_size_value
from qcc.support.errors import InvalidType, OutOfMemory
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import BOOL, FLOATS, Array
from qcc.symbolic.expr import Expr

K = TypeVar("K")
DEFAULT_SIZE = 64


@runtime_checkable
class Constrained(Protocol):
    """A source whose inputs must agree with each other, in ways that no signature shows."""

    def sample_sizes(self, given: Mapping[str, int], usual: int) -> dict[str, int]: ...
    def mend_sample(self, arrays: Sequence[Array]) -> None: ...


def sizes_for(
    signature: Signature, given: Mapping[str, Any] | None, source: object = None
) -> dict[str, int]:
    if not isinstance(given, Mapping | None):
        raise InvalidType(f"sizes must be a dict such as {{'m': 128}}, got {given!r}")
    usual = dict.fromkeys(signature.sizes, DEFAULT_SIZE)
    usual |= {element.size: int(element.sign > 0) for element in signature.size_elements}
    usual |= {item.size: 0 for item in signature.size_elements if item.index == STORAGE_OFFSET}
    fixed = {n: checked_size_value(f"size {n}", v) for n, v in (given or {}).items()}
    if isinstance(source, Constrained):
        fixed = source.sample_sizes(fixed, DEFAULT_SIZE)
    free, sizes = [name for name in signature.sizes if name not in fixed], usual | fixed
    for requirement in signature.requirements:
        sizes = _meeting(requirement.margin, sizes, free)
    return signature.checked_sizes(sizes)


def _meeting(margin: Expr, sizes: dict[str, int], free: Sequence[str]) -> dict[str, int]:
    """Moves one free size if that meets a condition, as a cache must grow to hold its tokens."""
    if (lack := -margin.at(sizes)) <= 0:
        return sizes
    moved = (sizes | {n: sizes[n] + by} for by in (lack, -lack) for n in free if sizes[n] + by >= 0)
    return next((other for other in moved if margin.at(other) >= 0), sizes)


def generated(
    signature: Signature, sizes: Mapping[str, int], seed: int = 0, source: object = None
) -> list[Array]:
    """Returns random inputs. Wide integers are 0 or 1, since they may be indices or masks."""
    random, inputs = np.random.default_rng(seed), list[Array]()
    for parameter in signature.arguments:
        if isinstance(parameter, SizeArgument):
            inputs.append(np.array(sizes[parameter.size]))
            continue
        shape, dtype = parameter.shape_at(sizes), parameter.dtype
        try:
            if dtype in FLOATS:
                values = random.standard_normal(shape)
            else:
                low, high = (
                    dtypes.integer_range(dtype) if dtype.itemsize == 1 and dtype != BOOL else (0, 1)
                )
                values = random.integers(low, high + 1, shape, np.int16)
        except (MemoryError, ValueError):
            raise OutOfMemory(f"no memory for an input of shape {shape}") from None
        inputs.append(np.asarray(values).astype(dtype))
    arrays = signature.split(inputs)[0]
    elements = [item for item in signature.size_elements if item.index != STORAGE_OFFSET]
    for element in sorted(elements, key=lambda item: sizes[item.size]):
        arrays[element.input].flat[element.index] = element.sign * sizes[element.size]
    if isinstance(source, Constrained):
        source.mend_sample(arrays)
    return inputs


def race(
    contenders: Mapping[K, Callable[[], object]],
    rounds: int = 15,
    rest: float = 0.0,
    seconds: float = 0.02,
) -> dict[K, float]:
    """Returns each contender's best time for one call, over interleaved rounds of about `seconds`
    each. `rest` is a pause that lets a contender's spinning threads go to sleep."""
    repeats = {name: max(1, int(seconds / _time(call, 1))) for name, call in contenders.items()}
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(rest)
            best[name] = min(best[name], _time(call, repeats[name]))
    return best


def _time(call: Callable[[], object], repeats: int) -> float:
    call()  # warms the caches, from which the other contenders evicted its data
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
