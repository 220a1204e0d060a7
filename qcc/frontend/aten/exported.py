"""Translates an `ExportedProgram`, or a module or a `.pt2` file that gives one, into a graph."""

import inspect
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import sympy
import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from qcc.frontend.aten import size_one, storage, tensors
from qcc.frontend.aten.importer import (
    Importer,
    described,
    fake_of,
    is_bookkeeping,
    is_lowered,
    note_bodies,
)
from qcc.frontend.aten.symbols import expression
from qcc.frontend.aten.whole_layers import WholeLayers
from qcc.frontend.builders import conform
from qcc.frontend.graph import Graph, solver
from qcc.frontend.trace.scalars import Size
from qcc.frontend.trace.tensor import Tensor
from qcc.frontend.trace.tracer import spec_of, trace, with_fixed_sizes
from qcc.runtime import nesting
from qcc.runtime.signature import SIZE_NAME, STORAGE_OFFSET, SizeElement, Spec
from qcc.support import files
from qcc.support.errors import InvalidFile, InvalidType, InvalidValue
from qcc.symbolic.expr import Expr, total

_FIRST_SIZES = 5, 64
"""Run-time sizes are exported at the first of these that the model takes, and at those after it.
They must differ, or PyTorch might take two for one."""
_CHUNK = 2**20


def load(path: Path) -> ExportedProgram:
    with files.accessing(path), path.open("rb") as file:
        try:
            _check_crcs(file)
            return torch.export.load(file)
        except Exception as error:  # damage can raise nearly anything
            raise InvalidFile(
                f"{path}: torch.export.load cannot read it: {_cause(error)}"
            ) from None


def _check_crcs(file: BinaryIO) -> None:
    """PyTorch's reader ignores the archive's checksums. `zipfile` checks what it has read."""
    with zipfile.ZipFile(file) as archive:
        # After `torch.serialization.set_crc32_options(False)`, PyTorch writes 0 for each.
        for entry in (entry for entry in archive.infolist() if entry.CRC):
            with archive.open(entry) as stream:
                while stream.read(_CHUNK):
                    pass
    file.seek(0)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n\n")[0]


def translate(source: Any, examples: Sequence[Any], fixed: Mapping[str, int], fast: bool) -> Graph:
    # PyTorch warns of its own deprecations, and with oneDNN on it keeps recurrent layers whole.
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
        if isinstance(source, ExportedProgram):
            if examples:
                raise InvalidValue("an exported program declares its inputs, so none may be given")
            return _Translation(source, None, fast, []).graph(fixed)
        leaves, tree = pytree.tree_flatten(tuple(examples))
        given = [
            spec_of(x, f"input {n}") if isinstance(x, np.ndarray) else x
            for n, x in enumerate(leaves)
        ]
        # A fixed size is exported as a number, so that the module takes that size's own path.
        specs = iter(with_fixed_sizes([x for x in given if isinstance(x, Spec)], fixed))
        given = [next(specs) if isinstance(x, Spec) else x for x in given]
        names = [x.shape if isinstance(x, Spec) else () for x in given]
        graph = _Translation(_exported(source, given, tree), source, fast, names).graph({})
        return replace(graph, name=type(source).__name__)


def _exported(
    module: torch.nn.Module, leaves: Sequence[Any], tree: Any, attempt: int = 0
) -> ExportedProgram:
    specs = [leaf for leaf in leaves if isinstance(leaf, Spec)]
    names = dict.fromkeys(size for spec in specs for size in spec.shape if isinstance(size, str))
    sizes = {name: size for size, name in enumerate(names, _FIRST_SIZES[attempt])}
    examples, dynamic = list(leaves), cast(Any, torch.export.ShapesCollection())
    for number, spec in ((n, leaf) for n, leaf in enumerate(leaves) if isinstance(leaf, Spec)):
        shape = [sizes[size] if isinstance(size, str) else size for size in spec.shape]
        examples[number] = torch.zeros(shape, dtype=getattr(torch, spec.dtype.name))
        dynamic[examples[number]] = {a: Dim.DYNAMIC for a, s in enumerate(spec.shape) if s in names}
    try:
        with torch.no_grad(), WholeLayers():
            given = tuple(pytree.tree_unflatten(examples, tree))
            return torch.export.export(module, given, dynamic_shapes=dynamic if names else None)
    except Exception as error:  # it runs the user's code
        if names and _FIRST_SIZES[attempt + 1 :]:
            return _exported(module, leaves, tree, attempt + 1)
        at = f" at the sizes {sizes}" * bool(names)
        raise InvalidType(
            f"torch.export could not export this {type(module).__name__}{at}: {_cause(error)}\n"
            "Export it yourself and compile that, or use torch.compile(model, backend='qcc')"
        ) from error


def _functional(program: ExportedProgram) -> ExportedProgram:
    """Quantized parameters are subclasses of tensors, which this also takes apart."""
    try:
        return program.run_decompositions({})
    except Exception as error:
        raise InvalidValue(
            f"PyTorch cannot make this program functional: {_cause(error)}"
        ) from error


def _holds_from_two(guard: Any) -> bool:
    """Whether a guard only says that sizes are not 0 or 1, which `torch.export` lets a call
    break. `size_one` finds where that matters."""
    larger = {s: sympy.Dummy(integer=True, nonnegative=True) + 2 for s in guard.free_symbols}
    return guard.xreplace(larger) == sympy.true


def _plain(tree: Any, leaves: Any) -> Any:
    """Returns one of PyTorch's trees in tuples, lists and dicts, without leaves that are None."""
    if tree.is_leaf():
        return next(leaves)
    parts = [_plain(tree.child(n), leaves) for n in range(tree.num_children)]
    keys = tree.context if isinstance(tree.context, list) else ()
    if parts and len(keys) == len(parts) and all(type(key) in (str, int) for key in keys):
        return {
            key: part for key, part in zip(keys, parts, strict=True) if part is not None
        } or None
    kept = [part for part in parts if part is not None]
    return (kept if tree.type is list else tuple(kept)) or None


class _Translation:
    def __init__(
        self, program: ExportedProgram, module: torch.nn.Module | None, fast: bool,
        names: Sequence[Sequence[Any]],
    ):  # fmt: skip
        self._original, self._program, self._module = program, _functional(program), module
        self._importer, self._names = Importer(fast), names
        nodes = self._program.graph.find_nodes(op="placeholder")
        self._inputs = dict(zip(nodes, self._program.graph_signature.input_specs, strict=True))
        self._users = size_one.user_inputs(self._program)

    def graph(self, fixed: Mapping[str, int]) -> Graph:
        symbols: dict[Any, str] = {}
        specs = {node: self._spec(n, node, symbols) for n, node in enumerate(self._users)}
        arguments = self._arguments(
            [None if spec is None else node for node, spec in specs.items()]
        )
        declared = nesting.leaves(nesting.tree_of(arguments), arguments, "")

        arrays = [node for node in declared if isinstance(specs[node], Spec)]
        strided = {number: self._strided_reads(node) for number, node in enumerate(arrays)}
        offsets = [
            SizeElement(number, STORAGE_OFFSET, 1, f"{arrays[number].name}_offset")
            for number, reads in strided.items()
            if any(map(storage.uses_storage_offset, reads))
        ]

        def model(*given: Any) -> Any:
            for offset in offsets:
                self._require_storage_offset(arrays[offset.input], Size(offset.size).expr)
            values = nesting.leaves(nesting.tree_of(given), given, "")
            return self._run(dict(zip(declared, values, strict=True)))

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        vars(model)["__signature__"] = inspect.Signature(
            [inspect.Parameter(n, kind) for n in arguments]
        )
        flat = with_fixed_sizes(
            [spec for node in declared if (spec := specs[node]) is not None], fixed
        )
        graph = trace(model, flat, [nesting.tree_of(value) for value in arguments.values()])
        graph.names.update(self._importer.names)
        contiguous = tuple(name for number, name in enumerate(graph.inputs) if strided[number])
        return replace(
            graph, recognize_operators=True, contiguous=contiguous, size_elements=tuple(offsets)
        )

    def _strided_reads(self, node: fx.Node) -> list[fx.Node]:
        """Returns each `as_strided` of an input that the model itself has. Those of the functional
        graph include replayed views, which do not depend on the layout."""
        position = self._users.index(node)
        reads = list(storage.strided_reads(size_one.user_inputs(self._original)[position]))
        if reads and not fake_of(node).is_contiguous():
            raise InvalidValue(
                f"the model calls as_strided on {node.name}, so export it on a contiguous example"
            )
        return reads

    def _require_storage_offset(self, node: fx.Node, offset: Expr) -> None:
        exported = Expr.of(int(fake_of(node).storage_offset()))
        why = f"as_strided counts from the storage's start, and was exported at offset {exported}"
        solver().require(solver().minimum(offset - exported, exported - offset), why)

    def _arguments(self, leaves: Sequence[fx.Node | None]) -> dict[str, Any]:
        """Returns the inputs under the names that `forward` has for them."""
        tree: Any = self._program.call_spec.in_spec
        rest, entry = iter(leaves), self._program.module_call_graph[0].signature
        values = [
            _plain(part.child(n), rest)
            for part in (tree.child(0), tree.child(1))
            for n in range(part.num_children)
        ]
        keywords, known = tree.child(1).context, getattr(entry, "forward_arg_names", None) or ()
        count = len(values) - len(keywords)
        names = [
            *(known[:count] if len(known) >= count else (f"x{n}" for n in range(count))),
            *keywords,
        ]
        return {name: value for name, value in zip(names, values, strict=True) if value is not None}

    def _spec(self, number: int, node: fx.Node, symbols: dict[Any, str]) -> Spec | Size | None:
        """Returns None for an argument whose value was fixed by the export."""
        fake = fake_of(node)
        if isinstance(fake, torch.SymInt):
            return Size(symbols.setdefault(expression(fake), node.name))
        if not isinstance(fake, torch.Tensor):
            return None
        tensors.check_plain(fake)
        shape, given = list[int | str](), self._names[number] if self._names else ()
        for axis, size in enumerate(map(expression, fake.shape)):
            name = self._name(fake.shape[axis]) or f"{node.name}_{axis}"
            own = int(size) if size.is_number else symbols.setdefault(size, name)
            shape.append(given[axis] if given else own)
        return Spec(shape, tensors.dtype_of(fake.dtype))

    def _name(self, size: Any) -> str | None:
        """Returns the name of a size's `Dim`, which a saved program has lost."""
        known = getattr(getattr(size, "node", None), "shape_env", None)
        sources = known.var_to_sources.get(expression(size), ()) if known else ()
        names = (known.source_name_to_debug_name.get(source.name) for source in sources if known)
        return next((name for name in names if name and SIZE_NAME.fullmatch(name)), None)

    def _run(self, given: Mapping[fx.Node, Any]) -> Any:
        importer, program = self._importer, self._program
        self._bind(given)
        self._require_guards()
        state = {**program.state_dict, **program.constants}
        for node, spec in self._inputs.items():
            if node.users and isinstance(value := state.get(spec.target or ""), torch.Tensor):
                tensors.check_plain(value)
                importer.define_constant(node, tensors.copied(value), spec.target)
        note_bodies(program.graph_module)
        importer.run(n for n in program.graph.nodes if is_lowered(n) and not is_bookkeeping(n))
        if importer.refused:
            listed = described(importer.refused)
            advice = "\nIf that is dropout, call model.eval() first" * ("dropout" in listed)
            raise InvalidValue(f"qcc cannot compile these operators:{listed}{advice}")
        results = self._results({node.name: value for node, value in given.items()})
        self._refuse_sizes_of_one()
        return results

    def _refuse_sizes_of_one(self) -> None:
        for group in size_one.diverging(self._program, self._module):
            sizes = list(map(self._importer.symbols.integer, group))
            solver().require(
                total(solver().absolute(size - 1) for size in sizes) - 1,
                f"the model computes something else at {' = '.join(map(str, sizes))} = 1 than what "
                "was exported for larger sizes; export or compile it for that size on its own",
            )

    def _bind(self, given: Mapping[fx.Node, Any]) -> None:
        symbols, pairs = self._importer.symbols, list[tuple[Any, Expr]]()
        for node, value in given.items():
            if isinstance(value, Size):
                pairs.append((expression(fake_of(node)), value.expr))
            else:
                pairs += zip(map(expression, fake_of(node).shape), value.node.shape, strict=True)
        for theirs, ours in sorted(pairs, key=lambda pair: not pair[0].is_Symbol):
            symbols.define(theirs, ours)
        for theirs, ours in pairs:
            size = symbols.integer(theirs)
            solver().equate(size, ours, f"the export assumed that {ours} is {size}")
        for node, value in ((n, v) for n, v in given.items() if isinstance(v, Tensor)):
            self._importer.values[node] = conform.respelled(
                value.node, symbols.shape(fake_of(node))
            )

    def _require_guards(self) -> None:
        """What the export assumed of the sizes becomes conditions of each call."""
        symbols, fakes = self._importer.symbols, list(map(fake_of, self._users))
        for symbol, bounds in self._original.range_constraints.items():
            if symbol.is_Symbol and symbol in symbols.known:
                # PyTorch reasons as if a size were 2 or more, and lets a call have 1.
                bounds = (
                    type(bounds)(min(bounds.lower, 1), bounds.upper)
                    if bounds.lower <= 2
                    else bounds
                )
                symbols.bound(size := symbols.known[symbol], bounds, f"as it was exported, {size}")
        if getattr(self._original, "_guards_code", None) and (mode := detect_fake_mode(fakes)):
            known: Any = mode.shape_env
            getattr(self._original.module(), "_guards_fn", lambda *_: None)(*fakes)
            for guard in (known.simplify(guard.expr) for guard in known.guards):
                if guard.free_symbols <= symbols.known.keys() and not _holds_from_two(guard):
                    symbols.require(guard, f"the export assumed that {symbols.shown(guard)}")

    def _results(self, inputs: Mapping[str, Any]) -> Any:
        outputs: Any = self._program.graph.output_node().args[0]
        leaves: list[Any] = []
        for node, spec in zip(outputs, self._program.graph_signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                leaves.append(node if node is None else Tensor(self._importer.result(node)))
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                inputs[spec.target or ""][...] = Tensor(self._importer.result(node))
            else:
                raise InvalidValue(
                    f"it changes {spec.target}, and a program's weights are constants; call "
                    "model.eval(), pass the state as an argument, or use torch.compile"
                )
        return _plain(self._program.call_spec.out_spec, iter(leaves))
