"""Checks compiled code against the evaluator, and finds the first kernel or pass that diverges."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import ml_dtypes
import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc import evaluator
from qcc.compiler.machine_code import MachineCode
from qcc.compiler.pass_manager import Pipeline, lower, position, reached
from qcc.dialects import control, graph, kernel, module, tile
from qcc.dialects.base import Op, ancestor_in
from qcc.dialects.pointwise import PointwiseOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.dialects.verify import place
from qcc.inspection.kernels import launches
from qcc.passes.analysis.routines import inline_layers
from qcc.passes.graph import approximation
from qcc.runtime import loading
from qcc.runtime.executable import Executable
from qcc.support import garbage, progress
from qcc.support.errors import Mismatch, reporting_bugs
from qcc.symbolic.dtypes import F64, FLOATS, I16, Array
from qcc.symbolic.memory import GLOBAL

_LAST_ON_TENSORS = "fold-constants"
_HIGH_EPSILON = 2.0**-10


def _difference(actual: Array, expected: Array, rounds: bool, slack: float = 0) -> str | None:
    """Describes how two arrays differ, or returns None if they agree within rounding error.
    `rounds` allows a few integers that come from floats to fall on the other side of a tie.
    `slack` is a further error that is allowed, as a share of the largest element."""
    if actual.tobytes() == expected.tobytes():
        return None
    with np.errstate(all="ignore"):
        ours, theirs = actual.astype(F64), expected.astype(F64)
        if expected.dtype in FLOATS:
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            step = float(ml_dtypes.finfo(expected.dtype).eps)
            slack += 1e-12 if expected.dtype == F64 else 2e-5
            wrong = ~np.isclose(ours, theirs, 2 * step, slack * scale, equal_nan=True)
        else:
            wrong = np.asarray(actual != expected)
            if rounds and wrong.mean() <= 0.01:
                wrong &= np.abs(ours - theirs) > 1
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    count = f"{wrong.sum()} of {wrong.size} elements differ"
    return f"{count}; at {at} it has {actual[at]}, not {expected[at]}"


def _has_floats(op: Operation) -> bool:
    computing = (inner for inner in op.walk() if isinstance(inner, PointwiseOp | kernel.FoldOp))
    return any(dtype_of(inner.result) in FLOATS for inner in computing)


def _rounds_in_task(task: Operation) -> bool:
    """Whether it is attention in int16 or TF32. A last bit may then decide how a weight rounds."""
    products = (op for op in task.walk() if isinstance(op, kernel.ContractOp))
    narrow = any(op.is_hf32 or dtype_of(op.inputs[0]) == I16 for op in products)
    return narrow and isinstance(task, tile.ParallelOp)


def _attention_epsilon(program: ModuleOp) -> float:
    """Returns the precision to which attention rounds its weights, or 0."""
    if any(_rounds_in_task(op) for op in program.walk() if isinstance(op, tile.ParallelOp)):
        return _HIGH_EPSILON
    tasks = (op for op in program.walk() if isinstance(op, tile.ParallelOp) and op.in_registers)
    products = (op for task in tasks for op in task.walk() if isinstance(op, kernel.ContractOp))
    return max((float(ml_dtypes.finfo(dtype_of(op.inputs[0])).eps) for op in products), default=0)


@dataclass(frozen=True)
class Checker:
    pipeline: Pipeline
    inputs: Sequence[Array]
    threads: int
    simulate: bool

    @garbage.seldom_collected()
    def check(self, executable: Executable) -> str:
        """Returns a summary if the executable is right, and raises `Mismatch` otherwise."""
        actual, expected = self._run(executable), self._evaluate(self.pipeline.reference())
        if not (problem := self._first_difference(actual, expected)):
            return "the results agree with the evaluator's"
        if (
            reached(self.pipeline.source) > position(_LAST_ON_TENSORS)
            or executable.signature.updated
        ):
            raise Mismatch(f"the results diverge: {problem}")
        self._check_passes(expected)
        with reporting_bugs("the evaluator"):
            count, again = self._check_kernels()
        if self._first_difference(actual, again):
            raise Mismatch(f"the results diverge, though no kernel does on its own: {problem}")
        return (
            f"each of {count} kernels agrees with the evaluator on the same operands; their last "
            f"bits add up, so that in the results {problem}"
        )

    @cached_property
    def _on_tensors(self) -> ModuleOp:
        return self.pipeline.after(_LAST_ON_TENSORS)

    def _run(self, executable: Executable) -> list[Array]:
        inputs = [array.copy() for array in self.inputs]
        results: Any = loading.callable_for(executable, self.threads, self.simulate)(inputs, None)
        results = results if isinstance(results, tuple) else () if results is None else (results,)
        return [*results, *executable.signature.updated_among(inputs)]

    def _evaluate(self, program: ModuleOp) -> list[Array]:
        inputs = [array.copy() for array in self.inputs]
        with reporting_bugs("the evaluator"):
            results = evaluator.evaluate(program, self.pipeline.target, inputs)
        return [*results, *module.signature(program).updated_among(inputs)]

    def _first_difference(
        self, actual: Iterable[Array], expected: Iterable[Array], slack: float = 0
    ) -> str | None:
        rounds = _has_floats(self.pipeline.source)
        found = (_difference(a, b, rounds, slack) for a, b in zip(actual, expected, strict=False))
        return next(filter(None, found), None)

    def _check_passes(self, expected: list[Array]) -> None:
        pipeline, slack = self.pipeline, _attention_epsilon(self._on_tensors)
        slack += self._cost_of_options(expected)
        if self._first_difference(self._evaluate(self._on_tensors), expected, slack):
            for program in pipeline.stages(pipeline.passes, verifying=True):
                if reached(program) < position("approximate"):
                    continue
                if problem := self._first_difference(self._evaluate(program), expected, slack):
                    raise Mismatch(f"the pass `{module.stage(program)}` diverges: {problem}")

    def _cost_of_options(self, expected: list[Array]) -> float:
        """A pass that changes last bits flips some activations' roundings, which moves the results
        by up to what `precision=` has. This returns twice that, as a share of the largest."""
        if self.pipeline.is_lowered or not approximation.has_options(self.pipeline.source):
            return 0
        pairs = zip(self._evaluate(self.pipeline.after("canonicalize")), expected, strict=True)
        wide = [(a.astype(F64), b.astype(F64)) for a, b in pairs if a.shape == b.shape]
        with np.errstate(all="ignore"):
            shares = [abs(a - b) / abs(b[np.isfinite(b)]).max(initial=0) for a, b in wide]
        return 2 * max((share[np.isfinite(share)].max(initial=0) for share in shares), default=0)

    def _check_kernels(self) -> tuple[int, list[Array]]:
        """Compiles the program again, to return all of its tensors. Each kernel is then evaluated
        on the compiled code's operands, so that no difference is passed on."""
        program = self._on_tensors.clone()
        count, function = len(set(launches(program))), module.entry(program)
        sites = module.layers(program)
        inline_layers(
            program, keeps=lambda layer: any(map(control.updated_positions, sites[layer]))
        )
        returned, producers = cast(Operation, function.body.block.last_op), _producers(function)
        returned.operands = tensors = list(dict.fromkeys([*returned.operands, *producers]))
        function.update_function_type()
        code = MachineCode(self.pipeline, lower(program.clone(), self.pipeline.target))
        actual = dict(zip(tensors, self._run(code.executable()), strict=True))
        results = defaultdict[Operation | None, list[SSAValue]](list)
        for tensor, producer in producers.items():
            results[producer].append(tensor)
        total = len(function.body.ops)
        steps = evaluator.steps(program, self.pipeline.target, self.inputs)
        with progress.bar("qcc: checking kernels") as show:
            for done, (op, values) in enumerate(steps):
                show(done / total, "")
                for tensor in results[op]:
                    _check_result(op, actual[tensor], values[tensor])
                    values[tensor] = actual[tensor].reshape(np.shape(values[tensor]))
        return count, list(actual.values())


def _check_result(op: Operation, actual: Array, expected: Array) -> None:
    slack = _HIGH_EPSILON / 4 * _rounds_in_task(op)
    if problem := _difference(actual, np.reshape(expected, actual.shape), _has_floats(op), slack):
        origin = next(filter(None, map(place, op.walk())), "")
        raise Mismatch(f"{origin}{cast(Op, op).fields()['label']} diverges first: {problem}")


def _producers(function: Operation) -> dict[SSAValue, Operation | None]:
    """Returns the kernel that last writes each dense tensor. Padded or updated tensors, partial
    extremes and a task's own scratch are left out, and so are checked as part of the kernels that
    read them."""
    block = function.regions[0].block
    writes = (op for op in function.walk() if isinstance(op, kernel.WriteOp | kernel.StoreOp))
    flags = {op.flag for op in block.ops if isinstance(op, graph.AssertOp)}
    flags |= {
        v for op in block.ops if isinstance(op, kernel.ReuseOp) for v in (op.source, op.result)
    }
    return {
        op.tensor: ancestor_in(block, op)
        for op in writes
        if memory_of(op.tensor).location == GLOBAL and not memory_of(op.tensor).storage
        if op.tensor not in flags and not op.reduce
        if {ancestor_in(block, use.operation) for use in op.tensor.uses} != {ancestor_in(block, op)}
    }
