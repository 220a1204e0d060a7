"""The int8 layer on shapes that nothing was tuned for, on two threads, and against the tuner."""

from statistics import geometric_mean

import numpy as np

import qcc
from benchmarks.int8_layer import PEERS, SHAPES, Layer, checked, faster_form
from benchmarks.tables import label
from benchmarks.timing import race


def fresh(count, seed=0):
    """Log-uniform: m to 512, and k and n from 128 to 11008."""
    logs = np.random.default_rng(seed).uniform(
        np.log([1, 128, 128]), np.log([512, 11008, 11008]), (count, 3)
    )
    return [tuple(shape) for shape in np.exp(logs).round().astype(int).tolist()]


def speed_up(layer, threads):
    calls = {peer: faster_form(make, layer, threads) for peer, make in PEERS.items()}
    calls = checked(layer, calls | {"qcc": layer.qcc(threads)})
    seconds = race(calls, rounds=6, rest=0.06 * (threads > 1))
    return min(seconds[peer] for peer in PEERS) / seconds["qcc"]


def summary(ratios):
    lowest = min(ratios, key=ratios.get)
    mean = geometric_mean(ratios.values())
    return {"mean": mean, "lowest": ratios[lowest], "lowest_at": label(*lowest)}


def against_peers():
    rows = []
    for name, shapes, counts in (("The eight", SHAPES, [2]), ("24 fresh ones", fresh(24), [1, 2])):
        for threads in counts:
            ratios = {shape: speed_up(Layer(*shape), threads) for shape in shapes}
            rows.append({"case": name, "threads": threads} | summary(ratios))
    return rows


def against_tuner(seconds=10):
    ratios = {}
    for shape in [*SHAPES[::2], *fresh(4, seed=1)]:
        layer = Layer(*shape)
        best = qcc.tune(*layer.source(), sizes={"m": shape[0]}, budget=seconds, threads=1)
        times = race({"default": layer.qcc(1), "tuned": layer.qcc(1, schedule=best)})
        ratios[shape] = times["tuned"] / times["default"]
    return summary(ratios)


def tiny_call():
    layer = Layer(1, 64, 64)
    ours, theirs = race({0: layer.qcc(1), 1: faster_form(Layer.onnx_runtime, layer, 1)}).values()
    return {"qcc_us": 1e6 * ours, "peer_us": 1e6 * theirs}


def report():
    yield "shapes", against_peers()
    yield "tuner", [against_tuner()]
    yield "tiny", [tiny_call()]
