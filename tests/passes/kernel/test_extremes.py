"""The largest and least elements of whole tensors, reduced in the kernels that compute them."""

import numpy as np
import pytest

import qcc
from tests.support.data import assert_same_bits, integers, product
from tests.support.graphs import pick, schedule_options
from tests.support.lowering import Lowering, dumped
from tests.support.machines import CPUS, EVERYWHERE, compiled, run


def kernels_with(program, text):
    return [part for part in program.ir("fuse").split('qcc.map "kernel')[1:] if text in part]


@pytest.mark.seeds(18)
def test_of_a_product_under_any_schedule(seed, random):
    target, (k, n) = CPUS[seed % len(CPUS)], random.integers((1, 32), 150).tolist()
    w = integers(random, (k, n), "int8")
    # Padding would give 0, which is beyond the range at one end.
    shift = np.float32(pick(random, [-(2**22), 2**22]))

    def function(x):
        y = (x @ w).astype("f4") + shift
        return y - y.min() + y.T.max(axis=1).max()

    spec = qcc.Spec(("m", k), "int8")
    name = Lowering(function, spec, target=target).ir("legalize").split('atom "')[1].split('"')[0]
    atom = qcc.targets.find(target).atom(name)
    variants = {name: schedule_options(random, atom) for name in ("small", "wide")}
    schedule = qcc.Schedule({"*": variants} if seed % 3 else {})
    program = compiled(function, spec, target=target, schedule=schedule, threads=1 + seed % 3)
    (kernel,) = kernels_with(program, 'reduce "min"')
    assert "qcc.contract" in kernel and 'reduce "max"' in kernel
    for m in (1, int(random.integers(2, 30)), int(random.integers(30, 300))):
        x = integers(random, (m, k), "int8")
        y = product(x, w).astype("f4") + shift
        assert np.array_equal(run(program, x), y - y.min() + y.max())


@pytest.mark.seeds(12)
def test_of_inputs_wherever_the_extreme_or_a_nan_is(seed, random):
    shape = [[40_001], [37, 1111], [3, 700, 5], [1, 2, 1, 515]][seed % 4]
    dtype = pick(random, ["float32", "float64", "int8", "uint16", "int64", "float16"])
    spec = qcc.Spec([pick(random, [size, f"n{a}"]) for a, size in enumerate(shape)], dtype)
    target = EVERYWHERE[seed % len(EVERYWHERE)]
    program = compiled(lambda x: (x.max(), x.min(keepdims=True)), spec, target=target, threads=2)
    for place in (0, -1, int(random.integers(np.prod(shape)))):
        for value in (1, 100, *[np.nan, -np.nan] * ("float" in dtype)):
            x = random.integers(2, 100, shape).astype(dtype)
            x.flat[place] = value
            for actual, wanted in zip(
                run(program, x), (x.max(), x.min(keepdims=True)), strict=True
            ):
                np.testing.assert_array_equal(actual, wanted, strict=True)


def test_a_products_extreme_needs_no_temporary(random):
    w, x = integers(random, (64, 512), "int8"), integers(random, (4096, 64), "int8")
    program = qcc.compile(lambda x: abs(x @ w).max(), x)
    assert "[4096, 512]" not in program.ir("fuse")
    assert run(program, x) == abs(product(x, w)).max()


def test_two_extremes_of_an_input_share_a_sweep(random):
    x = random.normal(size=(50, 70)).astype("f4")
    program = qcc.compile(lambda x: x.max() - x.min(), x)
    assert len(kernels_with(program, "qcc.read %x")) == 1
    assert "partial results of the tasks of kernel0" in " ".join(program.explain().split())
    assert run(program, x) == x.max() - x.min()


@pytest.mark.parametrize("form", ["norm", "attention", "slices"])
@pytest.mark.sweep("form")
def test_of_the_last_stage_of_a_chain(form, random, tmp_path):
    a = random.normal(size=(32, 32)).astype("f4")
    function, shape, sizes = {
        "norm": (lambda x: qcc.layer_norm(x), (3, 23, 384), ("b", "n", 384)),
        "attention": (lambda x: qcc.softmax(x @ x.mT) @ x, (2, 70, 32), ("b", "n", 32)),
        "slices": (lambda x: a @ qcc.tanh(x @ a), (9, 32, 32), ("e", 32, 32)),
    }[form]

    def with_extremes(x):
        y = function(x)
        return y, y.min(), abs(y).max()

    x = random.normal(size=shape).astype("f4")
    program = qcc.compile(with_extremes, qcc.Spec(sizes, "f4"), threads=2)
    dumps = dumped(program, tmp_path, "fuse", "chain", "schedule", "tile")
    chained = dumps["chain"].read_text()
    assert chained.count("tile.parallel") == 1
    y, least, largest = run(program, x)
    assert_same_bits(y, qcc.compile(function, qcc.Spec(sizes, "f4"))(x))
    assert (least, largest) == (y.min(), abs(y).max())
    assert chained.count("qcc.store") == 3
    for path in dumps.values():
        _, *ends = qcc.evaluate(path, x)
        np.testing.assert_allclose(ends, (least, largest), rtol=1e-5)


def test_an_empty_tensor_has_none():
    program = qcc.compile(lambda x: (x * 2).max(), qcc.Spec(("m", 64), "f4"))
    with pytest.raises(qcc.Error, match="m"):
        program(np.zeros((0, 64), "f4"))


@pytest.mark.parametrize(
    ("edit", "cause"), [('[0] reduce "sum"', '"max" or "min"'), ('[1] reduce "max"', "subscript")]
)
def test_a_bad_reducing_write_is_refused(edit, cause, tmp_path):
    text = Lowering(lambda x: x.max(), qcc.Spec(("m",), "f4")).ir("fuse")
    (path := tmp_path / "edited.mlir").write_text(text.replace('[0] reduce "max"', edit))
    with pytest.raises(qcc.Error, match=cause):
        qcc.compile(path)


@pytest.mark.parametrize("sizes", [(32, 32), ("m", 64), (3, 5, 96), ("m", 1, 40)])
def test_an_extreme_may_meet_its_own_tensor(sizes, random):
    def function(x):
        return x - x.max(), (x / x.max(keepdims=True)).min()

    x = random.normal(size=[17 if size == "m" else size for size in sizes]).astype("f4")
    results = run(qcc.compile(function, qcc.Spec(sizes, "f4")), x)
    for actual, wanted in zip(results, function(x), strict=True):
        assert np.array_equal(actual, wanted)


@pytest.mark.parametrize("sizes", [("m", 3), ("a", "b", "c")])
def test_rows_that_may_be_short_get_no_partial_results(sizes):
    program = Lowering(lambda x: (x - x[:, :1]).max(), qcc.Spec(sizes, "f4"))
    assert "] reduce" not in program.ir("schedule")


def test_a_gpu_refuses_a_write_that_reduces(tmp_path):
    text = Lowering(lambda x: x.max(), qcc.Spec(("m",), "f4")).ir("fuse")
    (path := tmp_path / "fused.mlir").write_text(text)
    with pytest.raises(qcc.Error, match="is for a CPU"):
        qcc.compile(path, target="sm_80", simulate=True)


@pytest.mark.seeds(24)
def test_random_graphs(seed, random):
    shape = (*random.integers(2, 9, random.integers(1, 3)).tolist(), pick(random, [32, 45, 520]))
    w = random.integers(-1, 2, (shape[-1], shape[-1])).astype("f4")
    steps = [
        lambda a, b: a - b.max(),
        lambda a, b: np.maximum(a, b.T.min(keepdims=True)),
        lambda a, b: a + b,
        lambda a, b: np.clip(a, -3, 3) @ w,
        lambda a, b: a - a.max(axis=-1, keepdims=True) + abs(b).max(axis=0).max(),
        lambda a, b: np.concatenate([a[..., 1:], b[..., :1]], -1),
        lambda a, b: b[::-1] - a[..., ::2].min(),
    ]
    plan = [(pick(random, steps), *random.integers(n + 1, size=2)) for n in range(6)]

    def function(x):
        values = [x]
        for step, a, b in plan:
            values.append(step(values[a], values[b]))
        return values[-1], values[-2].max(), values[-3].min() - values[-1].max()

    x = random.integers(-9, 10, shape).astype("f4")
    spec = qcc.Spec([pick(random, [shape[0], "m"]), *shape[1:]], "f4")
    program = compiled(function, spec, target=CPUS[seed % len(CPUS)], threads=1 + seed % 3)
    for actual, wanted in zip(run(program, x), function(x), strict=True):
        assert np.array_equal(actual, wanted)
