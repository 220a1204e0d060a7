"""Local functions, branches, and inputs that serve as sizes."""

import pickle

import numpy as np
import pytest
from onnx import parser

import qcc

HEADER = '<ir_version: 10, opset_import: ["" : 21, "my" : 1]>\n'
FUNCTION = '<domain: "my", opset_import: ["" : 21, "my" : 1]>\n'


def model(graph, *functions):
    return parser.parse_model(HEADER + graph + "".join(FUNCTION + text for text in functions))


def test_local_functions_nest_and_take_attributes():
    made = model(
        "g (float[n] x) => (float[n] y) { t = my.Twice <slope = 0.5> (x) y = my.Twice (t) }",
        "Twice <slope: float = 0.1> (x) => (y) "
        "{ t = my.Leak <a: float = @slope> (x) y = Add (t, t) }",
        "Leak <a> (x) => (y) { y = LeakyRelu <alpha: float = @a> (x) }",
    )
    assert qcc.compile(made)([-10, 3]).tolist() == [-2, 12]


def test_functions_that_recur_or_multiply_are_refused_at_once():
    main = "g (float[n] x) => (float[n] y) { y = my.F0 (x) }"
    with pytest.raises(qcc.Error, match="cannot be recursive"):
        qcc.compile(model(main, "F0 (x) => (y) { y = my.F0 (x) }"))
    chain = [f"F{n} (x) => (y) {{ t = my.F{n + 1} (x) y = my.F{n + 1} (t) }}" for n in range(30)]
    with pytest.raises(qcc.Error, match="1073741824 nodes, and the limit is"):
        qcc.compile(model(main, *chain, "F30 (x) => (y) { y = Neg (x) }"))


def branching(then, otherwise):
    return model(f"""g (float[n] x) => (float[?] y) <int64[1] two = {{2}}> {{
        n = Shape (x)
        c = Greater (n, two)
        y = If (c) <then_branch = a () => (float[?] r) {{ r = {then} }},
                    else_branch = b () => (float[?] r) {{ r = {otherwise} }}>
    }}""")


def test_a_branch_that_sizes_choose_may_have_its_own_shape():
    program = qcc.compile(branching("Neg (x)", "Concat <axis = 0> (x, x)"))
    assert [program(x).tolist() for x in ([1, 2, 3], [1, 2], [])] == [
        [-1, -2, -3],
        [1, 2, 1, 2],
        [],
    ]


def test_a_branch_of_another_rank_needs_a_second_program():
    program = qcc.compile(branching("Neg (x)", "ReduceSum <keepdims = 0> (x)"))
    with pytest.raises(qcc.Error, match=r"take its other branch.*sizes=.*n = 2"):
        pickle.loads(pickle.dumps(program))([1, 2])
    assert program([1, 2]) == 3


def test_a_guard_spares_its_branchs_conditions():
    program = qcc.compile(branching("TopK (x, two)", "Neg (x)"))
    assert [program(x).tolist() for x in ([1], [1, 3, 2])] == [[-1], [3, 2]]


def test_an_input_serves_as_sizes_of_any_sign(here):
    qcc.compile(
        model("""g (float[n] x, int64[2] shape, int64[1] k) => (float[?, ?] y) {
            t = Reshape (x, shape)
            y, i = TopK (t, k)
        }""")
    ).save("m.qcc")
    program, x = qcc.load("m.qcc"), np.arange(6, dtype="f4")
    assert program(x, [2, 3], [2]).tolist() == [[2, 1], [5, 4]]
    assert program(x, [-1, 2], [1]).tolist() == [[1], [3], [5]]
    with pytest.raises(qcc.Error, match=r"cannot reshape.*element 0 of 'shape'"):
        program(x, [4, 2], [1])


def test_a_slice_by_an_input_may_be_endless():
    text = "g (float[n] x, int64[1] a, int64[1] b) => (float[?] y) { y = Slice (x, a, b) }"
    assert qcc.evaluate(model(text), [1, 2, 3], [-2], [2**63 - 1]).tolist() == [2, 3]


def test_an_expansion_checks_the_shape_that_it_is_given():
    text = "g (float[n] x, float[m] z) => (float[?] y) { s = Shape (z) y = Expand (x, s) }"
    program = qcc.compile(model(text))
    with pytest.raises(qcc.Error, match="expected shape"):
        program([1, 2, 3], [0, 0])
    assert program([1], [0, 0]).tolist() == [1, 1]
