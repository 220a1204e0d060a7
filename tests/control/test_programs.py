"""Each program gives what Python does: on every kind of target, at every stage, and once saved."""

import pickle
import re
from copy import deepcopy
from functools import partial

import numpy as np
import pytest

import qcc
from qcc.cli import main
from tests.control import reference
from tests.control.programs import PROGRAMS
from tests.support.lowering import dumped
from tests.support.machines import RUNNABLE, compiled, fenced

STAGES = "decompose", "reuse-buffers", "fold-constants", "bufferize", "place-buffers", "outline"


def check(name, call, prepare=deepcopy):
    for inputs in PROGRAMS[name].calls:
        ours, theirs = [prepare(v) if np.ndim(v) else v for v in inputs], deepcopy(inputs)
        with np.errstate(all="ignore"):
            expected = PROGRAMS[name].function(reference, *theirs)
        reference.assert_same(call(*ours), expected)
        reference.assert_same(*([v for v in each if np.ndim(v)] for each in (ours, theirs)))


def build(name, target=RUNNABLE[0], **options):
    case = PROGRAMS[name]
    return compiled(partial(case.function, qcc), *case.specs, target=target, **options)


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_a_cpu_with_guard_pages(name):
    program = build(name, threads=2)
    check(name, program, fenced)
    check(name, pickle.loads(pickle.dumps(program)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_a_simulated_gpu(name):
    check(name, build(name, "sm_80"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_on_plain_arrays(name):
    def call(*inputs):
        results = PROGRAMS[name].function(qcc, *inputs)
        return as_arrays(results)

    check(name, call)


def as_arrays(value):
    return tuple(map(as_arrays, value)) if isinstance(value, tuple) else np.asarray(value)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_dumps_evaluate_and_compile_again(name, tmp_path):
    program = build(name)
    paths = dumped(program, tmp_path, "canonicalize", *STAGES)
    for path in paths.values():
        check(name, partial(qcc.evaluate, path))
    for stage in ("canonicalize", "bufferize"):
        check(name, qcc.compile(paths[stage]))
    assert "kernel" in program.explain()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["solve", "prefixes", "masks"])
def test_the_commands_take_such_programs(name, here, capsys):
    build(name).save("p.qcc")
    for command in ["verify"], ["bench"], ["tune", "--budget", "0.5"], ["ir", "-o", "p.html"]:
        assert not main([command[0], "p.qcc", *command[1:]]), capsys.readouterr().err


def test_explain_says_when_each_kernel_runs():
    text = " ".join(build("solve").explain().split())
    assert "runs once, since no trip of its loop changes it" in text
    assert re.search(r"runs in each trip of the loop at programs.py:\d+", text)
    assert re.search(
        r"runs +if the condition at programs.py:\d+ is false", build("collatz").explain()
    )
