"""`RNN`, `GRU`, `LSTM` and `LinearAttention`, against ONNX Runtime and ONNX's own evaluator."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import qcc
from tests.support.data import integers
from tests.support.graphs import pick
from tests.support.peer import assert_agrees
from tests.support.transformer import Builder

GATES = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}
"""Each one's gates and activations."""
ACTIVATIONS = {
    "Sigmoid": (), "Tanh": (), "Relu": (), "Softsign": (), "LeakyRelu": (0.2,), "Elu": (0.7,),
    "HardSigmoid": (0.3, 0.4), "ScaledTanh": (0.9, 0.6), "Affine": (0.3, 0.1),
}  # fmt: skip


def normal(random, *shape):
    return random.standard_normal(shape, np.float32) / 2


def random_layer(kind, random):
    b, (gates, functions) = Builder(14), GATES[kind]
    direction = pick(random, ["forward", "reverse", "bidirectional", "bidirectional"])
    ways, size = 1 + (direction == "bidirectional"), int(random.integers(1, 20))
    options = {"direction": direction, "hidden_size": size}
    if random.random() < 0.5:
        names = options["activations"] = [
            pick(random, [*ACTIVATIONS]) for _ in range(ways * functions)
        ]
        for place, key in enumerate(("activation_alpha", "activation_beta")):
            numbers = [own[place] for own in map(ACTIVATIONS.get, names) if own[place:]]
            options |= {key: numbers} if numbers else {}
    options |= pick(random, [{}, {"clip": 0.8}])
    flag = {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(kind)
    options |= {flag: int(random.integers(2))} if flag else {}
    weights = (normal(random, ways, gates * size, width) for width in (5, size))
    optional = [normal(random, ways, 2 * gates * size), b.input("lengths", "i4", ["batch"])]
    optional += [
        b.input(name, "f4", [ways, "batch", size]) for name in "hc"[: 1 + (kind == "LSTM")]
    ]
    optional += [normal(random, ways, 3 * size)] * (kind == "LSTM")
    given = b.input("x", "f4", ["time", "batch", 5]), *weights
    given += tuple(own if random.random() < 0.7 else "" for own in optional)
    return b.model(*getattr(b, kind)(*given, outputs=2 + (kind == "LSTM"), **options)), ways, size


@pytest.mark.seeds(2)
@pytest.mark.parametrize("kind", GATES)
def test_any_layer(kind, seed, random):
    model, ways, size = random_layer(kind, random)
    program = qcc.compile(model)
    for time, lengths in (1, [1]), (6, [6, 2, 0, 5]):
        states = {name: normal(random, ways, len(lengths), size) for name in "hc"}
        x = normal(random, time, len(lengths), 5)
        assert_agrees(program, model, {"x": x, "lengths": np.int32(lengths), **states}, 1e-4)


def test_a_layer_stops_at_its_padding():
    b, ones = Builder(14), np.ones((2, 1, 1), "f4")
    x, lengths = b.input("x", "f4", [3, 1, 1]), b.input("lengths", "i4", [1])
    options = {"direction": "bidirectional", "hidden_size": 1, "activations": ["Relu"] * 2}
    program = qcc.compile(b.model(*b.RNN(x, ones, ones, "", lengths, outputs=2, **options)))
    for padding in 100, np.nan:
        y, last = program(np.float32([1, 2, padding]).reshape(3, 1, 1), [2])
        assert y.reshape(3, 2).T.tolist() == [[1, 3, 0], [3, 2, 0]] and last.ravel().tolist() == [
            3,
            3,
        ]
    with pytest.raises(qcc.Error, match="length must be from 0"):
        program(np.zeros((3, 1, 1), "f4"), [4])


@pytest.mark.parametrize(("dtype", "columns"), [("int8", ()), ("uint8", (32,))])
def test_a_quantized_lstm(dtype, columns, random):
    b, zero = Builder(14), np.full((2, *columns), 0 if dtype == "int8" else 60, dtype)
    weights = (integers(random, (2, rows, 32), dtype) // 2 for rows in (12, 8))
    scales = random.uniform(0.002, 0.004, (2, 2, *columns)).astype("f4")
    given = b.input("x", "f4", ["time", 2, 12]), *weights, normal(random, 2, 64), "", "", "", ""
    options = {"direction": "bidirectional", "hidden_size": 8, "domain": "com.microsoft"}
    made = b.DynamicQuantizeLSTM(*given, scales[0], zero, scales[1], zero, outputs=3, **options)
    assert_agrees(
        qcc.compile(model := b.model(*made)), model, {"x": normal(random, 7, 2, 12)}, 2e-3
    )


def test_linear_attention_at_run_time_sizes(random):
    b, widths = Builder(29), {"q": 32, "k": 16, "v": 12, "decay": 2, "beta": 2}
    q, k, v, decay, beta = (b.input(n, "f4", ["batch", "time", w]) for n, w in widths.items())
    given = q, k, v, b.input("state", "f4", ["batch", 2, 8, 6]), decay, beta
    model = b.model(*b.LinearAttention(*given, outputs=2, q_num_heads=4, kv_num_heads=2))
    program = qcc.compile(model)
    for batch, time in (1, 1), (2, 9):
        feed = {name: normal(random, batch, time, width) for name, width in widths.items()}
        feed["state"] = normal(random, batch, 2, 8, 6)
        for pair in zip(program(**feed), ReferenceEvaluator(model).run(None, feed), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4)
