"""A trip that touches a row of its state does not copy the rest, in quadratic time."""

import re
from functools import partial

import numpy as np
import pytest

import qcc
from tests.control import reference
from tests.support.machines import compiled


def in_a_branch(q, i, table):
    def halve(table):
        table[i] = table[i - 1] / 2
        return table

    return q.cond(table[i, 0] > 0, halve, lambda table: table, table)


def at_a_column_from_data(q, i, table):
    table[i, table[i].argmax()] += 1
    return table


@pytest.mark.parametrize("body", [in_a_branch, at_a_column_from_data])
def test_no_kernel_of_a_trip_goes_over_the_whole_state(body, anywhere, random):
    def function(q, x):
        return q.fori_loop(0, x.shape[0], partial(body, q), x)

    program = compiled(partial(function, qcc), qcc.Spec(("n", 8), "float32"), target=anywhere)
    x = random.normal(size=(5, 8)).astype(np.float32)
    reference.assert_same(program(x), function(reference, x))
    _, bodies = program.ir("reuse-buffers").split("func.func private", 1)
    assert not re.search(r"qcc\.map .* in (8\*)?n\b", bodies)
