"""What qcc owes to PyTorch's autograd and compiler. PyTorch is never imported here: a caller who
has tensors has imported it already."""

import sys
from collections.abc import Mapping
from typing import Any

from qcc.support.errors import InvalidValue


def mark_written(values: Mapping[str, Any]) -> None:
    """Tells autograd that the tensors among these values are about to be written in place, so that
    a backward pass which saved one of them raises PyTorch's own error. The keys name the values."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return
    tensors = {
        what: value
        for what, value in values.items()
        if isinstance(value, torch.Tensor) and not value.is_inference()
    }
    for what, tensor in tensors.items():
        if tensor.grad_fn is not None and torch.is_grad_enabled():
            raise InvalidValue(
                f"{what} is part of an autograd graph, which cannot follow qcc's write to it; "
                "pass a separate tensor, or call the program under torch.no_grad()"
            )
    for tensor in tensors.values():
        torch.autograd.graph.increment_version(tensor)
