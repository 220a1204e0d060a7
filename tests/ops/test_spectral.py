"""The spectral-element operators, and the chaining of kernels that makes each of them one."""

import inspect
import re
from dataclasses import replace

import numpy as np
import pytest

import qcc
from examples import poisson
from qcc import targets
from qcc.ops import sem
from qcc.targets.target import Caches
from tests.support.data import assert_same_bits
from tests.support.gpu import assemble, opcodes
from tests.support.lowering import Lowering, final_ir, launches
from tests.support.machines import CPUS, EVERYWHERE, compiled, run


def along(axis, matrix, field):
    return np.moveaxis(np.moveaxis(field, axis, -1) @ matrix, -1, axis)


def gradient(a, direction):
    derivatives = (along(-1 - n, a[f"d{c}"], a["u"]) for n, c in enumerate("xyz"))
    return sum(a[direction.format(c)] * d for c, d in zip("rst", derivatives, strict=True))


def weak(a, fields):
    return sum(
        along(-1 - n, a[f"d{c}t"], f) for n, (c, f) in enumerate(zip("xyz", fields, strict=True))
    )


def ax_helm(a):
    rows = [("g11", "g12", "g13"), ("g12", "g22", "g23"), ("g13", "g23", "g33")]
    renamed = ({c: a[g] for c, g in zip("rst", row, strict=True)} for row in rows)
    return weak(a, [a["h1"] * gradient(a | metrics, "{}") for metrics in renamed])


REFERENCES = {
    sem.cdtp: lambda a: weak(a, [a["x"] * a["w3"] * a[f"d{c}"] for c in "rst"]),
    sem.dudxyz: lambda a: gradient(a, "d{}") * a["jacinv"],
    sem.opgrad: lambda a: [a["w3"] * gradient(a, "d{}d" + c) for c in "xyz"],
    sem.conv1: lambda a: a["jacinv"] * sum(a[f"v{c}"] * gradient(a, "d{}d" + c) for c in "xyz"),
    sem.ax_helm: ax_helm,
}


def arguments(operator, lx, random, dtype="f8", count=3):
    ranks = dict.fromkeys("dx dy dz dxt dyt dzt".split(), 2) | {"w3": 3}
    return {
        name: random.normal(size=(count, lx, lx, lx)[-ranks.get(name, 4) :]).astype(dtype)
        for name in inspect.signature(operator).parameters
    }


def specs_for(arrays):
    return [qcc.Spec(("e", *a.shape[1:]), a.dtype) if a.ndim == 4 else a for a in arrays.values()]


def program_for(operator, arrays, target="host", **options):
    return compiled(operator, *specs_for(arrays), target=target, **options)


def lowering(operator, lx, random, target):
    return Lowering(operator, *specs_for(arguments(operator, lx, random)), target=target)


@pytest.mark.seeds(15)
@pytest.mark.slow
def test_every_size_against_numpy(seed, random):
    lx, (operator, reference) = 2 + seed % 15, list(REFERENCES.items())[(seed + seed // 15) % 5]
    dtype, bound = [("f8", 1e-13), ("f4", 1e-5)][seed % 3 == 2]
    arrays = arguments(operator, lx, random, dtype, count=2)
    program = program_for(operator, arrays, EVERYWHERE[seed % len(EVERYWHERE)])
    wide = {name: array.astype("f8") for name, array in arrays.items()}
    largest = np.max(reference({name: abs(array) for name, array in wide.items()}))
    assert abs(np.array(run(program, *arrays.values())) - reference(wide)).max() <= bound * largest


@pytest.mark.parametrize("operator", REFERENCES)
@pytest.mark.sweep("operator")
def test_one_kernel_whose_scratch_does_not_grow(operator, random):
    program = program_for(operator, arguments(operator, 8, random), threads=1)
    assert launches(program) == 1
    assert program.workspace_size(e=1) == program.workspace_size(e=10**6) < 32768


@pytest.mark.parametrize("lx", [2, 3, 8, 16])
def test_the_nodes_integrate_and_differentiate_polynomials(lx):
    nodes, weights, d = sem.gll(lx)
    assert (nodes[0], nodes[-1]) == (-1, 1)
    assert weights @ nodes ** (2 * lx - 4) == pytest.approx(2 / (2 * lx - 3), rel=1e-13)
    z, y, x = np.meshgrid(nodes, nodes, nodes, indexing="ij")
    u, one = (x ** (lx - 1) * y * z)[None], np.ones((1, lx, lx, lx))
    actual = sem.dudxyz(u, one, 0 * one, 0 * one, d.T, d.T, d.T, one)
    assert abs(actual - (lx - 1) * x ** (lx - 2) * y * z).max() < 1e-12


def test_cdtp_is_the_adjoint_and_ax_helm_is_symmetric(random):
    d, (u, x, h1, *g) = sem.gll(6)[2], random.normal(size=(9, 4, 6, 6, 6))
    weak = np.sum(u * sem.cdtp(x, *g[:3], d, d, d, h1[0]))
    assert weak == pytest.approx(np.sum(x * h1[0] * sem.dudxyz(u, *g[:3], d.T, d.T, d.T, x**0)))
    au, ax, constant = (sem.ax_helm(v, d.T, d.T, d.T, d, d, d, h1, *g) for v in (u, x, x**0))
    assert np.sum(x * au) == pytest.approx(np.sum(u * ax))
    assert abs(constant).max() < 1e-12


def test_an_element_depends_on_no_other(anywhere, random):
    arrays = arguments(sem.ax_helm, 5, random)
    program = program_for(sem.ax_helm, arrays, anywhere)
    clean = program(*arrays.values())
    arrays["u"][1], arrays["g11"][1] = np.inf, np.nan
    assert_same_bits(run(program, *arrays.values())[::2], clean[::2])


@pytest.mark.parametrize(("lx", "opcode"), [(8, "DMMA"), (7, "DMMA"), (2, "DFMA")])
@pytest.mark.sweep("lx", "opcode")
def test_tensor_cores_unless_padding_wastes_them(lx, opcode, random, tmp_path):
    program = program_for(sem.cdtp, arguments(sem.cdtp, lx, random), "sm_90a")
    (kernel,) = assemble(program, tmp_path).values()
    assert {op[:4] for op in opcodes(kernel.sass)} & {"DMMA", "DFMA"} == {opcode}
    assert not kernel.spills
    assert max(map(int, re.findall(r"vec.place \[(\d+)", final_ir(program)))) + 8 * lx**3 <= 17920


def test_any_graph_of_that_form_is_chained(anywhere, random):
    a, b = (random.integers(-3, 4, shape).astype("i1") for shape in ((12, 20), (6, 10)))

    def function(x):
        first = x @ a
        second = b.astype("f4") @ (first - first.max(axis=2, keepdims=True)).astype("f4")
        return first, second.sum(axis=0), second * 2

    x = random.integers(-3, 4, (5, 10, 12)).astype("i1")
    program = compiled(function, qcc.Spec(("n", 10, 12), "i1"), target=anywhere)
    assert program.ir("chain").count("tile.parallel") == 1
    first = x.astype("i4") @ a
    second = b @ (first - first.max(axis=2, keepdims=True))
    for actual, expected in zip(run(program, x), (first, second.sum(0), second * 2), strict=True):
        assert np.array_equal(actual, expected)


@pytest.mark.seeds(9)
def test_tiny_products_along_rows_and_columns_share_a_kernel(seed, random):
    height, width, count = *random.integers(3, 17, 2).tolist(), [1, 3, "e"][seed % 3]
    u = random.integers(-9, 10, (3 if count == "e" else count, height, width)).astype("f4")
    a, b = (random.integers(-9, 10, (n, n)).astype("f4") for n in (height, width))
    fixed = random.random(2) < 0.5

    def function(u, left, right):
        across = qcc.einsum("ejl,li->eji", u * 2, b if fixed[0] else right)
        return across * u - qcc.einsum("jl,eli->eji", a if fixed[1] else left, u + 1)

    spec = qcc.Spec((count, height, width), "f4")
    program = compiled(function, spec, a, b, target=CPUS[seed % len(CPUS)])
    assert program.ir("fuse").count('qcc.map "kernel') == 1
    assert program.ir("chain").count("tile.parallel") == (count != 1)
    assert np.array_equal(run(program, u, a, b), (2 * u @ b) * u - a @ (u + 1))


@pytest.mark.seeds(9)
def test_operands_with_common_work_are_hoisted_into_the_stage_before(seed, random):
    """Each axis has a size of its own, and the matrices need not be square."""
    dtype, sizes = ["f4", "f8"][seed % 2], random.integers(2, 13, 3).tolist()
    lengths = sizes if seed % 3 else random.integers(2, 13, 3).tolist()

    def draw(*shape):
        return random.integers(-4, 5, shape).astype(dtype)

    def function(x, y, w, a, b, c, einsum=qcc.einsum):
        v, (k, j, i) = x * w, map(slice, sizes)
        total = einsum("li,ekjl->ekji", a, (v * y)[:, k, j])
        total = total - einsum("lj,ekli->ekji", b, (v + y)[:, k, :, i])
        return total + einsum("lk,elji->ekji", c, v[:, :, j, i])

    ks = np.maximum(sizes, lengths).tolist()
    arrays = [draw(3, *ks), draw(3, *ks), draw(*ks)]
    arrays += [draw(ks[axis], sizes[axis]) for axis in (2, 1, 0)]
    program = program_for(function, dict(enumerate(arrays)), CPUS[seed % len(CPUS)])
    assert np.array_equal(run(program, *arrays), function(*arrays, einsum=np.einsum))


def avx512(follows_streams):
    return replace(targets.find("avx512"), caches=Caches(follows_streams=follows_streams))


def prefetches_and_products(program):
    """A `p` or an `f` for each, and a `|` where a loop ends."""
    body = program.assembly.split("kernel0_chain:")[1].split("Lfunc_end")[0]
    words = re.findall(r"^\t(prefetcht|jne|vfmadd)", body, re.M)
    return "".join({"prefetcht": "p", "jne": "|"}.get(word, "f") for word in words)


def test_prefetches_are_spread_over_every_stage_and_cover_each_field(random):
    program = lowering(sem.ax_helm, 8, random, avx512(True))
    assert program.ir("fuse").count('qcc.map "kernel') == 4
    steps = prefetches_and_products(program)
    assert "ppp" not in steps
    fetching = ["p" in loop for loop in steps.split("|") if "f" in loop]
    assert sorted(fetching) == [False] * 4 + [True] * 4  # a version for fields in cache, too
    assert "prefetcht0" not in program.assembly
    fetched = re.findall(r"tile.prefetch %(\w+)", program.ir("tile"))
    assert sorted(fetched) == sorted("u h1 g11 g22 g33 g12 g13 g23 out".split())


@pytest.mark.parametrize(
    ("lx", "follows_streams", "ahead", "level"),
    [(4, False, 2, 1), (6, False, 1, 1), (8, False, 1, 2), (4, True, 8, 1), (8, True, 2, 2)],
)
def test_how_far_ahead_and_into_which_cache_slices_are_fetched(
    lx, follows_streams, ahead, level, random
):
    target = avx512(follows_streams)
    text = lowering(sem.cdtp, lx, random, target).ir("tile")
    found = re.search(r"tile.prefetch %x\[.* (\d+)\] bytes \d+ level (\d)", text)
    assert (int(found[1]), int(found[2])) == (ahead * lx**3, level)


def test_a_stage_that_goes_through_a_slice_in_order_fetches_just_ahead(random):
    program = lowering(sem.ax_helm, 8, random, avx512(False))
    assert "ppp" not in prefetches_and_products(program)
    text = program.ir("tile")
    found = re.findall(r"tile.prefetch %(\w+)\[.* (\d+)\] bytes \d+ level 1", text)
    ahead = {name: int(elements) for name, elements in found}
    assert ahead.pop("u") >= 8**3  # the first stage takes it across the planes
    assert ahead == dict.fromkeys("h1 g11 g22 g33 g12 g13 g23 out".split(), 8**2)


def prefetched(function, size):
    program = Lowering(function, qcc.Spec(("e", size, size), "f8"), target="avx512")
    return re.findall(r"tile.prefetch %(x|out)\b", program.ir("tile"))


@pytest.mark.parametrize("size", [8, 100, 30000])
def test_a_slice_is_not_fetched_for_the_sake_of_a_corner(size, random):
    a = random.normal(size=(4, 4))
    assert set(prefetched(lambda x: a @ (x[:, :4, :4] @ a), size)) == {"out"}


@pytest.mark.parametrize("size", [16, 64])
def test_few_tensors_and_few_steps_still_share_the_fetching(size, random):
    a = random.normal(size=(size, size))
    names = prefetched(lambda x: a @ ((a @ (x @ a)) @ a), size)
    assert set(names) == {"x", "out"}
    assert len(names) >= 4


def test_refusals_name_the_argument(random):
    arrays = arguments(sem.cdtp, 4, random)
    with pytest.raises(ValueError, match=r"dyt: the shape must be \(4, 4\), got \(4, 3\)"):
        sem.cdtp(**arrays | {"dyt": arrays["dyt"][:, :3]})
    with pytest.raises(TypeError, match="w3: the dtype must be x's, float64"):
        sem.cdtp(**arrays | {"w3": arrays["w3"].astype("f4")})
    with pytest.raises(qcc.Error, match="lx must be from 2"):
        sem.gll(1)


def test_the_poisson_problem_converges_exponentially():
    errors = [poisson.solve(lx)[0] for lx in (3, 5, 7)]
    assert errors[0] > 30 * errors[1] > 900 * errors[2]


@pytest.mark.parametrize(
    "target, lx, results", [("avx2", 6, 3), ("avx2", 4, 2), ("avx512", 8, 2), ("avx512", 16, 3)]
)
def test_operands_are_computed_in_the_stage_before_them(target, lx, results, random):
    """The right one only if one tile of whole vectors would not hold it."""
    program = lowering(sem.cdtp, lx, random, target)
    stages = program.ir("hoist-operands").split("qcc.map")[1:]
    assert [stage.count("qcc.contract") for stage in stages] == [1, 2]
    assert stages[0].count("qcc.write") == results


def test_an_element_has_the_same_bits_among_few_and_among_many(random):
    field, matrix = qcc.Spec(("e", 8, 8, 8), "float64"), qcc.Spec((8, 8), "float64")
    program = qcc.compile(sem.cdtp, *[field] * 4, *[matrix] * 3, np.empty((8, 8, 8)))
    fields, others = random.random((4, 600, 8, 8, 8)), random.random((3, 8, 8))
    many, few = (program(*fields[:, :count], *others, fields[0, 0]) for count in (600, 2))
    assert np.array_equal(many[:2], few)
