"""Traces one call of Dynamo's graph to functional ATen operators, as a template for equal calls.

`x.relu_()` becomes `relu(x)`, with a note that this is the new value of its first operand.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._prims_common import compute_required_storage_length
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from qcc.frontend.aten import tensors
from qcc.frontend.aten.symbols import Symbolic, expression


class NeedsAutograd(Exception):
    """The graph does something that only AOTAutograd keeps track of."""


def layout_key(fake: torch.Tensor) -> Hashable:
    """Returns what tensors that an operator treats alike have in common."""
    tensors.check_plain(fake)
    sizes = *fake.shape, *fake.stride(), fake.storage_offset()
    return fake.dtype, fake.device, *(n if type(n) is int else expression(n) for n in sizes)


def stand_in(fake: torch.Tensor) -> torch.Tensor:
    """Returns a tensor of the current fake mode, with the same layout in a storage of its own."""
    layout: Any = fake.shape, fake.stride(), fake.storage_offset()
    length = compute_required_storage_length(*layout)
    return torch.empty(length, dtype=fake.dtype, device=fake.device).as_strided(*layout).detach()


@dataclass(frozen=True)
class Returned:
    """A tensor among a call's results."""

    storage: int
    """The first to share its storage, counting the operands and then the returned tensors."""
    operand: int | None
    """The operand that it is, as after `contiguous()` or an operator in place."""
    requires_grad: bool


@dataclass(frozen=True)
class Template:
    module: fx.GraphModule
    """It takes the operands. It returns the tensors, and then the new value of what is written."""
    tree: pytree.TreeSpec
    leaves: Sequence[Any]
    """The flattened results: a `Returned` for each tensor, and anything else as it is."""
    written: int | None
    """The operand that it changes in place."""


def trace(call: Callable[[Sequence[Any]], Any], operands: Sequence[Any]) -> Template:
    """`operands` are distinct fake tensors and symbolic numbers."""
    found: list[Any] = []

    def functional(*given: Any) -> list[torch.Tensor]:
        wrapped_only = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
        with torch._C._ExcludeDispatchKeyGuard(wrapped_only), FunctionalTensorMode():
            own = [_wrapped(x) for x in given]
            leaves, tree = pytree.tree_flatten(call(own))
            returned = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            written = _written(own, given)
            found.extend((tree, _described(leaves, own), written))
            returned += [] if written is None else [own[written]]
            return [FunctionalTensor.from_functional(x) for x in returned]  # pyright: ignore[reportArgumentType]

    module = make_fx(functional)(*operands)
    return Template(module, *found)


def _wrapped(operand: Any) -> Any:
    return operand if isinstance(operand, Symbolic) else FunctionalTensor.to_functional(operand)


def _written(own: Sequence[Any], given: Sequence[Any]) -> int | None:
    found: list[int] = []
    functional: Any = torch
    for number, (now, before) in enumerate(zip(own, given, strict=True)):
        if isinstance(now, Symbolic):
            continue
        functional._sync(now)
        if (
            functional._functionalize_has_metadata_mutation(now.elem)
            or functional._functionalize_was_storage_changed(now.elem)
            or now.requires_grad != before.requires_grad
        ):
            raise NeedsAutograd("it changes more of a tensor than its elements")
        found += [number] * functional._functionalize_has_data_mutation(now.elem)
    if len(found) > 1:
        raise NeedsAutograd("one call writes several tensors")
    return found[0] if found else None


def _described(leaves: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    every = [*operands, *(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))]
    storages = [
        StorageWeakRef(x.untyped_storage()) if isinstance(x, torch.Tensor) else None for x in every
    ]

    def described(tensor: torch.Tensor) -> Returned:
        own = StorageWeakRef(tensor.untyped_storage())
        storage = next(n for n, other in enumerate(storages) if other and other == own)
        if tensor.requires_grad and storage >= len(operands):
            raise NeedsAutograd("it makes a tensor that requires a gradient")
        operand = next((n for n, x in enumerate(operands) if x is tensor), None)
        return Returned(storage, operand, tensor.requires_grad)

    return [described(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
