"""Random programs over sizes give NumPy's results or ONNX's, and are refused where those refuse."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import qcc
from tests.frontend.sizes import programs
from tests.support.data import assert_same_bits
from tests.support.machines import call_fenced

REFUSALS = ValueError, IndexError, ZeroDivisionError, RuntimeError, TypeError


def outcomes(reference):
    """For each pair of sizes: the inputs, and the results or the kind of refusal."""
    for n, m in programs.SIZES:
        given = programs.inputs(n, m)
        try:
            yield given, reference(*given)
        except programs.Broadcast:
            continue
        except REFUSALS:
            yield given, None


def check(compile_program, reference):
    expected = list(outcomes(reference))
    try:
        program = compile_program()
    except (qcc.Error, ZeroDivisionError):
        assert all(results is None for _, results in expected)
        return
    for given, results in expected:
        if results is None:
            with pytest.raises(qcc.Error, match=r"\b[nm] (=|is) \d+|expected shape"):
                program(*given)
            continue
        for actual, wanted in zip(call_fenced(program, *given), results, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.seeds(12)
def test_traced(seed, random):
    steps, specs = programs.program(random, 4), [qcc.Spec(s, "int64") for s in programs.SHAPES]
    check(
        lambda: qcc.compile(lambda x, y: programs.run(steps, qcc, x, y), *specs, target="generic"),
        lambda x, y: programs.run(steps, np, x, y),
    )


_OPERATORS = {
    "+": "Add", "-": "Sub", "*": "Mul", "//": "Div", "%": "Mod", "min": "Min", "max": "Max",
    "neg": "Neg", "abs": "Abs",
}  # fmt: skip


class Exporter:
    """Spells a program as an exporter would. Its `Div` truncates, and ONNX's slices are not quite
    Python's, so the model has a meaning of its own."""

    def __init__(self, steps):
        self.nodes, self.tensors, self.divisors, self.sums = [], ["x", "y"], [], []
        for kind, *rest in steps:
            self.tensors.append(getattr(self, kind)(*rest))

    def node(self, kind, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value):
        return self.node("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def integer(self, item):
        if isinstance(item, int):
            return self.constant(item)
        if item[0] == "size":
            shape = self.node("Shape", self.tensors[item[1]])
            return self.node("Gather", shape, self.constant(item[2]))
        operands = list(map(self.integer, item[1:]))
        self.divisors += operands[1:] * (item[0] in ("//", "%"))
        return self.node(_OPERATORS[item[0]], *operands)

    def listed(self, item):
        return self.node("Unsqueeze", self.integer(item), self.constant([0]))

    def slice(self, source, axis, start, stop, step, data=None):
        far = 2**63 - 1 if not isinstance(step, int) or step > 0 else -(2**63)
        ends = -far - 1 if start is None else start, far if stop is None else stop
        self.ends = list(map(self.listed, (*ends, axis, step)))
        return self.node("Slice", data or self.tensors[source], *self.ends)

    def table(self, source, axis, *bounds):
        return self.slice(source, 0, *bounds, data=self.constant(programs.TABLE))

    def range(self, *bounds):
        return self.node("Range", *map(self.integer, bounds))

    def value(self, source, axis, item):
        return self.node("Add", self.tensors[source], self.integer(item))

    def index(self, source, axis, item):
        return self.node("Gather", self.tensors[source], self.listed(item), axis=axis)

    def pairs(self, source, *_):
        return self.node("Reshape", self.tensors[source], self.constant([-1, 2]))

    def halves(self, source, axis, _):
        self.sums.append(
            self.node("Split", self.tensors[source], outputs=2, axis=axis, num_outputs=2)
        )
        return self.node("Mul", *self.sums[-1])

    def full(self, source, count, item):
        return self.node("Expand", self.integer(item), self.listed(count))

    def join(self, first, second, axis):
        return self.node("Concat", self.tensors[first], self.tensors[second], axis=axis)

    def add(self, first, second, _):
        self.sums.append([self.tensors[first], self.tensors[second]])
        return self.node("Add", *self.sums[-1])

    def model(self):
        def info(name, shape=None):
            return helper.make_tensor_value_info(name, TensorProto.INT64, shape)

        inputs = list(map(info, "xy", programs.SHAPES))
        graph = helper.make_graph(self.nodes, "g", inputs, list(map(info, self.tensors[2:])))
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def onnx_reference(exporter):
    """ONNX's evaluator, held to the specification where it simply passes a case to NumPy."""
    from onnx.reference.op_run import OpRun

    class Slice(OpRun):
        def _run(self, x, starts, ends, axes, steps):
            (start,), (stop,), (axis,), (step,) = (a.tolist() for a in (starts, ends, axes, steps))
            start = max(start, -x.shape[axis]) if step < 0 else start  # it is clamped to 0
            return (x[*[slice(None)] * axis, slice(start, stop, step)],)

    class Gather(OpRun):
        def _run(self, x, indices, axis=0):
            if not np.all((-x.shape[axis] <= indices) & (indices < x.shape[axis])):
                raise IndexError()  # even if other axes are empty
            return (np.take(x, indices, axis),)

    evaluator = ReferenceEvaluator(exporter.model(), new_ops=[Slice, Gather])

    def run(x, y):
        with np.errstate(all="ignore"):
            values = evaluator.run(None, {"x": x, "y": y}, intermediate=True)
        if any(values[name] == 0 for name in exporter.divisors):
            raise programs.Broadcast()  # ONNX leaves this undefined
        if any(values[a].shape != values[b].shape for a, b in exporter.sums):
            raise programs.Broadcast()
        return [np.asarray(values[name]) for name in exporter.tensors[2:]]

    return run


@pytest.mark.seeds(12)
def test_imported(seed, random):
    exporter = Exporter(programs.program(random, 4))
    check(lambda: qcc.compile(exporter.model(), target="generic"), onnx_reference(exporter))
