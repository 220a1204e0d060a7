import numpy as np
import pytest

import qcc
from tests.support.data import assert_same_bits
from tests.support.graphs import pick
from tests.support.machines import EVERYWHERE, compiled, run


def random_einsum(random):
    sizes = dict(zip("abcdef", random.choice([1, 2, 3, 4, 5, 8, 9, 17], 6).tolist(), strict=True))
    terms = [
        "".join(random.choice(list(sizes), random.integers(0, 5), replace=random.random() < 0.2))
        for _ in range(random.integers(1, 5))
    ]
    batch = pick(random, ["", "...", "..."])
    hidden = [pick(random, [(3,), (3,), (1,), ()]) if batch else () for _ in terms]
    shapes = [(*h, *(sizes[c] for c in term)) for h, term in zip(hidden, terms, strict=True)]
    output = "".join(
        c for c in random.permutation(sorted(set("".join(terms)))) if random.random() < 0.6
    )
    subscripts = ",".join(batch + term for term in terms)
    return subscripts + pick(random, [f"->{batch}{output}"] * 3 + [""]), shapes


@pytest.mark.seeds(40)
def test_random_einsums(seed, random):
    subscripts, shapes = random_einsum(random)
    dtype = pick(random, ["f8", "f8", "f4", "f2", "i4", "i1" if len(shapes) < 3 else "i8"])
    arrays = [random.integers(-2, 3, shape).astype(dtype) for shape in shapes]
    constant = random.random(len(arrays)) < 0.2

    def function(*tensors):
        chosen = zip(arrays, tensors, constant, strict=True)
        return qcc.einsum(subscripts, *(a if fixed else t for a, t, fixed in chosen))

    specs = [
        qcc.Spec(["n" if size == 3 and dtype != "i1" else size for size in a.shape], dtype)
        for a in arrays
    ]
    program = compiled(
        function, *(arrays if constant.any() else specs), target=EVERYWHERE[seed % len(EVERYWHERE)]
    )
    expected = np.einsum(subscripts, *(a.astype("i8") for a in arrays))
    for actual in (run(program, *arrays), qcc.evaluate(function, *arrays), function(*arrays)):
        assert actual.shape == expected.shape and np.array_equal(actual, expected), subscripts


def test_types_are_those_of_matmul():
    for given, result in (("i1", "i4"), ("f2", "f4"), ("f8", "f8"), ("i2", "i2"), ("?", "?")):
        a = np.ones((2, 3), given)
        assert_same_bits(qcc.jit(lambda a: np.einsum("ik,jk", a, a))(a), np.full((2, 2), 3, result))


def test_the_cheapest_order_is_taken_and_nothing_is_transposed():
    matrix, vector = qcc.Spec((300, 300), "f4"), qcc.Spec((300,), "f4")
    program = qcc.compile(
        lambda *x: qcc.einsum("ji,kj,k->i", *x), matrix, matrix, vector, threads=1
    )
    assert program.ir("fuse").count("qcc.map") == 2
    assert "[300, 300]> {" not in program.ir("fuse")


@pytest.mark.parametrize(
    ("subscripts", "shapes", "message"),
    [
        (
            "ij,jk",
            [(2, 3), (4, 5)],
            r"'j' has size 3 in operand 0, of shape \(2, 3\), but 4 in operand 1",
        ),
        ("ii", [(2, 3)], "'i' has size 2 in operand 0.* 3 in operand 0"),
        ("...i,...i", [(2, 3), (4, 3)], r"axis of '\.\.\.' has size 2"),
        ("ij,jk", [(2, 3)], "for 2 operands, got 1"),
        ("ijk", [(2, 3)], "does not fit operand 0"),
        ("ij->ik", [(2, 3)], "'k' is in the result"),
        ("ij->ii", [(2, 3)], "'i' repeats"),
        ("i1", [(2, 3)], "must be letters"),
        ("i->i->i", [(2,)], "must be letters"),
        ("...i->i", [(2, 3)], "result needs a"),
    ],
)
def test_refusals(subscripts, shapes, message):
    with pytest.raises(ValueError, match=rf"test_einsum.py:\d+: .*{message}") as caught:
        qcc.compile(lambda *x: qcc.einsum(subscripts, *x), *(qcc.Spec(s, "f4") for s in shapes))
    assert isinstance(caught.value, qcc.Error)


def test_integer_accumulators_cannot_overflow():
    deep = qcc.Spec((2, 400, 400), "i1")
    for subscripts, count in (("ajk,bjk", 2), ("ajk,ajk", 2), ("ajk,bjk,cjk", 3)):
        with pytest.raises(qcc.Error, match="overflow int32"):
            qcc.compile(lambda *x, s=subscripts: qcc.einsum(s, *x), *[deep] * count)
