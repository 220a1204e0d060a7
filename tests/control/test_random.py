"""Random programs give what Python does, in their results and in the arguments that they write."""

from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import pytest

import qcc
from tests.control import random_programs, reference
from tests.support.machines import RUNNABLE, compiled, fenced


def scan(body, state, xs, reverse):
    """The reference runs an empty scan's body for the type of ys, and these bodies write."""
    if len(xs):
        return reference.scan(body, state, xs, reverse=reverse)
    return reference.fori_loop(0, 0, body, state), xs


PYTHON = SimpleNamespace(**vars(reference) | {"scan": scan})


def check(text, dtype, target, random):
    function = random_programs.function_of(text, dtype)
    options, most_rows = ({}, 4) if target.startswith("sm_") else ({"threads": 2}, 19)
    specs = random_programs.specs(dtype)
    program = compiled(partial(function, qcc), *specs, target=target, **options)
    for rows in (3, 0, 1, most_rows):
        *arrays, count = random_programs.inputs(random, dtype, rows)
        ours, theirs = [fenced(array, at_end=rows != 3) for array in arrays], deepcopy(arrays)
        reference.assert_same(program(*ours, count), function(PYTHON, *theirs, count), 0)
        reference.assert_same(ours, theirs, 0)


@pytest.mark.seeds(4)
@pytest.mark.parametrize("target", [RUNNABLE[0], "sm_80"])
def test_nested_control_flow(seed, random, target):
    text = random_programs.source(random)
    print(text)
    check(text, ("float64", "float32")[seed % 2], target, random)
