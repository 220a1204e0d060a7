"""ResNet-50's convolutions and MobileNet's depthwise ones, with bias and ReLU, on one thread.

Each peer gets the layout that it takes: ONNX Runtime channels-first, and oneDNN channels-last. qcc
races each in that peer's layout.
"""

import numpy as np

import qcc
from benchmarks.tables import label, with_mean
from benchmarks.timing import onnx_runtime, race

# Channels, outputs, height and width, taps, stride
RESNET = [
    (3, 64, 224, 7, 2), (64, 64, 56, 1, 1), (64, 64, 56, 3, 1), (64, 256, 56, 1, 1),
    (256, 64, 56, 1, 1), (256, 128, 56, 1, 1), (128, 128, 56, 3, 2), (128, 512, 28, 1, 1),
    (256, 512, 56, 1, 2), (512, 128, 28, 1, 1), (128, 128, 28, 3, 1), (512, 256, 28, 1, 1),
    (256, 256, 28, 3, 2), (256, 1024, 14, 1, 1), (512, 1024, 28, 1, 2), (1024, 256, 14, 1, 1),
    (256, 256, 14, 3, 1), (1024, 512, 14, 1, 1), (512, 512, 14, 3, 2), (512, 2048, 7, 1, 1),
    (1024, 2048, 14, 1, 2), (2048, 512, 7, 1, 1), (512, 512, 7, 3, 1),
]  # fmt: skip
DEPTHWISE = [(32, 32, 112, 3, 1), (144, 144, 56, 3, 2), (192, 192, 28, 3, 1), (576, 576, 14, 3, 1)]
SCALE, ZERO_POINT = 2.0**-9, 3


class Layer:
    def __init__(self, shape, integer, depthwise):
        channels, outputs, size, taps, self.stride = shape
        random, self.integer = np.random.default_rng(0), integer
        self.groups, self.padding = channels if depthwise else 1, taps // 2
        # So small that no peer's sum of two products saturates, though qcc cannot count on that.
        self.x = random.integers(0, 8, (1, channels, size, size)).astype("u1" if integer else "f4")
        w = random.integers(-127, 128, (outputs, channels // self.groups, taps, taps))
        self.w, self.bias = w.astype("i1" if integer else "f4"), np.arange(outputs, dtype="f4")
        self.last = np.ascontiguousarray(self.x.transpose(0, 2, 3, 1))

    def graph(self, x):
        options = {"stride": self.stride, "padding": self.padding, "groups": self.groups}
        if not self.integer:
            return qcc.relu(qcc.conv(x, self.w, self.bias, **options))
        acc = qcc.conv(x, self.w, self.bias.astype("i4"), x_zero_point=ZERO_POINT, **options)
        return qcc.round(acc.astype("f4") * SCALE).astype("u1")

    def ours(self):
        def channels_last(x):
            return self.graph(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)

        first = qcc.compile(self.graph, self.x, threads=1)
        last = qcc.compile(channels_last, self.last, threads=1)
        return lambda: first(self.x), lambda: last(self.last).transpose(0, 3, 1, 2)

    def onednn(self):
        import torch

        x, w, bias = map(torch.from_numpy, (self.last, self.w, self.bias))
        x, pairs = x.permute(0, 3, 1, 2), ([self.stride] * 2, [self.padding] * 2, [1, 1])
        if not self.integer:
            geometry, ops = (pairs[1], pairs[0], pairs[2], self.groups), torch.ops.mkldnn
            w = ops._reorder_convolution_weight(w, *geometry, list(x.shape))
            return lambda: ops._convolution_pointwise(x, w, bias, *geometry, "relu", [], "")
        geometry, ops = (*pairs, self.groups), torch.ops.onednn
        scales, points = torch.ones(len(w)), torch.zeros(len(w), dtype=torch.int64)
        w = ops.qconv_prepack(w, scales, 1.0, ZERO_POINT, *geometry, list(x.shape))
        given = x, 1.0, ZERO_POINT, w, scales, points, bias, *geometry, 1 / SCALE, 0, None
        return lambda: ops.qconv_pointwise(*given, "none", [], "")

    def ort(self):
        from onnx.helper import make_node

        options = {"strides": [self.stride] * 2, "pads": [self.padding] * 4, "group": self.groups}
        if not self.integer:
            constants = {"w": self.w, "b": self.bias}
            nodes = [make_node("Conv", [*"xwb"], ["c"], **options), make_node("Relu", ["c"], ["y"])]
        else:
            one, step = np.float32(1), np.float32(1 / SCALE)
            values = one, np.uint8(ZERO_POINT), self.w, one, np.int8(0), step, np.uint8(0)
            constants = dict(zip("abcdefgh", (*values, self.bias.astype("i4")), strict=True))
            nodes = [make_node("QLinearConv", ["x", *constants], ["y"], **options)]
        session = onnx_runtime(nodes, {"x": self.x}, constants, self.x.dtype)
        return lambda: session.run(None, {"x": self.x})[0]


def compared(shapes, integer, depthwise=False):
    import torch

    torch.set_num_threads(1)
    rows = []
    for shape in shapes:
        layer = Layer(shape, integer, depthwise)
        calls = dict(enumerate((*layer.ours(), layer.ort(), layer.onednn())))
        first, *others = (np.asarray(call()).astype("f8") for call in calls.values())
        assert all(abs(first - other).max() <= integer for other in others), shape
        first, last, ort, onednn = race(calls, rounds=5).values()
        work = 2e-9 * np.size(others[0]) * layer.w[0].size
        rows.append({
            "shape": label(*shape), "first_gops": work / first, "last_gops": work / last,
            "first_speedup": ort / first, "last_speedup": onednn / last,
            "best_speedup": min(ort, onednn) / min(first, last),
        })  # fmt: skip
    return with_mean(rows, "first_speedup", "last_speedup", "best_speedup")


def report():
    kinds = {
        "float32": compared(RESNET, integer=False),
        "int8": compared(RESNET, integer=True),
        "Depthwise 3 x 3": compared(DEPTHWISE, integer=False, depthwise=True),
    }
    yield "layers", [{"case": kind} | row for kind, rows in kinds.items() for row in rows[:-1]]
    yield "means", [rows[-1] | {"case": kind} for kind, rows in kinds.items()]
