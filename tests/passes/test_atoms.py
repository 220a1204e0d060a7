"""The passes know atoms only as data: one invented here goes through them unchanged."""

from dataclasses import replace

import pytest

import qcc
from qcc import evaluator, targets
from qcc.api import driver
from qcc.symbolic.dtypes import I8, I16, I32, U8
from qcc.symbolic.layout import Digit, Layout
from qcc.targets import Atom
from tests.support.data import assert_same_bits, integers, product
from tests.support.lowering import final_ir

INVENTED = [
    # Odd sizes, a column-major accumulator, and unsigned weights.
    Atom(
        "odd", (2, 3, 5), (I8, U8, I32),
        (
            Layout((Digit(0, 2), Digit(1, 5))),
            Layout((Digit(0, 5), Digit(1, 3))),
            Layout((Digit(0, 2), Digit(1, 3))),
        ),
    ),
    # K split in two digits, and a left operand that is held twice.
    Atom(
        "interleaved", (2, 4, 4), (I16, I8, I32),
        (
            Layout((Digit(1, 2, 2), Digit(None, 2), Digit(0, 2), Digit(1, 2))),
            Layout((Digit(1, 2), Digit(0, 4), Digit(1, 2, 2))),
            Layout((Digit(1, 4), Digit(0, 2))),
        ),
    ),
]  # fmt: skip


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("atom", INVENTED, ids=lambda atom: atom.name)
@pytest.mark.sweep("atom", "constant")
def test_an_invented_atom(atom, constant, random):
    target = replace(targets.find("generic"), name="invented", atoms=(atom,))
    a, b = integers(random, (19, 23)), integers(random, (23, 14))

    def function(x, w):
        return x @ (b if constant else w) + 7

    pipeline = driver.recipe(function, [a, b], target).pipeline
    for program in pipeline.stages(pipeline.passes, verifying=True):
        assert_same_bits(evaluator.evaluate(program, target, [a, b])[0], product(a, b) + 7)
    compiled = qcc.compile(function, a, b, target=target)
    assert f'atom "{atom.name}"' in final_ir(compiled)
    assert_same_bits(compiled(a, b), product(a, b) + 7)


def test_an_invented_atom_for_cooperating_threads(random):
    atom = Atom(
        "quad", (4, 2, 16), (U8, I8, I32),
        (
            Layout((Digit(1, 16),), lane=(Digit(0, 4),)),
            Layout((Digit(1, 2), Digit(0, 4)), lane=(Digit(0, 4, 4),)),
            Layout((Digit(0, 2),), lane=(Digit(1, 2), Digit(0, 2, 2))),
        ),
    )  # fmt: skip
    gpu = targets.find("sm_80")
    target = replace(gpu, name="invented", atoms=(atom,), device=replace(gpu.device, lanes=4))
    a, b = integers(random, (19, 150)), integers(random, (150, 14))
    pipeline = driver.recipe(lambda x: x @ b + 7, [a], target).pipeline
    for program in pipeline.stages(pipeline.passes, verifying=True):
        assert_same_bits(evaluator.evaluate(program, target, [a])[0], product(a, b) + 7)


def test_an_atom_checks_its_own_layouts():
    with pytest.raises(ValueError, match="no fragment"):
        replace(INVENTED[0], shape=(2, 3, 4))
