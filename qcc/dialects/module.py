"""A module is one program: a public function, and private ones for layers, routines and kernels.

    builtin.module attributes {qcc.format = 1 : i64, qcc.target = "avx2", qcc.stage = "fuse"} {
      func.func @layer(%x: ...) -> ... attributes {qcc.inputs = ["x"]} { ... }
    }

Until `tile` the function returns tensors. After it, result buffers follow its inputs.
`qcc.updates` names the inputs that it writes. A kernel in the tile language has no other results.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from typing import Any, TypeGuard, TypeVar, cast, get_type_hints

from xdsl.dialects import scf
from xdsl.dialects.builtin import (
    ArrayAttr,
    BytesAttr,
    DictionaryAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
)
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, BlockArgument, Operation, Region, SSAValue

from qcc.dialects import control, graph, kernel, plan, vec
from qcc.dialects.base import expect
from qcc.dialects.builder import named
from qcc.dialects.types import INDEX, memory_of
from qcc.runtime.nesting import Nesting
from qcc.runtime.signature import (
    SIZE_NAME,
    STORAGE_OFFSET,
    Parameter,
    Signature,
    SizeArgument,
    SizeElement,
)
from qcc.support.arrays import ALIGNMENT
from qcc.support.names import identifier
from qcc.symbolic.expr import ZERO, Expr, Var, at_most, round_up
from qcc.symbolic.indexing import Limits, bound_without, envelope, symbolic_bound
from qcc.symbolic.precision import EXACT, LEVELS, Precision
from qcc.symbolic.solver import Requirement, magnitude

Record = TypeVar("Record", SizeArgument, SizeElement)

FORMAT = 1
INPUT_STAGE = "input"
RECOGNIZE_OPERATORS = "qcc.recognize_operators"
"""A unit attribute of the public function. It lets `canonicalize` rewrite the operators that are
spelled out in it, which changes last bits."""
ALLOCATES = "qcc.allocates"
"""A unit attribute of the public function, from `decompose` on: some tensor's size is bound during
the call, so its memory comes from an allocator."""
KEPT_LAYER = "qcc.layer"
"""A unit attribute of a function that the user has made a layer. `canonicalize` inlines others."""


def create(name: str, body: Block, inputs: Sequence[str]) -> ModuleOp:
    returned = cast(Operation, body.last_op).operand_types
    function = FuncOp(identifier(name), (body.arg_types, returned), Region(body))
    set_names(function, inputs)
    module = ModuleOp([function], {"qcc.format": IntegerAttr(FORMAT, 64)})
    note(module, "stage", INPUT_STAGE)
    return module


def fresh_name(taken: set[str], wanted: str) -> str:
    """Returns an identifier like `wanted` that is not among the `taken` names."""
    name = identifier(wanted)
    while name in taken:
        name += "_"
    return name


def private_function(name: str, block: Block, buffers: Sequence[SSAValue]) -> FuncOp:
    """Makes the block a function. The buffers that it uses from outside become last arguments."""
    arguments = {b: named(block.insert_arg(b.type, len(block.args)), b.name_hint) for b in buffers}
    for inner in block.walk():
        for position, value in enumerate(inner.operands):
            if value in arguments:
                inner.operands[position] = arguments[value]
    block.add_op(ReturnOp())
    return FuncOp(name, (block.arg_types, ()), Region(block), "private")


def mark_constant_arguments(function: FuncOp, numbers: Sequence[int]) -> None:
    function.attributes["qcc.constants"] = ArrayAttr([IntegerAttr(n, 64) for n in numbers])


def mark_invariant_arguments(function: FuncOp, numbers: Sequence[int]) -> None:
    function.attributes["qcc.invariants"] = ArrayAttr([IntegerAttr(n, 64) for n in numbers])


def is_constant_argument(value: SSAValue) -> bool:
    """Whether a value is an argument of a function for which every call passes a constant."""
    return _is_marked(value, "qcc.constants")


def is_invariant_argument(value: SSAValue) -> bool:
    """Whether a value is an argument of a loop's body that is the same in every trip."""
    return _is_marked(value, "qcc.invariants")


def _is_marked(value: SSAValue, key: str) -> bool:
    if not isinstance(value, BlockArgument) or (function := value.owner.parent_op()) is None:
        return False
    marked: Any = function.attributes.get(key)
    return isinstance(marked, ArrayAttr) and any(
        isinstance(item, IntegerAttr) and cast(Any, item).value.data == value.index
        for item in cast(Any, marked).data
    )


def note(module: ModuleOp, key: str, text: str) -> None:
    module.attributes[f"qcc.{key}"] = StringAttr(text)


def erase_note(module: ModuleOp, key: str) -> None:
    module.attributes.pop(f"qcc.{key}", None)


def noted(module: ModuleOp, key: str) -> str | None:
    text = module.attributes.get(f"qcc.{key}")
    expect(text is None or isinstance(text, StringAttr), f"qcc.{key} must be a string")
    return None if text is None else cast(StringAttr, text).data


def precision(module: ModuleOp) -> Precision:
    """Returns what `qcc.precision = "high"` and `qcc.weights = '{"*": "int8"}'` allow."""
    level, rules = noted(module, "precision") or EXACT, None
    expect(level in LEVELS, f"qcc.precision is one of {', '.join(LEVELS)}")
    with suppress(ValueError):
        rules = json.loads(noted(module, "weights") or "{}")
    expect(isinstance(rules, dict), "qcc.weights is a JSON object, from patterns to formats")
    return Precision(level, tuple(cast(dict[str, Any], rules).items()))


def set_precision(module: ModuleOp, allowed: Precision) -> None:
    erase_note(module, "precision")
    erase_note(module, "weights")
    if allowed.level != EXACT:
        note(module, "precision", allowed.level)
    if allowed.rules:
        note(module, "weights", json.dumps(dict(allowed.rules)))


def stage(module: ModuleOp) -> str:
    """Returns the name of the last pass that ran."""
    return noted(module, "stage") or INPUT_STAGE


def functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp)]


def _private(module: ModuleOp, launched: bool) -> dict[str, FuncOp]:
    private = (f for f in functions(module) if f.sym_visibility == StringAttr("private"))
    return {f.sym_name.data: f for f in private if is_kernel(f) == launched}


def is_kernel(function: FuncOp) -> bool:
    return function.function_type.inputs.data[:1] == (INDEX,)


def kernels(module: ModuleOp) -> dict[str, FuncOp]:
    """Returns the functions that `vec.launch` can name. Each takes its task's number first."""
    return _private(module, launched=True)


def routines(module: ModuleOp) -> dict[str, FuncOp]:
    """Returns the functions that `tile.call` or `qcc.call` can name."""
    return _private(module, launched=False)


def calls(module: ModuleOp) -> dict[FuncOp, list[control.Call]]:
    """Returns each function on tensors that is called, with its calls. It comes after the functions
    that it calls itself."""
    callees, seen = routines(module), set[FuncOp]()
    sites: dict[FuncOp, list[control.Call]] = defaultdict(list)
    order: list[FuncOp] = []

    def visit(function: FuncOp) -> None:
        for op in (op for block in function.body.blocks for op in block.ops):
            for callee in filter(None, map(callees.get, control.callees(op))):
                sites[callee].append(cast(control.Call, op))
                if callee not in seen:
                    seen.add(callee)
                    visit(callee)
                    order.append(callee)

    if callees:
        visit(entry(module))
    return {function: sites[function] for function in order}


def layers(module: ModuleOp) -> dict[FuncOp, list[graph.CallOp]]:
    """Returns the function of each layer, with its calls."""
    found = calls(module).items()
    return {f: cast(Any, sites) for f, sites in found if isinstance(sites[0], graph.CallOp)}


def called_by(module: ModuleOp, function: FuncOp) -> list[FuncOp]:
    """Returns the functions that one calls, directly or not."""
    direct = [routines(module)[name] for op in function.body.ops for name in control.callees(op)]
    return [found for callee in direct for found in (callee, *called_by(module, callee))]


def unfolded(module: ModuleOp, repeating: bool = True) -> Iterator[Operation]:
    """Yields the public function's ops in order, with those of a function in place of each call.
    Unless `repeating`, a layer's come only at its first call."""
    callees, seen = routines(module), set[str]()

    def visit(function: FuncOp) -> Iterator[Operation]:
        for op in function.body.ops:
            if not isinstance(op, control.Call):
                yield op
            for name in control.callees(op):
                if repeating or name not in seen:
                    seen.add(name)
                    yield from visit(callees[name])

    return visit(entry(module))


def planned(block: Block) -> Iterator[Operation]:
    """Yields a function's ops, and those in its loops and branches, but none in a kernel."""
    for op in block.ops:
        yield op
        if isinstance(op, plan.Nest | scf.IfOp):
            for inner in (inner for region in op.regions for inner in region.blocks):
                yield from planned(inner)


def bound_sizes(module: ModuleOp) -> tuple[str, ...]:
    """Returns the sizes that the program binds itself: its loops' indices, and those from data."""
    blocks = (block for function in bodies(module) for block in function.body.blocks)
    names = (name for block in blocks for op in planned(block) for name in plan.assigned(op))
    return tuple(dict.fromkeys(names))


def bodies(module: ModuleOp) -> list[FuncOp]:
    """Returns the functions that hold kernels, until `outline`."""
    return [entry(module), *routines(module).values()]


def entry(module: ModuleOp) -> FuncOp:
    public = [f for f in functions(module) if f.sym_visibility != StringAttr("private")]
    expect(len(public) == 1, f"a module has one public function, got {len(public)}")
    return public[0]


def input_names(function: FuncOp) -> list[str]:
    if "qcc.inputs" not in function.attributes:
        return [arg.name_hint or f"arg{arg.index}" for arg in function.body.block.args]
    return _strings(function, "qcc.inputs")


def updated(function: FuncOp) -> tuple[int, ...]:
    return _named_inputs(function, "qcc.updates")


def _named_inputs(function: FuncOp, key: str) -> tuple[int, ...]:
    names = _strings(function, key)
    return tuple(number for number, name in enumerate(input_names(function)) if name in names)


def _strings(function: FuncOp, key: str) -> list[str]:
    names: Any = function.attributes.get(key, ArrayAttr([]))
    expect(isinstance(names, ArrayAttr), f"{key} must be a list of strings")
    texts = list(map(_plain, names.data))
    expect(all(isinstance(text, str) for text in texts), f"{key} must be a list of strings")
    return texts


def set_names(function: FuncOp, names: Sequence[str], key: str = "inputs") -> None:
    function.attributes[f"qcc.{key}"] = ArrayAttr([StringAttr(name) for name in names])


_field_types = cache(get_type_hints)


def _set_records(function: FuncOp, key: str, records: Sequence[Any]) -> None:
    def attribute(value: int | str) -> Attribute:
        return StringAttr(value) if isinstance(value, str) else IntegerAttr(value, 64)

    entries = [DictionaryAttr({k: attribute(v) for k, v in asdict(r).items()}) for r in records]
    if entries:
        function.attributes[key] = ArrayAttr(entries)


def _records(function: FuncOp, key: str, kind: type[Record]) -> tuple[Record, ...]:
    """Reads a list of dictionaries, each with the fields of a dataclass."""
    wanted, entries = _field_types(kind), cast(Any, function.attributes.get(key, ArrayAttr([])))
    problem = f"each entry of {key} has {', '.join(wanted)}"
    expect(isinstance(entries, ArrayAttr), problem)
    expect(all(isinstance(entry, DictionaryAttr) for entry in entries.data), problem)
    found = [{name: _plain(value) for name, value in entry.data.items()} for entry in entries.data]
    expect(all({k: type(v) for k, v in fields.items()} == wanted for fields in found), problem)
    expect(all(SIZE_NAME.fullmatch(fields["size"]) for fields in found), "a size is an identifier")
    return tuple(kind(**fields) for fields in found)


def _plain(value: Any) -> Any:
    if isinstance(value, BytesAttr):  # xDSL reads a string with escapes as bytes
        return value.data.decode()
    if isinstance(value, IntegerAttr):
        return cast(Any, value).value.data
    return value.data if isinstance(value, StringAttr) else value


def set_size_arguments(function: FuncOp, arguments: Sequence[SizeArgument]) -> None:
    _set_records(function, "qcc.sizes", arguments)


def size_arguments(function: FuncOp) -> tuple[SizeArgument, ...]:
    """Reads `qcc.sizes = [{position = 5, name = "past", size = "n"}]`."""
    found, previous = _records(function, "qcc.sizes", SizeArgument), -1
    for earlier, argument in enumerate(found):
        expect(previous < argument.position, "qcc.sizes must be in order")
        expect(argument.position <= len(input_names(function)) + earlier, "qcc.sizes leaves a gap")
        previous = argument.position
    return found


def set_size_elements(function: FuncOp, elements: Sequence[SizeElement]) -> None:
    _set_records(function, "qcc.elements", elements)


def size_elements(function: FuncOp) -> tuple[SizeElement, ...]:
    """Reads `qcc.elements = [{input = 2, index = 0, sign = 1, size = "k"}]`."""
    found = _records(function, "qcc.elements", SizeElement)
    for element in found:
        expect(
            0 <= element.input < len(input_names(function)), f"there is no input {element.input}"
        )
        has_index = element.index >= 0 or element.index == STORAGE_OFFSET
        expect(has_index and abs(element.sign) == 1, "an element has an index and a sign")
    return found


def nesting(function: FuncOp) -> Nesting | None:
    return next(map(Nesting, _strings(function, "qcc.nesting")), None)


def results(function: FuncOp) -> Sequence[SSAValue]:
    returned = cast(Operation, function.body.block.last_op).operands
    return returned or function.body.block.args[len(input_names(function)) :]


def signature(module: ModuleOp) -> Signature:
    function = entry(module)
    names, outputs = input_names(function), results(function)
    labels = ["out"] if len(outputs) == 1 else [f"out{n}" for n in range(len(outputs))]
    given = _strings(function, "qcc.outputs")
    if len(given) == len(outputs) == len(set(given) - set(names)):
        labels = given
    bound = bound_sizes(module)
    requirements = [op for op in function.body.ops if is_precondition(op, bound)]
    return Signature(
        _parameters(names, function.body.block.args),
        _parameters(labels, outputs),
        tuple(Requirement(op.predicate.data[0], op.message.data) for op in requirements),
        updated(function),
        size_arguments(function),
        nesting(function),
        size_elements(function),
        _named_inputs(function, "qcc.contiguous"),
        bound,
        ALLOCATES in function.attributes,
    )


def is_precondition(op: Operation, bound: Sequence[str]) -> TypeGuard[graph.RequireOp]:
    """Whether an op of the public function is a condition that a call checks before it starts."""
    if not isinstance(op, graph.RequireOp) or not isinstance(op.parent_op(), FuncOp):
        return False
    return control.names_in(op.predicate.data).isdisjoint(bound)


def _parameters(names: Iterable[str], values: Iterable[SSAValue]) -> tuple[Parameter, ...]:
    pairs = zip(names, map(memory_of, values), strict=False)
    return tuple(Parameter(name, memory.dtype, memory.shape) for name, memory in pairs)


def placed_bytes(function: FuncOp) -> Expr:
    """Returns the bytes of the arena that the public function uses, or a kernel of its scratch."""
    end, structured = ZERO, is_structured(function.body.block)
    bound = size_limits(function)
    for op in function.body.block.ops:
        if isinstance(op, vec.PlaceOp):
            end = envelope(end, op.offset.data[0] + room_for(op.result, structured, bound))
    return end


def is_structured(block: Block) -> bool:
    return any(isinstance(op, plan.Nest | control.AsSizeOp) for op in block.ops)


def size_limits(*functions: FuncOp) -> Limits:
    """Returns the sizes that some functions bind, with the last value of each counted index."""
    limits: dict[Hashable, Expr | None] = {}
    for op in (op for function in functions for op in planned(function.body.block)):
        limits |= dict.fromkeys(plan.assigned(op))
        if isinstance(op, control.LoopOp) and op.trips:
            limits[op.index.data] = op.trips.data[0] - 1
        elif isinstance(op, plan.LoopOp):
            lasts = (margin + Expr.of(Var("size", op.index.data)) for margin in op.predicates.data)
            counted = (last for last in lasts if op.index.data not in control.names_in([last]))
            limits[op.index.data] = next(counted, None)
    return limits


def room_for(buffer: SSAValue, structured: bool, bound: Limits) -> Expr:
    """Returns the bytes to set aside for a buffer, whatever the `bound` sizes are. A structured
    program may never reach it, and then a size such as `n - 5` can be negative, since no condition
    has been checked."""
    size = bound_without(memory_of(buffer).bytes, bound, most=2**48)
    size = symbolic_bound(memory_of(buffer).bytes, bound) if size is None else size
    expect(size is not None, "a buffer whose size has no bound needs qcc.allocates")
    assert size is not None
    parts = size, *(side for call in size.calls() for side in (call.left, call.right))
    if structured and not all(at_most(0, part) for part in parts):
        size = magnitude(size)
    return round_up(size, ALIGNMENT)


def _has_effect(op: Operation) -> bool:
    passive = scf.YieldOp | kernel.YieldOp | kernel.WriteOp
    if control.is_barrier(op):
        return True
    return any(not inner.results and not isinstance(inner, passive) for inner in op.walk())


def remove_unused(block: Block) -> None:
    """Erases dead ops. An op with results has a side effect only if its regions hold an op
    without results, other than a terminator or a write to one of the op's own results."""
    for op in reversed(list(block.ops)):
        if op.results and not any(r.first_use for r in op.results) and not _has_effect(op):
            block.erase_op(op, safe_erase=False)
        else:
            for region in op.regions:
                for inner in region.blocks:
                    remove_unused(inner)
