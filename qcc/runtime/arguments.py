"""Checks a call's arguments. The usual call, with dense arrays in order, skips most of this."""

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from qcc.runtime import dlpack, pytorch
from qcc.runtime.signature import Parameter, Signature
from qcc.support.arrays import address, is_masked
from qcc.support.errors import InvalidType, InvalidValue, OutOfMemory
from qcc.symbolic.dtypes import BOOL, FLOATS, Array, DType, integer_range

_PLAIN = bool, int, float, list, tuple


def in_order(signature: Signature, given: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """Returns a call's arguments as a flat list."""
    if nesting := signature.nesting:
        return nesting.flat_arguments(by_position(nesting.names, given, named))
    if (seed := signature.seed) and len(given) <= seed.position and named.get(seed.name) is None:
        named = {**named, seed.name: int.from_bytes(os.urandom(6))}
    return by_position([parameter.name for parameter in signature.arguments], given, named)


def by_position(names: Sequence[str], given: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    takes = f"the program takes ({', '.join(names)})"
    if len(given) > len(names):
        raise InvalidType(f"{takes}, but got {len(given)} arguments")
    for name in named:
        if name not in names[len(given) :]:
            problem = "was given twice" if name in names else "is not one of them"
            raise InvalidType(f"{takes}; {name!r} {problem}")
    if missing := [name for name in names[len(given) :] if name not in named]:
        raise InvalidType(f"{takes}; missing {', '.join(map(repr, missing))}")
    return [*given, *(named[name] for name in names[len(given) :])]


def as_array(value: Any, what: str) -> Array:
    """Returns a NumPy view of an array or a DLPack tensor, with no conversion."""
    if is_masked(value):
        raise InvalidType(f"{what}: a masked array would lose its mask; fill it first")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise InvalidType(
            f"{what}: expected a NumPy array or a DLPack tensor, got {type(value).__name__}"
        )
    if getattr(value, "is_cuda", False) or hasattr(value, "__cuda_array_interface__"):
        raise InvalidValue(
            f"{what} is on a GPU, and this program takes arrays in CPU memory; see target='cuda'"
        )
    try:
        return dlpack.as_array(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidType(f"{what}: cannot be read as an array in CPU memory: {error}") from None


def checked_input(parameter: Parameter, value: Any) -> Array:
    what = f"argument '{parameter.name}'"
    if type(value) in _PLAIN:
        value = _from_python(parameter, value, what)
    array = as_array(value, what)
    if array.dtype != parameter.dtype and array.dtype.newbyteorder() != parameter.dtype:
        raise InvalidType(f"{what}: expected dtype {parameter.dtype}, got {array.dtype}")
    try:
        return np.require(array, parameter.dtype, ["C", "A"])
    except MemoryError:
        raise OutOfMemory(f"{what}: no memory for a dense copy of shape {array.shape}") from None


def checked_arguments(signature: Signature, given: Sequence[Any]) -> list[Array]:
    """Returns all of a call's arguments as arrays. A size becomes one of rank 0."""
    return [
        checked_input(p, value) if isinstance(p, Parameter) else np.array(p.checked(value))
        for p, value in zip(signature.arguments, given, strict=True)
    ]


def _from_python(parameter: Parameter, value: Any, what: str) -> Array:
    """Converts Python numbers to the parameter's dtype, as NumPy would beside an array."""
    dtype = parameter.dtype
    try:
        given = np.array(value)
    except (ValueError, TypeError, RuntimeError):
        raise InvalidValue(f"{what}: the list must hold numbers, in rows of one length") from None
    kinds = "b" if dtype == BOOL else "biuf" if dtype in FLOATS else "biu"
    if given.size and given.dtype.kind not in kinds:
        got = {"f": "float", "i": "int"}.get(given.dtype.kind, f"{value!r:.40}")
        raise InvalidType(f"{what}: expected dtype {dtype}, got {got}")
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if dtype in FLOATS:
        lost = np.isinf(array) & np.isfinite(given)
    else:
        low, high = (0, 1) if dtype == BOOL else integer_range(dtype)
        lost = (given.astype(object) < low) | (given.astype(object) > high)
    if np.any(lost):
        raise InvalidValue(f"{what}: {given[lost].flat[0]} does not fit in {dtype}")
    return array


def listed(out: Any, count: int) -> list[Any]:
    given = list(out) if isinstance(out, tuple | list) else [out]
    if len(given) != count:
        raise InvalidValue(f"out: the program has {count} results, got {len(given)} arrays")
    return given


def returned(results: Any) -> Any:
    """Returns results as a call does: one array, a tuple of several, or None."""
    if not isinstance(results, tuple | list):
        return results
    return results[0] if len(results) == 1 else tuple(results) or None


def checked_updates(signature: Signature, given: Sequence[Any]) -> dict[int, Array]:
    """Checks and returns the arguments that the program writes in place, by their position."""
    for number in signature.contiguous:
        value, name = given[number], signature.inputs[number].name
        if type(value) not in _PLAIN and not as_array(value, name).flags.c_contiguous:
            raise not_contiguous(f"argument '{name}'")
    updates: dict[int, Array] = {}
    may_overlap = bool(signature.updated) and not _lie_apart(given)
    for number in signature.updated:
        parameter, value = signature.inputs[number], given[number]
        what = f"argument '{parameter.name}', which the kernel writes,"
        updates[number] = array = _checked_output(value, parameter, None, what)
        pairs = zip(signature.inputs, given, strict=True) if may_overlap else ()
        for other, (name, array_like) in enumerate(pairs):
            if other != number and type(array_like) not in _PLAIN:
                _check_no_overlap(
                    array, what, as_array(array_like, name.name), f"argument '{name.name}'"
                )
    return updates


def not_contiguous(what: str) -> InvalidValue:
    return InvalidValue(
        f"{what} must be C-contiguous: the result depends on its strides, through `as_strided` or "
        "a write to a reshape that NumPy might copy. Pass np.ascontiguousarray of it"
    )


def _lie_apart(given: Sequence[Any]) -> bool:
    """Whether these are dense arrays with no byte in common. It spares a model with many caches a
    test of every pair."""
    if not all(type(value) is np.ndarray and value.flags.c_contiguous for value in given):
        return False
    spans = sorted((address(array), array.nbytes) for array in given)
    return all(start + size <= following for (start, size), (following, _) in pairwise(spans))


def mark_written(signature: Signature, given: Sequence[Any], out: Any) -> None:
    """Tells autograd of each argument that a call writes. This comes after the checks, and before
    the launch, which may fail when it has written some of them."""
    if out is None and not signature.updated:
        return
    written = {f"argument '{signature.inputs[n].name}'": given[n] for n in signature.updated}
    outputs = [] if out is None else listed(out, len(signature.results))
    written |= {f"out[{n}]" if outputs[1:] else "out": value for n, value in enumerate(outputs)}
    pytorch.mark_written(written)


def write_back(updates: Mapping[int, Array], inputs: Sequence[Array]) -> None:
    """Copies updates back to the arguments that were not dense, and so were passed as copies."""
    for number, array in updates.items():
        if address(array) != address(inputs[number]):
            array[...] = inputs[number]


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):
        raise OutOfMemory(f"no memory for an array of {dtype} with shape {shape}") from None


def checked_outputs(
    signature: Signature, out: Any, shapes: Sequence[tuple[int, ...]], inputs: Sequence[Any]
) -> list[Array]:
    signature.check_takes_out()
    given = listed(out, len(shapes))
    others = [
        (f"argument '{p.name}'", value if type(value) is np.ndarray else as_array(value, p.name))
        for p, value in zip(signature.inputs, inputs, strict=True)
        if type(value) not in _PLAIN
    ]
    for number, (result, shape) in enumerate(zip(signature.results, shapes, strict=True)):
        what = "out" if len(given) == 1 else f"out[{number}]"
        array = given[number] = _checked_output(given[number], result, shape, what)
        for name, other in others:
            _check_no_overlap(array, what, other, name)
        others.append((what, array))
    return given


def _check_no_overlap(array: Array, what: str, other: Array, name: str) -> None:
    if np.may_share_memory(array, other) and _overlaps(array, other):
        raise InvalidValue(f"{what} overlaps {name}; pass a separate array")


def _checked_output(
    value: Any, result: Parameter, shape: tuple[int, ...] | None, what: str
) -> Array:
    if isinstance(value, np.generic):
        raise InvalidType(f"{what}: a NumPy scalar cannot be written to")
    array = value if type(value) is np.ndarray else as_array(value, what)
    if array.dtype != result.dtype:
        raise InvalidType(f"{what}: expected dtype {result.dtype}, got {array.dtype}")
    if shape is not None and array.shape != shape:
        raise InvalidValue(f"{what}: expected shape {shape}, got {array.shape}")
    if not array.flags.writeable:
        raise InvalidValue(f"{what} is read-only")
    if not array.flags.c_contiguous and overlaps_itself(array.shape, array.strides, array.itemsize):
        raise InvalidValue(f"{what} overlaps itself, as a broadcast view does")
    return array


def _overlaps(first: Array, second: Array) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=10_000))  # pyright: ignore
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(shape: Sequence[int], strides: Sequence[int], item: int) -> bool:
    reach = item
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False
