"""`qcc.layer`: a function that is traced once, and compiled once, however often a model calls it.

The IR's functions are pure, so the first call is speculative: it runs on stand-ins for the tensors.
What it writes to those becomes further results. If it has another effect, or its control flow
depends on data, its effects are undone and it is traced in place, as if it had no decorator.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np

from qcc.frontend.builders.blocks.weights import Weight, as_node
from qcc.frontend.graph import LAYER, Call, Function, Node, ancestry, constant, solver
from qcc.frontend.trace.scalars import Scalar, Size
from qcc.frontend.trace.state.reach import Reach, reach
from qcc.frontend.trace.state.snapshot import Snapshot
from qcc.frontend.trace.state.values import argument_key, key_of
from qcc.frontend.trace.storage import ACTIVATION, Activation, NotALayer, Storage, activation
from qcc.frontend.trace.tensor import Tensor, is_c_contiguous
from qcc.support.arrays import is_masked, is_transposed
from qcc.support.errors import InvalidType
from qcc.symbolic import dtypes

F = TypeVar("F", bound=Callable[..., Any])

_UNSEEN: Any = object()
_IN_PLACE = object()


@dataclass(frozen=True)
class _Function:
    function: Function
    written: Sequence[int]
    """The positions of the arguments' leaves whose new values are its last results."""
    returned: Any
    """What it returned on the stand-ins."""
    depends_on_strides: bool
    """Whether it is right only for C-contiguous arguments, as the stand-ins were."""
    state: Snapshot
    """The Python state that it was traced in."""


def layer(function: F) -> F:
    """Marks a function that a model calls many times, with other weights, to be compiled once.

    Pass its weights as arguments: arrays or `Weight`s, which may be nested in tuples, lists and
    dicts. It is traced again for other shapes, dtypes, formats or plain values, or if what it
    closes over has changed. Nothing is fused across its boundary.
    """
    if not callable(function):
        raise InvalidType(f"qcc.layer takes a function, got {type(function).__name__}")

    @functools.wraps(function)
    def call(*given: Any, **named: Any) -> Any:
        caller = ACTIVATION.get()
        if caller is None or caller.is_layer or caller.is_in_layer:  # a layer calls no other
            return function(*given, **named)
        called = _call(caller, function, (given, named))
        return function(*given, **named) if called is _IN_PLACE else called

    return cast(F, call)


def _call(caller: Activation, function: Callable[..., Any], arguments: Any) -> Any:
    """Returns the results of a call, or `_IN_PLACE` if the function must be traced in place."""
    structure, leaves = _flattened(arguments)
    if not any(isinstance(leaf, Tensor) for leaf in leaves) or not all(map(_can_pass, leaves)):
        return _IN_PLACE
    operands = [_operands(leaf) for leaf in leaves]
    key = key_of(function), structure, *map(_kind, leaves, operands)
    flat = [node for own in operands for node in own]
    found: _Function | None = caller.layers.get(key, _UNSEEN)
    if found is _UNSEEN or (found and not found.state.holds()):
        found = caller.layers[key] = _speculate(caller, function, arguments, flat)
    arrays = (leaf for leaf in leaves if isinstance(leaf, Tensor | np.ndarray))
    are_contiguous = all(map(is_c_contiguous, arrays))
    if found is None or (found.depends_on_strides and not are_contiguous):
        return _IN_PLACE
    seen = [*leaves, *found.state.reached.traced]
    if not all(_is_sole_owner(leaves[position], seen) for position in found.written):
        return _IN_PLACE
    if found.depends_on_strides:
        caller.stride_dependent += flat
    return _results(found, leaves, flat, are_contiguous)


def _is_sole_owner(leaf: Any, seen: Sequence[Any]) -> bool:
    """Whether a tensor is all of its storage, and nothing else that a layer sees shares that."""
    if not isinstance(leaf, Tensor) or leaf.storage.aliases or leaf.node is not leaf.storage.value:
        return False
    return sum(isinstance(other, Tensor) and other.storage is leaf.storage for other in seen) == 1


def _is_container(value: Any) -> bool:
    """Other subclasses may have behaviour of their own, so they count as objects."""
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
    return type(value) in (tuple, list, dict, OrderedDict) or is_named_tuple


def _flattened(value: Any) -> tuple[Hashable, list[Any]]:
    """Returns how containers nest, and their leaves. A list or a tensor that occurs twice is one
    object, which the structure records."""
    leaves: list[Any] = []
    numbers: dict[int, int] = {}

    def structure(item: Any) -> Hashable:
        if isinstance(item, Tensor | list | dict):
            if id(item) in numbers:
                return numbers[id(item)]
            numbers[id(item)] = len(numbers)
        if not _is_container(item):
            return leaves.append(item)
        if isinstance(item, dict):
            return type(item), key_of(tuple(item)), *map(structure, item.values())
        return type(item), *map(structure, item)

    return structure(value), leaves


def _rebuilt(value: Any, leaves: Iterator[Any], made: dict[int, Any]) -> Any:
    """Copies containers, with other leaves in the order of `_flattened`."""
    if isinstance(value, Tensor | list | dict) and id(value) in made:
        return made[id(value)]
    if not _is_container(value):
        copy = next(leaves)
    elif isinstance(value, dict):
        copy = type(value)((key, _rebuilt(item, leaves, made)) for key, item in value.items())
    else:
        make: Any = getattr(value, "_make", type(value))
        copy = make([_rebuilt(item, leaves, made) for item in value])
    made[id(value)] = copy
    return copy


def _can_pass(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return not leaf.node.location
    if isinstance(leaf, np.ndarray):
        return leaf.dtype in dtypes.ALL and not is_masked(leaf)
    return isinstance(leaf, Size) or not isinstance(leaf, Scalar)


def _operands(leaf: Any) -> list[Node]:
    if isinstance(leaf, Weight):
        return [as_node(part) for part in (*leaf.tensors, leaf.order) if part is not None]
    if isinstance(leaf, np.ndarray):
        return [constant(np.ascontiguousarray(leaf) if is_transposed(leaf) else leaf)]
    return [leaf.node] if isinstance(leaf, Tensor) else []


def _is_weight(node: Node) -> bool:
    return node.array is not None and not is_transposed(node.array)


def _kind(leaf: Any, operands: Sequence[Node]) -> Hashable:
    """Returns all that a trace can depend on, of one argument."""
    types = tuple((node.dtype, node.shape, _is_weight(node)) for node in operands)
    if isinstance(leaf, Weight):
        return leaf.shape, leaf.encoding, leaf.order is None, types
    if isinstance(leaf, Size):
        return Size, leaf.expr, leaf.typed
    if types:
        return types, isinstance(leaf, Tensor) and leaf.is_scalar
    return argument_key(leaf)


def _stand_in(leaf: Any, parameters: Iterator[Node]) -> Any:
    """Returns what the function sees of an argument."""
    if isinstance(leaf, Weight):
        tensors = tuple(next(parameters) for _ in leaf.tensors)
        return replace(
            leaf, tensors=tensors, order=None if leaf.order is None else next(parameters)
        )
    if not isinstance(leaf, Tensor | np.ndarray):
        return leaf
    node = next(parameters)
    made = Tensor(node, Storage(node, is_input=True))
    return made.like(made.layout, isinstance(leaf, Tensor) and leaf.is_scalar)


def _speculate(
    caller: Activation, function: Callable[..., Any], arguments: Any, operands: Sequence[Node]
) -> _Function | None:
    """Traces a function on stand-ins. Returns None, with nothing changed, if that will not do."""
    parameters = [Node("parameter", (), node.dtype, node.shape) for node in operands]
    remaining, leaves = iter(parameters), _flattened(arguments)[1]
    stand_ins = [_stand_in(leaf, remaining) for leaf in leaves]
    storages = {s.storage: number for number, s in enumerate(stand_ins) if isinstance(s, Tensor)}
    given, named = _rebuilt(arguments, iter(stand_ins), {})
    before = Snapshot(reach([given, named, function], writes=True))
    if before.reached.has_iterator or _could_tell_arrays_apart(before.reached, leaves):
        return None
    forget, binders = solver().checkpoint(), len(solver().binders)
    try:
        with activation(Activation(function, True, storages)) as own, before.running():
            returned = function(*given, **named)
        results = [] if returned is None else _flattened(returned)[1]
        changed = [storage.read() for storage in own.overwritten]
        own.undo()  # these writes are results now, and no effects
        made = _function(parameters, operands, results, changed) if _are_new(results, own) else None
    except (NotALayer, Exception):  # such as reading an array's values, which a stand-in lacks
        forget()
        return before.restore()
    if len(solver().binders) > binders:  # it has taken a size from data
        made = None
    objects = [leaf for leaf in leaves if not isinstance(leaf, Tensor | np.ndarray)]
    after = reach([objects, function], writes=True)
    if made is None or _has_effects(before, (given, named), [function, caller.function], after):
        forget()
        return before.restore()
    copies = any(s.is_reshaped_copy for result in results for s in result.storage.group)
    written = [storages[storage] for storage in own.overwritten]
    return _Function(made, written, returned, bool(own.stride_dependent) or copies, Snapshot(after))


def _could_tell_arrays_apart(code: Reach, leaves: Sequence[Any]) -> bool:
    """Whether a function might notice that an array's stand-in is a tensor."""
    asks = code.calls_type or "isinstance" in code.names
    knows = not code.names.isdisjoint(("ndarray", "Tensor"))
    return asks and knows and any(isinstance(leaf, np.ndarray) for leaf in leaves)


def _has_effects(before: Snapshot, arguments: Any, readers: Sequence[Any], after: Reach) -> bool:
    """Whether a function has changed anything but a tally that the traced code never reads, such
    as a count of how often it is traced."""
    changes = before.changes()
    if not changes:
        return False
    known = set(map(id, before.reached.traced))
    parameters = {id(leaf) for leaf in _flattened(arguments)[1] if isinstance(leaf, Tensor)}
    if any(id(value) not in known - parameters for value in after.traced):
        return True
    observed = reach([arguments, *readers]).places | reach([arguments], reflects=True).places
    return not changes.isdisjoint(observed)


def _are_new(results: Sequence[Any], own: Activation) -> bool:
    """Whether the results are tensors that share their elements with nothing else."""
    if not all(isinstance(result, Tensor) for result in results):
        return False
    groups = [result.storage.group[0] for result in results]
    return len(set(groups)) == len(groups) and all(r.storage.is_local_to(own) for r in results)


def _function(
    parameters: list[Node], operands: Sequence[Node], results: Sequence[Tensor], changed: list[Node]
) -> Function | None:
    """Returns None if the IR's functions cannot express it."""
    nodes = [*(result.node for result in results), *changed]
    body = set(ancestry(nodes, callees=False)).difference(parameters)
    if not nodes or any(node.op in ("input", "parameter", "as_size") for node in body):
        return None
    weights = tuple(number for number, node in enumerate(operands) if _is_weight(node))
    calls = [node.call for node in ancestry(nodes) if node.call]
    if not all(map(_follows_sizes, calls)) or _passes_on(nodes, {parameters[n] for n in weights}):
        return None
    return Function(LAYER, parameters, nodes, weights=weights)


def _follows_sizes(call: Call) -> bool:
    """Whether it is a loop or a branch that sizes decide, and that binds none for what follows."""
    return call.op != "call" and not call.fields.get("binds") and call.fields.get("flag") is None


def _passes_on(results: Sequence[Node], weights: set[Node]) -> bool:
    """Whether a loop or a branch takes weights, which it could pack only as constants."""
    from_weights, varying = set(weights), set[Node]()
    for node in ancestry(results, callees=False):
        if node.call and not from_weights.isdisjoint(node.operands):
            return True
        if node.op == "parameter" or not varying.isdisjoint(node.operands):
            varying |= {node} - weights
        elif not from_weights.isdisjoint(node.operands):
            from_weights.add(node)
    return False


def _results(
    traced: _Function, leaves: Sequence[Any], operands: Sequence[Node], are_contiguous: bool
) -> Any:
    types = [(node.dtype, node.shape) for node in traced.function.results]
    nodes = Call("call", [traced.function]).results(operands, types)
    for position, node in zip(reversed(traced.written), reversed(nodes), strict=False):
        leaves[position].storage.write(node)
    if traced.returned is None:
        return None
    results: list[Tensor] = []
    for node, model in zip(nodes, _flattened(traced.returned)[1], strict=False):
        layout = model.layout if are_contiguous or model.ndim < 2 else None
        results.append(Tensor(node).like(layout, model.is_scalar))
    return _rebuilt(traced.returned, iter(results), {})
