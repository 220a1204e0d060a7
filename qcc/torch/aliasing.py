"""Guards on where inputs lie in memory, which PyTorch's own guards leave out.

A functional graph is right only for the overlaps that it was traced with. A call in which an input
shares memory with one that the graph writes runs the graph as it was written. A graph that counts
from the start of a storage is compiled again for each offset.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource

from qcc.frontend.aten.subgraph import COPY
from qcc.torch import reports


def guard_storage_offsets(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="placeholder"):
        source = getattr(node, "_dynamo_source", None)
        if source is not None and isinstance(node.meta.get("example_value"), torch.Tensor):
            offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def written_inputs(graph: fx.Graph) -> list[int]:
    """Returns the positions of the inputs whose versions Dynamo's tracing has changed."""
    fakes = (node.meta.get("example_value") for node in graph.find_nodes(op="placeholder"))
    tensors = ((n, fake) for n, fake in enumerate(fakes) if isinstance(fake, torch.Tensor))
    return [number for number, fake in tensors if fake.is_inference() or fake._version]


def copied_into(graph: fx.Graph) -> list[int]:
    """Returns the positions of the inputs that a functional graph updates."""
    targets = {node.args[0] for node in graph.find_nodes(op="call_function", target=COPY)}
    return [n for n, node in enumerate(graph.find_nodes(op="placeholder")) if node in targets]


def counting_writes(compiled: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
    """A piece writes by address, which autograd and frozen weights learn of only by the version."""

    def call(*given: Any) -> Any:
        torch.autograd.graph.increment_version([given[number] for number in written])
        return compiled(*given)

    return call if written else compiled


def guarded(
    compiled: Callable[..., Any], eager: Callable[..., Any], written: Sequence[int]
) -> Callable[..., Any]:
    def call(*given: Any) -> Any:
        if not _overlap(given, written):
            return compiled(*given)
        reports.note(reports.Fallback("a call", "it writes an input that overlaps another", None))
        return eager(*given)

    return torch.compiler.disable(call) if written else compiled


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _overlap(given: Sequence[Any], written: Sequence[int]) -> bool:
    chosen = (
        (n in written, x)
        for n, x in enumerate(given)
        if type(x) in (torch.Tensor, torch.nn.Parameter)
    )
    spans = sorted(
        (*_span(x), writes) for writes, x in chosen if x.layout == torch.strided and x.numel()
    )
    end_of_any = end_of_written = 0
    for start, end, writes in spans:
        if start < (end_of_any if writes else end_of_written):
            return True
        end_of_any = max(end_of_any, end)
        end_of_written = end if writes else end_of_written
    return False
