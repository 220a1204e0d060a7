"""Decides which nodes of a functional graph qcc compiles, and groups them.

Besides what qcc lacks, PyTorch keeps the arithmetic on sizes, its assertions, and each view whose
result leaves qcc's part. Such views cost nothing, and give results the strides and the aliases that
they have in eager mode.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.utils.fuser_utils import fuse_by_partitions
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import CeilToInt, FloorToInt, RoundToInt, TruncToInt

from qcc.frontend.aten import subgraph, tensors
from qcc.frontend.aten.importer import (
    ASSERT,
    fake_of,
    is_from_data,
    is_lowered,
    is_scalar,
    target_of,
)
from qcc.frontend.aten.subgraph import COPY, POSITION
from qcc.frontend.aten.symbols import expression
from qcc.torch import numbers

_METADATA = "sym_size", "sym_numel", "sym_stride", "sym_storage_offset"
_BOOKKEEPING = (
    "_assert",
    "_linalg_check",
    "sym_constrain",
    "_record_function",
    "set_",
    "resize_storage_bytes_",
)
_ROUNDINGS = TruncToInt, FloorToInt, CeilToInt, RoundToInt
_PREFIX = "piece"


def _name(node: fx.Node) -> str:
    return getattr(target_of(node), "__name__", "")


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(fake_of(node)) if isinstance(leaf, torch.Tensor)]


def device_of(graph: fx.Graph) -> torch.device:
    devices = (tensor.device for node in graph.nodes for tensor in _tensors(node))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def specialize(graph: fx.Graph) -> None:
    """Has PyTorch guard the sizes that qcc's kernels need fixed, and that models never vary."""
    for node in graph.nodes:
        given: Any = node.args
        if _name(node).startswith("convolution."):
            list(map(int, fake_of(given[1]).shape))
        elif _name(node).startswith("_scaled_dot_product"):
            [int(fake_of(x).shape[axis]) for x in given[:3] for axis in (1, 3)]


def symbol_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Returns a node for each number that the sizes are made of: the symbols, and the integers
    that are rounded from floats, as in `int(0.8 * n)`, which Python computes at each call.

    Sizes of intermediate tensors come from those too, so none is stored only to be measured."""
    inputs = graph.find_nodes(op="placeholder")
    found = {expression(fake_of(n)): n for n in inputs if isinstance(fake_of(n), torch.SymInt)}
    if not (found := {size: node for size, node in found.items() if size.is_Symbol}):
        return []
    shape_env = fake_of(next(iter(found.values()))).node.shape_env

    def computed(size: Any) -> fx.Node:
        with graph.inserting_after(inputs[-1]):
            made = numbers.computed(graph, size, found)
        made.meta["val"] = shape_env.create_symintnode(size, hint=None)
        return made

    for node in [n for n in graph.nodes if _name(n).startswith(_METADATA) and is_scalar(n)]:
        if (size := expression(fake_of(node))).free_symbols <= found.keys():
            node.replace_all_uses_with(computed(size))
            graph.erase_node(node)
    sizes = [fake_of(n) for n in graph.nodes if isinstance(fake_of(n), torch.SymInt)]
    sizes += [
        n for node in graph.nodes for t in _tensors(node) for n in t.shape if type(n) is not int
    ]
    rounded = {part for size in set(map(expression, sizes)) for part in size.atoms(*_ROUNDINGS)}
    known = sorted((size for size in rounded if size.free_symbols <= found.keys()), key=str)
    return [*found.values(), *map(computed, known)]


def _is_view(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return getattr(source.target, "is_view", False) and not _name(source).startswith("lift_fresh")


def _is_pytorchs(node: fx.Node) -> bool:
    """Whether a node is no arithmetic that qcc lacks, though it stays in PyTorch."""
    is_ours = getattr(target_of(node), "namespace", None) == "qcc"
    is_read = is_scalar(node) and not any(map(_tensors, node.all_input_nodes))
    return (
        is_ours
        or is_read
        or node.target is COPY
        or _name(node).startswith(_BOOKKEEPING + _METADATA)
    )


def _device_problem(node: fx.Node, device: torch.device) -> str | None:
    """A GPU's operators also take numbers from the CPU."""
    operands = [
        t for source in node.all_input_nodes for t in _tensors(source) if t.ndim or not t.is_cpu
    ]
    other = next((t.device for t in (*_tensors(node), *operands) if t.device != device), None)
    return other and f"it has a tensor on {other}, and the graph is compiled for {device}"


def choose(
    graph: fx.Graph, symbols: Sequence[fx.Node], device: torch.device, fast: bool
) -> tuple[dict[fx.Node, str], list[fx.Node]]:
    """Returns what qcc lacks, with the causes, and the nodes that it compiles."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    causes = subgraph.refusals(list(graph.nodes), list(map(fake_of, symbols)), fast)
    causes |= {node: "it makes a number of a tensor" for node in calls if is_scalar(node)}
    causes |= {node: why for node in calls if (why := _device_problem(node, device))}
    inside = dict.fromkeys(node for node in calls if node not in causes)
    for node in [n for n in inside if n.target is operator.getitem and n.args[0] not in inside]:
        del inside[node]
    for node in [n for n in inside if n.target is ASSERT and not is_from_data(n)]:
        del inside[node]
    _peel_views(graph, inside)
    for node in reversed(calls):  # sizes from data, unless PyTorch needs them
        if is_scalar(node) and is_from_data(node) and not is_lowered(node):
            inside |= dict.fromkeys([node] * all(user in inside for user in node.users))
    lacking = {
        node: why
        for node, why in causes.items()
        if not (_is_pytorchs(node) or _is_view(node) or node.target is operator.getitem)
    }
    if all(
        node in inside or _is_view(node) or is_scalar(node) or node.target is COPY for node in calls
    ):
        inside |= dict.fromkeys(_updates_in_place(graph, inside))
    return lacking, [node for node in graph.nodes if node in inside]


def _peel_views(graph: fx.Graph, inside: dict[fx.Node, None]) -> None:
    """Leaves to PyTorch each view that it reads. One that qcc reads too is then made twice."""
    for node in [node for node in reversed(inside) if _is_view(node)]:
        outside = [user for user in node.users if user not in inside and user.target is not COPY]
        outside += [user for user in node.users if user.target is COPY and user.args[0] is node]
        if len(outside) == len(node.users):
            del inside[node]
        elif outside:
            with graph.inserting_after(node):
                copy = graph.node_copy(node)
            node.replace_all_uses_with(copy, outside.__contains__)


def _updates_in_place(graph: fx.Graph, inside: Mapping[fx.Node, None]) -> list[fx.Node]:
    """Returns the copies into inputs that qcc can make itself, which spares a cache being
    copied."""
    found: list[fx.Node] = []
    for copy in graph.find_nodes(op="call_function", target=COPY):
        target, source = cast(Any, copy.args)[:2]
        fake, is_own = fake_of(target), all(u in inside or u is copy for u in target.users)
        is_alike = (
            source in inside
            and fake_of(source).dtype == fake.dtype
            and fake_of(source).ndim == fake.ndim
        )
        if (
            target.op == "placeholder"
            and is_own
            and is_alike
            and not copy.users
            and tensors.memory_order(fake) is not None
        ):
            found.append(copy)
    return found


def fused(module: fx.GraphModule, chosen: Sequence[fx.Node]) -> list[fx.Node]:
    """Makes submodules of the chosen nodes, as few as may be, and returns their calls."""
    inside, below = dict[fx.Node, int | None].fromkeys(chosen), set[fx.Node]()
    for position, node in enumerate(module.graph.nodes):
        node.meta[POSITION] = position
        if any(s in below or (s in inside and node not in inside) for s in node.all_input_nodes):
            below.add(node)
    parts = [inside] * bool(inside)
    if below & inside.keys():  # the partitioner is quadratic, so it runs only where it must
        supported = create_op_support(lambda _, node: node in inside)
        partitioner = CapabilityBasedPartitioner(
            module, supported, allows_single_node_partition=True
        )
        parts = [part.nodes for part in partitioner.propose_partitions()]
    fuse_by_partitions(module, parts, _PREFIX, always_return_tuple=True)
    return [node for node in module.graph.nodes if node.op == "call_module"]
