"""What the operators share: direct calls, and checks that name the argument."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from qcc.api.just_in_time import jit
from qcc.frontend.builders import conform
from qcc.frontend.graph import at_user_line
from qcc.frontend.trace.tensor import Tensor, node
from qcc.runtime import pytorch
from qcc.runtime.gpu.frameworks import framework_of
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import DType
from qcc.symbolic.expr import ONE

F = TypeVar("F", bound=Callable[..., Any])


def operator(
    *arrays: str, check: Callable[[dict[str, Any]], None] | None = None
) -> Callable[[F], F]:
    """Makes a function an operator, which works in a trace and directly on arrays. The function
    gets the arguments that `arrays` names as tensors, or None. `check` sees them first, while they
    may still have values, and may replace them."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)

        @functools.cache
        def compiled(target: str) -> Callable[..., Any]:
            return jit(function, target=target)

        @pytorch.untraced
        @at_user_line()
        @functools.wraps(function)
        def call(*given: Any, **named: Any) -> Any:
            try:
                values = signature.bind(*given, **named).arguments
            except TypeError as error:
                raise InvalidType(f"{function.__name__}: {error}") from None
            optional = {name for name, p in signature.parameters.items() if p.default is None}
            present = {
                n: _array(values[n], n)
                for n in arrays
                if values.get(n) is not None or n not in optional
            }
            # To `jit`, a NumPy scalar is an input, and these are options.
            values = {n: v.item() if isinstance(v, np.generic) else v for n, v in values.items()}
            if check:
                check(present)
            if any(isinstance(value, Tensor) for value in present.values()):
                return function(**values | {name: Tensor(node(v)) for name, v in present.items()})
            on_gpu = any(framework_of(value, name) for name, value in present.items())
            return compiled("cuda" if on_gpu else "host")(**values | present)

        call.__dict__["compiled"] = compiled
        return cast(F, call)

    return decorate


def _array(value: Any, name: str) -> Any:
    if type(value) is float:
        return np.float32(value)
    if not (isinstance(value, Tensor | np.generic) or hasattr(value, "__dlpack__")):
        raise InvalidType(f"{name} must be an array, got {type(value).__name__}")
    return value


def expect_dtype(name: str, dtype: Any, allowed: Sequence[DType]) -> DType:
    try:
        if (known := dtypes.as_dtype(dtype)) in allowed:
            return known
    except InvalidType:
        known = dtype
    raise InvalidType(f"{name}: the dtype must be {_either(allowed)}, got {known}")


def expect_shape(name: str, tensor: Tensor, *allowed: shapes.Shape) -> None:
    """Refuses a shape that cannot be one of those allowed. A run-time size that must equal another
    becomes a condition of the call."""
    given = tensor.node.shape
    if given in allowed:
        return
    wanted = _either([shapes.show(shape) for shape in dict.fromkeys(allowed)])
    why = f"{name}: the shape must be {wanted}, got {shapes.show(given)}"
    possible = [
        shape
        for shape in allowed
        if len(shape) == len(given)
        and all(a == b or a.variables or b.variables for a, b in zip(shape, given, strict=True))
    ]
    if not possible:
        raise InvalidValue(why)
    conform.to_shape(tensor.node, min(possible, key=lambda shape: shape.count(ONE)), why)


def _either(items: Sequence[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} or {last}" if others else last
