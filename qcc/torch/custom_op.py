"""A program as an operator of PyTorch, which `torch.compile` traces with no graph break."""

import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from qcc.api.program import Program
from qcc.runtime import arguments
from qcc.runtime.nesting import built, leaves
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import COMPUTED
from qcc.symbolic.expr import Expr

_PROGRAMS: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
"""The keys are random, since PyTorch's caches keep graphs that name them from run to run."""
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "floordiv": lambda a, b: a // torch.sym_max(b, 1),
    "mod": lambda a, b: a % torch.sym_max(b, 1),
}


def _value(size: Expr, sizes: Mapping[str, Any]) -> Any:
    return size.evaluate(lambda var: sizes[str(var.key)], lambda op, a, b: _OPERATIONS[op](a, b))


def _allocate(key: str, inputs: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    """Makes the results, of real tensors or of fake ones. The program's call checks the rest."""
    signature = _PROGRAMS[key].signature
    known = {a.size: size for a, size in zip(signature.size_arguments, sizes, strict=True)}
    for parameter, tensor in zip(signature.inputs, inputs, strict=True):
        if tensor.ndim != len(parameter.shape):
            raise InvalidValue(f"expected {parameter}, got shape {tuple(tensor.shape)}")
        pairs = zip(parameter.shape, tensor.shape, strict=True)
        known = {str(size): actual for size, actual in pairs if size.variables} | known
    if all(type(size) is int for size in known.values()):
        signature.check(known)
    device = next((tensor.device for tensor in inputs if not tensor.is_cpu), "cpu")
    return [
        torch.empty(
            [_value(s, known) for s in r.shape], dtype=getattr(torch, r.dtype.name), device=device
        )
        for r in signature.results
    ]


def _write(
    key: str, read: list[torch.Tensor], written: list[torch.Tensor], sizes: list[int]
) -> None:
    """`written` has the inputs that are updated, and then the results."""
    program = _PROGRAMS[key]
    signature, sources, targets = program.signature, iter(read), iter(written)
    inputs = [
        next(targets if n in signature.updated else sources) for n in range(len(signature.inputs))
    ]
    program.call_flat(signature.join(inputs, sizes), tuple(targets) or None)


def _call(key: str, inputs: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    program = _PROGRAMS[key]
    pairs = zip(program.signature.size_arguments, sizes, strict=True)
    checked = tuple([argument.checked(size) for argument, size in pairs])
    results = _allocate(key, inputs, sizes)
    program._call_on_tensors(inputs, checked, results)  # pyright: ignore[reportPrivateUsage]
    return results


# An operator that writes its arguments may not return a list, so such a program takes two.
_CALL = torch.library.custom_op("qcc::call", _call, mutates_args=())
_ALLOCATE = torch.library.custom_op("qcc::allocate", _allocate, mutates_args=())
_WRITE = torch.library.custom_op("qcc::write", _write, mutates_args=["written"])
_CALL.register_fake(_allocate)
_ALLOCATE.register_fake(_allocate)


@torch.library.custom_op("qcc::gradient", mutates_args=())
def _gradient(of_results: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """`torch.compile` traces a backward pass that may never run, so only running it fails."""
    raise InvalidValue("a qcc program has no gradient; detach its inputs")


def _backward(context: Any, of_results: list[torch.Tensor]) -> tuple[Any, ...]:
    given = [gradient for gradient in of_results if gradient is not None]
    inputs = [_gradient(given, x) if x.is_floating_point() else None for x in context.saved_tensors]
    return None, inputs, context.sizes


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[1])
    ctx.sizes = None if inputs[2] else []


_gradient.register_fake(lambda _, like: torch.empty_like(like))
_CALL.register_autograd(_backward, setup_context=_remember)


def as_op(program: Program) -> Callable[..., Any]:
    """Returns a function that takes the program's arguments as tensors, and gives tensors. It has
    no gradient."""
    if not isinstance(program, Program):
        raise InvalidType(f"as_op takes a qcc.Program, got {type(program).__name__}")
    signature, key = program.signature, uuid.uuid4().hex
    for array in (*signature.inputs, *signature.results):
        if array.dtype not in COMPUTED:
            raise InvalidType(f"as_op takes no narrow types, and the program has {array}")
    if signature.size_elements or signature.late_results:
        raise InvalidValue("the values of this program's inputs decide its results' shapes")
    _PROGRAMS[key] = program
    names, nesting = [argument.name for argument in signature.arguments], signature.nesting
    trees, returned = nesting.trees if nesting else (dict.fromkeys(names), None)
    # These go by name, since `torch.compile` may take the integers of a closure for sizes.
    roles = {
        p.name: "written" if n in signature.updated else "read"
        for n, p in enumerate(signature.inputs)
    }

    def operator(*given: Any, **named: Any) -> Any:
        pairs = zip(trees.items(), arguments.by_position(list(trees), given, named), strict=True)
        flat = [leaf for (name, tree), value in pairs for leaf in leaves(tree, value, name)]
        parts: dict[str, list[Any]] = {"read": [], "written": [], "size": []}
        for name, value in zip(names, flat, strict=True):
            if name in roles and not isinstance(value, torch.Tensor):
                raise InvalidType(f"argument '{name}' must be a tensor, got {type(value).__name__}")
            parts[roles.get(name, "size")].append(value)
        read, written, sizes = parts.values()
        if written:
            inputs = [value for name, value in zip(names, flat, strict=True) if name in roles]
            results = _ALLOCATE(key, inputs, sizes)
            _WRITE(key, read, [*written, *results], sizes)
        else:
            results = _CALL(key, read, sizes)
        return built(returned, iter(results)) if returned else arguments.returned(results)

    vars(operator)["program"] = program  # which keeps it alive
    return operator
