"""Turns Dynamo's graph into a functional ATen graph without AOTAutograd, where none is needed.

AOTAutograd runs every call of a graph twice on fake tensors, which with symbolic sizes is most of a
compile. A model's layers repeat a few dozen distinct calls, so here each is traced once, and the
others copy its operators and share its fake tensors. The result also needs no wrapper at run time.

That suits a graph of plain tensors that needs no gradient. It may write a tensor if no other view
of that is read afterwards. As with AOTAutograd, a write to an input becomes a `copy_` at the end.
"""

import logging
import operator
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from qcc.frontend.aten import storage
from qcc.frontend.aten.importer import fake_of, is_scalar
from qcc.frontend.aten.subgraph import COPY, ORIGINAL
from qcc.frontend.aten.symbols import Symbolic, expression
from qcc.torch import call_templates, numbers
from qcc.torch.call_templates import NeedsAutograd, Returned, Template

_LOGGER = logging.getLogger("qcc.torch")
_PROVENANCE = "stack_trace", "nn_module_stack", "source_fn_stack"
_LITERALS = (
    bool | int | float | complex | str | None | type(...)
    | torch.dtype | torch.device | torch.layout | torch.memory_format
)  # fmt: skip


def functional_graph(module: fx.GraphModule, examples: Sequence[Any]) -> fx.GraphModule | None:
    """Returns a graph with the same inputs and results, or None if it takes AOTAutograd."""
    context = TracingContext.try_get()
    if context is None or not _is_plain_inference(module.graph, examples):
        return None
    fake_mode: Any = context.fake_mode
    with ExitStack() as modes:
        modes.enter_context(fake_mode)
        modes.enter_context(enable_python_dispatcher())
        modes.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        try:
            return _Expander(module.graph, fake_mode.shape_env).expanded()
        except Exception:  # if the graph itself is at fault, AOTAutograd says so in its own words
            _LOGGER.debug("qcc: a graph goes through AOTAutograd", exc_info=True)
            return None


def _is_plain_inference(graph: fx.Graph, examples: Sequence[Any]) -> bool:
    given = [x for x in examples if isinstance(x, torch.Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in given):
        return False
    if any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in given):
        return False
    return not torch._C._is_any_autocast_enabled() and all(map(_is_plain_node, graph.nodes))


def _is_plain_node(node: fx.Node) -> bool:
    """A call with no value changes some state of PyTorch's, such as whether gradients are on."""
    if node.op == "output" or node.target in (operator.setitem, torch._C._log_api_usage_once):
        return True
    return (
        node.op in ("placeholder", "call_function", "call_method")
        and node.meta.get("example_value") is not None
        and not storage.reads_storage(node)
    )


@dataclass
class _Storage:
    input: fx.Node | None
    """The input that it belongs to. That is then its first view."""
    views: list["_Tensor"] = field(default_factory=list["_Tensor"])


@dataclass(eq=False)
class _Tensor:
    """A tensor of Dynamo's graph. A write gives it a new node."""

    node: fx.Node
    storage: _Storage
    requires_grad: bool
    last_use: int = -1

    def __post_init__(self) -> None:
        self.storage.views.append(self)


class _Expander:
    def __init__(self, source: fx.Graph, shape_env: Any):
        self._source, self._shape_env = source, shape_env
        self._graph, self._root = fx.Graph(), torch.nn.Module()
        self._positions = {node: position for position, node in enumerate(source.nodes)}
        self._values: dict[fx.Node, Any] = {}
        """A `_Tensor`, a number or a sequence of those, for each node of Dynamo's graph."""
        self._numbers = numbers.NumberNodes(self._graph)
        self._templates: dict[Hashable, Template] = {}
        self._first_copies: dict[fx.Node, fx.Node] = {}
        self._input_fakes: dict[Hashable, torch.Tensor] = {}
        self._layouts: dict[fx.Node, Hashable] = {}
        """The layout of each tensor in the new graph."""
        self._template_layouts: dict[fx.Node, Hashable] = {}
        self._written: dict[fx.Node, _Tensor] = {}
        """The inputs that have new values."""

    def expanded(self) -> fx.GraphModule:
        self._refuse_sizes_from_data()
        for number, node in enumerate(self._source.find_nodes(op="placeholder")):
            self._define(node, self._input(node, f"arg{number}_1"))
        for node in self._source.nodes:
            if node.op.startswith("call"):
                self._define(node, self._evaluate(node))
        for target, tensor in self._written.items():
            self._graph.call_function(COPY, (target, tensor.node)).meta["val"] = fake_of(target)
        self._graph.output(fx.map_arg(self._source.output_node().args[0], self._result))
        self._refuse_sizes_from_data()
        return fx.GraphModule(self._root, self._graph)

    def _refuse_sizes_from_data(self) -> None:
        if free_unbacked_symbols(list(self._shape_env.var_to_range)):
            raise NeedsAutograd("it reads a number from a tensor")

    def _define(self, node: fx.Node, value: Any) -> None:
        self._values[node] = value
        last_use = max((self._positions[user] for user in node.users), default=-1)
        for leaf in pytree.tree_leaves(value):
            if isinstance(leaf, _Tensor):
                leaf.last_use = max(leaf.last_use, last_use)

    def _input(self, node: fx.Node, name: str) -> Any:
        made, example = self._graph.placeholder(name), node.meta["example_value"]
        if isinstance(example, torch.SymInt):
            made.meta["val"] = example
            self._numbers.add_input(made)
            return example
        if type(example) is not FakeTensor:
            raise NeedsAutograd("an input is no plain tensor")
        numbers.specialize_settled_float(node)
        layout = self._layouts[made] = call_templates.layout_key(example)
        if layout not in self._input_fakes:
            self._input_fakes[layout] = call_templates.stand_in(example)
        made.meta["val"] = self._input_fakes[layout]
        return _Tensor(made, _Storage(made), example.requires_grad)

    def _evaluate(self, node: fx.Node) -> Any:
        if node.target is torch._C._log_api_usage_once:
            return None
        example = node.meta.get("example_value")
        if node.target is not operator.setitem and numbers.are_numbers(example):
            return example  # arithmetic on sizes, whose value says all
        given: Any = fx.map_arg(node.args, self._values.__getitem__)
        if node.target is operator.getitem and isinstance(given[0], tuple | list):
            return given[0][given[1]]
        return self._expand(node)

    def _expand(self, node: fx.Node) -> Any:
        operands: dict[Hashable, Any] = {}
        arguments = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        key = node.op, node.target, self._key(arguments, operands)
        if key not in self._templates:
            self._templates[key] = self._trace(node, arguments, operands)
        template, given = self._templates[key], list(operands.values())
        made = self._instantiate(template, given, node)
        if template.written is not None:
            self._write(given[template.written], made.pop(), self._positions[node])
        return _results(template, given, made)

    def _key(self, value: Any, operands: dict[Hashable, Any]) -> Hashable:
        """Returns what equal arguments share, and adds their tensors and symbols to `operands`."""
        if isinstance(value := numbers.simplified(value), _Tensor):
            operands.setdefault(value, value)
            return list(operands).index(value), self._layouts[value.node], value.requires_grad
        if isinstance(value, Symbolic):
            operands.setdefault(expression(value), value)
            return type(value), expression(value)
        if isinstance(value, _LITERALS):
            return repr(value)  # which tells 1 from 1.0, and 0.0 from -0.0
        if isinstance(value, slice):
            return slice, self._key((value.start, value.stop, value.step), operands)
        if isinstance(value, dict):
            return dict, self._key(list(value.items()), operands)
        if isinstance(value, tuple | list):
            return type(value), *(self._key(item, operands) for item in value)
        raise NeedsAutograd(f"a call takes a {type(value).__name__}")

    def _trace(self, node: fx.Node, arguments: Any, operands: dict[Hashable, Any]) -> Template:
        def call(traced: Sequence[Any]) -> Any:
            by_operand = dict(zip(operands, traced, strict=True))

            def replaced(value: Any) -> Any:
                if isinstance(value := numbers.simplified(value), Symbolic):
                    return by_operand[expression(value)]
                return by_operand[value] if isinstance(value, _Tensor) else value

            given: Any = map_aggregate(arguments, replaced)
            (args, named), target = given, node.target
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **named)
            return target(*args, **named)

        return call_templates.trace(call, list(map(_traced_as, operands.values())))

    def _instantiate(self, template: Template, operands: Sequence[Any], call: fx.Node) -> list[Any]:
        """Copies a template's operators, and returns the nodes of its results."""
        graph = template.module.graph
        pairs = zip(graph.find_nodes(op="placeholder"), operands, strict=True)
        copies = {node: x.node for node, x in pairs if isinstance(x, _Tensor)}
        provenance = {key: call.meta[key] for key in _PROVENANCE if key in call.meta}

        def operand(node: fx.Node) -> Any:
            return copies[node] if node in copies else self._numbers.argument(fake_of(node))

        for node in graph.nodes:
            if node.op == "get_attr":
                copies[node] = self._literal(template.module, node)
            elif node.op == "call_function" and not is_scalar(node):
                copies[node] = copy = self._copy(
                    node, *fx.map_arg((node.args, node.kwargs), operand)
                )
                copy.meta |= provenance
        results: Any = graph.output_node().args[0]
        for node in results:
            if node not in self._template_layouts:
                self._template_layouts[node] = call_templates.layout_key(fake_of(node))
            self._layouts[copies[node]] = self._template_layouts[node]
        return [copies[node] for node in results]

    def _copy(self, node: fx.Node, args: Any, named: Any) -> fx.Node:
        target: Any = node.target
        if not (target is operator.getitem or isinstance(target, torch._ops.OpOverload)):
            raise NeedsAutograd("it has an effect, or a graph inside")
        copy = self._graph.call_function(target, args, named)
        copy.meta["val"] = fake_of(node)
        copy.meta[ORIGINAL] = self._first_copies.setdefault(node, copy).name
        return copy

    def _literal(self, owner: fx.GraphModule, node: fx.Node) -> fx.Node:
        if node not in self._first_copies:
            name = f"_tensor_constant{len(self._root._buffers)}"
            self._root.register_buffer(name, getattr(owner, str(node.target)))
            self._first_copies[node] = made = self._graph.get_attr(name)
            made.meta["val"] = fake_of(node)
        return self._first_copies[node]

    def _write(self, tensor: _Tensor, value: fx.Node, position: int) -> None:
        if tensor.storage.input and tensor is not tensor.storage.views[0]:
            raise NeedsAutograd("it writes a view of an input")
        if any(view is not tensor and view.last_use > position for view in tensor.storage.views):
            raise NeedsAutograd("it writes a tensor, and then reads another view of it")
        if self._layouts[value] != self._layouts[tensor.node]:
            raise NeedsAutograd("an operator's functional form gives another layout")
        tensor.node = value
        if tensor.storage.input:
            self._written[tensor.storage.input] = tensor

    def _result(self, node: fx.Node) -> Any:
        value = self._values[node]
        if not isinstance(value, _Tensor):
            return self._numbers.argument(value)
        if value.storage.input not in self._written:
            return value.node
        if value is not self._written[value.storage.input]:
            raise NeedsAutograd("it returns a view of an input that it writes")
        return value.storage.input


def _traced_as(operand: Any) -> Any:
    if not isinstance(operand, _Tensor):
        return operand
    # `matmul` decomposes differently for a weight, even with gradients off.
    return call_templates.stand_in(fake_of(operand.node)).requires_grad_(operand.requires_grad)


def _results(template: Template, operands: Sequence[Any], nodes: Sequence[fx.Node]) -> Any:
    storages = {n: x.storage for n, x in enumerate(operands) if isinstance(x, _Tensor)}
    remaining = iter(nodes)

    def result(leaf: Any) -> Any:
        if not isinstance(leaf, Returned):
            return leaf
        node = next(remaining)
        if leaf.operand is not None:
            return operands[leaf.operand]
        shared = storages.setdefault(leaf.storage, _Storage(None))
        return _Tensor(node, shared, leaf.requires_grad)

    return pytree.tree_unflatten(map(result, template.leaves), template.tree)
