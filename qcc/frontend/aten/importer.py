"""Lowers the nodes of a functional FX graph, decomposing those that have no lowering."""

import operator
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import snapshot_fake
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from qcc.frontend.aten import control, decompositions, operators, tensors, weights
from qcc.frontend.aten.operation import Declined, Lowering, Operation, converted
from qcc.frontend.aten.symbols import Symbolic, Symbols, expression
from qcc.frontend.builders import conform, views
from qcc.frontend.graph import Node, ancestry, owned_constant, recording, solver
from qcc.frontend.origins import Origin
from qcc.support.errors import Error, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import Array

ASSERT = torch.ops.aten._assert_scalar.default
_DEEPEST = 12
_FRAME = re.compile(r'File "([^"]*)", line (\d+)')
_NO_MODULES = ("L", "G", "self", "fn", "_modules", "getattr")
_TORCH = str(Path(torch.__file__).parent)


def source_line(node: fx.Node) -> tuple[str, int] | None:
    """Returns the innermost line outside PyTorch that made a node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [
        (file, int(line)) for file, line in frames if not file.startswith((f"{_TORCH}/", "<eval"))
    ]
    return own[-1] if own else None


def _origin(node: fx.Node) -> Origin | None:
    """Adds the path of the innermost module, which Dynamo spells `L['self'].layers[0].mlp`."""
    line, modules = source_line(node), list((node.meta.get("nn_module_stack") or {}).values())
    parts = re.findall(r"\w+", modules[-1][0]) if modules else []
    name = ".".join(part for part in parts if part not in _NO_MODULES)
    return Origin(*(line or ("", 0)), name=name) if line or name else None


def fake_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_scalar(node: fx.Node) -> bool:
    return isinstance(fake_of(node), Symbolic | int | float)


def is_from_data(node: fx.Node) -> bool:
    """Whether a node is a number that depends on a tensor's values, or an assertion about one."""
    source: Any = node.args[0] if node.target is ASSERT else node
    fake = fake_of(source) if isinstance(source, fx.Node) else None
    return isinstance(fake, Symbolic) and bool(free_unbacked_symbols(fake))


def is_lowered(node: fx.Node) -> bool:
    """Arithmetic on sizes is not, since its value says all. `item` makes a new size, though."""
    is_item = getattr(node.target, "_opname", None) in ("item", "_local_scalar_dense")
    return node.op == "call_function" and (not is_scalar(node) or (is_item and is_from_data(node)))


def is_bookkeeping(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "").startswith(("_assert_tensor_meta", "sym_constrain"))


def note_bodies(module: fx.GraphModule) -> None:
    """Gives each node that names a nested graph that graph, which copies of the node then keep."""
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(body := operator.attrgetter(str(node.target))(module), fx.GraphModule):
            note_bodies(body)
            node.meta["val"] = body


def described(refused: Mapping[fx.Node, str]) -> str:
    """Returns a line for each operator and cause, with the first place where it is used."""
    lines: dict[tuple[str, str], str] = {}
    for node, why in refused.items():
        place = " at {}:{}".format(*line) if (line := source_line(node)) else ""
        lines.setdefault((operator_name(node), why), f"\n  {operator_name(node)}{place}: {why}")
    return "".join(lines.values())


def target_of(node: fx.Node) -> Any:
    """Looks through the wrappers that functionalization puts around effects and mutations."""
    return next((a for a in (node.target, *node.args) if isinstance(a, OpOverload)), node.target)


def operator_name(node: fx.Node) -> str:
    target = target_of(node)
    return (
        str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", str(target))
    )


class Importer:
    """It works under a solver. `values` must be given the inputs, and `symbols` their sizes."""

    def __init__(self, fast: bool):
        self.fast, self.symbols = fast, Symbols()
        self.names: dict[Node, str] = {}
        """The model's names for its constants."""
        self.values: dict[fx.Node, Any] = {}
        self.refused: dict[fx.Node, str] = {}
        self._made: dict[Hashable, Any] = {}
        self._of_memory: set[Any] = set()
        """The symbols from data that stand for strides and offsets, which qcc's tensors lack."""

    def define_constant(self, node: fx.Node, array: Array, name: str | None) -> None:
        self.values[node] = value = weights.narrowed(array)
        if name:
            self.names |= {source: name for source in ancestry([value]) if source.is_weight}

    def run(self, nodes: Iterable[fx.Node]) -> None:
        """Goes on after a refusal, so that all of them are found."""
        for node in nodes:
            line, restore = _origin(node), solver().checkpoint()
            try:
                with recording(lambda made, line=line: setattr(made, "line", line)):
                    self.values[node] = self._lowered(node)
                bound = node.meta.get("unbacked_bindings") or ()
                self._of_memory.update(filter(self.symbols.is_new, bound))
            except Error as error:
                restore()
                self.refused[node] = str(error)
                self.values[node] = pytree.tree_map(self.stand_in, fake_of(node))

    def stand_in(self, fake: Any) -> Node | None:
        """Returns an input like a tensor, or None if qcc has no such tensors."""
        try:
            if isinstance(fake, torch.Tensor):
                tensors.check_plain(fake)
                return Node("input", (), tensors.dtype_of(fake.dtype), self.symbols.shape(fake))
        except Error:
            pass
        return None

    def _lowered(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            source, number = node.args
            return self.values[source][number]  # pyright: ignore
        fakes = _distinct_fakes(node)
        known = {id(fake): self.values.get(source) for source, fake in fakes.items()}
        given, named = fx.map_arg((node.args, node.kwargs), fakes.__getitem__)
        if node.target is ASSERT:
            guard = expression(given[0])
            if guard.free_symbols & self._of_memory:
                return None
            why = f"the model asserts that {self.symbols.shown(guard)}"
            return self.symbols.require(guard, why)
        if not isinstance(node.target, OpOverload):
            if not (lower := control.LOWERINGS.get(operator_name(node))):
                raise InvalidValue("it is no ATen operator")
            return self.fitted(lower(self._nested, *self._argument(given, known)), fake_of(node))
        if (made := self._made.get(key := self._key(node))) is None:
            made = self._made[key] = self.call(
                node.target, given, named, lambda: fake_of(node), known, 0
            )
        for user in (u for u in node.users if u.target is operator.getitem and u.users):
            if made[user.args[1]] is None and fake_of(user) is not None:
                raise InvalidValue(f"qcc does not compute its result {user.args[1]}")
        return made

    def _nested(self, module: fx.GraphModule, given: Sequence[Any]) -> list[Any]:
        """Lowers a branch or a body. What is made or learned there means nothing outside it."""
        inner = Importer(self.fast)
        inner.symbols.known |= self.symbols.known
        inner.symbols.floats |= self.symbols.floats
        inner.names, nodes = self.names, module.graph.nodes
        for node, value in zip(module.graph.find_nodes(op="placeholder"), given, strict=True):
            inner.values[node] = inner.fitted(control.as_node(value), fake_of(node))
        for node in module.graph.find_nodes(op="get_attr"):
            if isinstance(tensor := operator.attrgetter(node.target)(module), torch.Tensor):
                inner.define_constant(node, tensors.copied(tensor), None)
        inner.run(node for node in nodes if is_lowered(node) and not is_bookkeeping(node))
        if inner.refused:
            raise InvalidValue("in its graph," + described(inner.refused).replace("\n ", ""))
        return list(map(inner.result, pytree.tree_leaves(module.graph.output_node().args)))

    def result(self, output: Any) -> Node:
        if isinstance(output, fx.Node) and not is_scalar(output):
            return self.values[output]
        number = fake_of(output) if isinstance(output, fx.Node) else output
        return control.as_node(self.symbols.value(number))

    def _key(self, node: fx.Node) -> Hashable:
        """Equal calls share their result. torchao quantizes one input anew for Q, K and V."""

        def named(source: fx.Node) -> Any:
            value = self.values.get(source)
            return (
                f"%{value.serial}"
                if isinstance(value, Node)
                else fake_of(source)
                if is_scalar(source)
                else source
            )

        # `as_strided` reads the memory behind its argument, which the value does not describe.
        return node.target, node if "strided" in str(node.target) else repr(
            fx.map_arg((node.args, node.kwargs), named)
        )

    def call(
        self, op: OpOverload, given: Sequence[Any], named: Mapping[str, Any],
        result: Callable[[], Any], known: dict[int, Any], depth: int,
    ) -> Any:  # fmt: skip
        """Lowers one operator. `known` has the node of each fake tensor, by its identity."""
        if op._schema.is_mutable:
            raise InvalidValue("it writes to a tensor in place")
        why = "qcc has no such operator"
        if lowering := _lowering(op):
            try:
                return self._by_lowering(lowering, op, given, named, result(), known)
            except Declined as error:
                why = str(error)
        if depth < _DEEPEST and (decompose := _decomposition(op)):
            made = _Decomposing(self, known, depth + 1).run(decompose, given, named)
            if made is not NotImplemented:
                return self.fitted(made, result())
        raise InvalidValue(why)

    def _by_lowering(
        self, lowering: Lowering, op: OpOverload, given: Sequence[Any], named: Mapping[str, Any],
        result: Any, known: dict[int, Any],
    ) -> Any:  # fmt: skip
        declared = op._schema.arguments
        fakes = [*given, *(named.get(a.name, a.default_value) for a in declared[len(given) :])]
        values = {a.name: self._argument(f, known) for a, f in zip(declared, fakes, strict=True)}
        operation = Operation(op._opname, values, fakes, result, self.symbols, self.fast)
        is_tensor = isinstance(result, torch.Tensor)
        if is_tensor and not operation.binds_sizes and 0 in operation.shape:
            return self.fitted(None, result)
        return self.fitted(lowering(operation), result)

    def _argument(self, value: Any, known: dict[int, Any]) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(item, known) for item in value]
        if isinstance(value, Symbolic):
            return self.symbols.value(value)
        if isinstance(value, complex):
            raise InvalidValue("qcc has no complex numbers")
        if not isinstance(value, torch.Tensor):
            return value
        if (node := known.get(id(value))) is not None:
            return node
        tensors.check_plain(value)
        self.symbols.shape(value)
        if (real := value.constant if isinstance(value, FakeTensor) else value) is None:
            raise InvalidValue("qcc cannot take one of its arguments")
        return owned_constant(tensors.copied(real))

    def fitted(self, made: Any, fake: Any) -> Any:
        """Gives results the dtypes and the shapes of PyTorch's."""
        if isinstance(fake, tuple | list):
            parts = [*made, *[None] * len(fake)]
            return [self.fitted(part, item) for part, item in zip(parts, fake, strict=False)]
        if isinstance(fake, Symbolic) and made and self.symbols.is_new(fake):
            self.symbols.bind(fake, made)
        if not isinstance(fake, torch.Tensor):
            return None
        tensors.check_plain(fake)
        for theirs, ours in zip(fake.shape, made.shape if made else (), strict=False):
            if self.symbols.is_new(theirs):
                self.symbols.known[expression(theirs)] = ours
        shape, dtype = self.symbols.shape(fake), tensors.dtype_of(fake.dtype)
        if 0 in shape:
            return views.broadcast_to(converted(0, dtype), shape)
        if made is None:
            return None
        if len(made.shape) != len(shape):
            made = views.reshape(made, shape)
        if made.shape != shape:
            why = f"its result has shape {shapes.show(made.shape)}, not {shapes.show(shape)}"
            if (made := conform.to_shape(made, shape, why)).shape != shape:
                raise InvalidValue(why)
        return converted(made, dtype)


def _distinct_fakes(node: fx.Node) -> dict[fx.Node, Any]:
    """Repeated calls share their fake tensors, but an operator's arguments go by identity."""
    fakes: dict[fx.Node, Any] = {}
    seen: set[int] = set()
    for source in node.all_input_nodes:
        fake = fake_of(source)
        fakes[source] = snapshot_fake(fake) if id(fake) in seen and torch.is_tensor(fake) else fake
        seen.add(id(fake))
    return fakes


def _lowering(op: OpOverload) -> Lowering | None:
    name = op._opname if op.namespace == "aten" else f"{op.namespace}::{op._opname}"
    table = operators.LOWERINGS
    return table.get(f"{name}.{op._overloadname}") or table.get(name)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return {**decomposition_table, **core_aten_decompositions(), **decompositions.TABLE}


def _decomposition(op: OpOverload) -> Callable[..., Any] | None:
    if op._can_decompose():
        return op.decompose
    return _decompositions().get(op)


class _Needed(InvalidValue):
    """Names the innermost operator of a decomposition that qcc lacks."""


class _Decomposing(TorchDispatchMode):
    """Runs a decomposition on fake tensors, and lowers each operator that it calls."""

    def __init__(self, importer: Importer, known: dict[int, Any], depth: int):
        super().__init__()
        self._importer, self._known, self._depth = importer, dict(known), depth
        self._unshared: set[int] = set()
        """The tensors that it has made, and of which there is no view."""
        self._alive: list[Any] = []
        """A tensor's identity is its own only while it lives."""

    def run(
        self, decompose: Callable[..., Any], given: Sequence[Any], named: Mapping[str, Any]
    ) -> Any:
        fake_mode = detect_fake_mode(pytree.tree_leaves((given, named))) or _plain_fake_mode()
        autocast = torch._C._DisableAutocast() if self._depth == 1 else nullcontext()
        try:
            with torch.no_grad(), autocast, fake_mode, enable_python_dispatcher(), self:
                result = decompose(*given, **named)
        except Error:
            raise
        except Exception as error:  # a decomposition may refuse its arguments in any way
            cause = str(error).strip().partition("\n")[0]
            raise InvalidValue(f"PyTorch's decomposition of it failed: {cause}") from None
        if result is NotImplemented:
            return result
        return pytree.tree_map(lambda fake: self._known.get(id(fake)), result)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = cache(lambda: func(*args, **(kwargs or {})))
        if func.namespace == "prim" or func._opname.startswith(("sym_", "is_")):  # metadata
            return result()
        try:
            if func._schema.is_mutable and id(args[0]) in self._unshared:
                return self._in_place(func, args, kwargs or {})
            made = self._importer.call(func, args, kwargs or {}, result, self._known, self._depth)
        except _Needed:
            raise
        except Error as error:
            raise _Needed(f"it needs {func}: {error}") from None
        several = isinstance(result(), tuple | list)
        pairs = zip(result(), made, strict=True) if several else [(result(), made)]
        self._known.update((id(fake), node) for fake, node in pairs)
        self._alive.append(result())
        if func.is_view or func._opname == "_unsafe_view":
            self._unshared.discard(id(args[0]))
        else:
            self._unshared.add(id(result()))
        return result()

    def _in_place(self, func: Any, given: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """Gives a temporary tensor a new value, by the operator's functional twin."""
        packet = getattr(torch.ops.aten, func._opname.removesuffix("_"), None)
        twin = getattr(packet, func._overloadname, None)
        if twin is None or twin is func or torch.Tag.inplace_view in func.tags:
            raise InvalidValue("it writes to a tensor in place")
        result = cache(lambda: twin(*given, **named))
        made = self._importer.call(twin, given, named, result, self._known, self._depth)
        self._known[id(given[0])] = self._importer.fitted(made, given[0])
        return given[0]


@cache
def _plain_fake_mode() -> Any:
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
