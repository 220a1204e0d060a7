"""Builds ONNX models, among them a small encoder in the form that exporters give one."""

import itertools

import numpy as np
from onnx import helper, numpy_helper


class Builder:
    """`b.Add(x, y)` adds a node. An argument that is no name becomes an initializer."""

    def __init__(self, opset=11):
        self.nodes, self.constants, self.inputs, self.opset = [], [], [], opset
        self.names = (f"v{n}" for n in itertools.count())

    def input(self, name, dtype, shape):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def name_of(self, value):
        if not isinstance(value, str):
            array = np.asarray(value, np.float32 if type(value) is float else None)
            self.constants.append(numpy_helper.from_array(array, value := next(self.names)))
        return value

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [next(self.names) for _ in range(outputs)]
            self.nodes.append(
                helper.make_node(kind, list(map(self.name_of, inputs)), names, **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        domains = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
        return helper.make_model(graph, opset_imports=opsets)


def transformer(random, layers=2, quantized=True, width=64, heads=2):
    b = Builder()
    ids, mask = (b.input(name, "int64", ["batch", "length"]) for name in ("ids", "mask"))

    def floats(*shape):
        return random.normal(size=shape).astype(np.float32)

    def size(x, axis):
        return b.Unsqueeze(b.Gather(b.Shape(x), np.int64(axis)), axes=[0])

    def reshape(x, *tail):
        return b.Reshape(x, b.Concat(size(x, 0), size(x, 1), np.array(tail), axis=0))

    def embed(count, indices):
        table = random.integers(256, size=(count, width), dtype=np.uint8)
        return b.DequantizeLinear(b.Gather(table, indices), 0.01, np.uint8(128))

    def norm(x):
        d = b.Sub(x, b.ReduceMean(x, axes=[-1]))
        deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(d, 2.0), axes=[-1]), 1e-12))
        return b.Add(b.Mul(b.Div(d, deviation), floats(width) / 9 + 1), floats(width) / 9)

    def linears(x, k, *sizes):
        if not quantized:
            return [b.Add(floats(n), b.MatMul(x, floats(k, n) / k**0.5)) for n in sizes]
        codes, scale, zero = b.DynamicQuantizeLinear(x, outputs=3)
        sums = [
            b.MatMulInteger(
                codes, random.integers(-64, 65, (k, n), np.int8), zero, np.zeros(n, "i1")
            )
            for n in sizes
        ]
        scales = [b.Mul(scale, (1 + floats(n) / 9) / (37 * k**0.5)) for n in sizes]
        parts = zip(sums, scales, sizes, strict=True)
        return [b.Add(floats(n), b.Mul(b.Cast(acc, to=1), s)) for acc, s, n in parts]

    positions = b.Slice(np.arange(200)[None], [0], size(ids, 1), [1])
    x = norm(b.Add(embed(50, ids), embed(200, positions)))
    hidden = b.Mul(b.Sub(1.0, b.Cast(b.Unsqueeze(mask, axes=[1, 2]), to=1)), -3.4028235e38)
    for _ in range(layers):
        q, k, v = (reshape(y, heads, width // heads) for y in linears(x, width, *[width] * 3))
        q, v = (b.Transpose(y, perm=[0, 2, 1, 3]) for y in (q, v))
        scores = b.Div(b.MatMul(q, b.Transpose(k, perm=[0, 2, 3, 1])), (width / heads) ** 0.5)
        mixed = b.MatMul(b.Softmax(b.Add(scores, hidden), axis=3), v)
        mixed = reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), width)
        x = norm(b.Add(*linears(mixed, width, width), x))
        (y,) = linears(x, width, 2 * width)
        y = b.Mul(b.Mul(y, b.Add(b.Erf(b.Div(y, 2**0.5)), 1.0)), 0.5)
        x = norm(b.Add(*linears(y, 2 * width, width), x))
    return b.model(x)
