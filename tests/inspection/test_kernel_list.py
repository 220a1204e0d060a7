"""`explain`, `verify` and `bench` report on the same kernels, and a limit is really one."""

import re

import numpy as np
import pytest

import qcc
from qcc.dialects import module, vec
from qcc.inspection import bench, bench_table, kernels, limits, timing
from qcc.inspection.verify import Checker
from qcc.targets import find
from tests.support.data import BF16, integers
from tests.support.machines import RUNNABLE

WEIGHTS = [integers(np.random.default_rng(n), (128, 128)) for n in range(2)]
LABEL = r"^(?:\S.* \| )?(\w+): "


def layers(x):
    """Equal kernels, packed operands, a partial maximum, and a chain."""
    for w in WEIGHTS:
        q, scale = qcc.quantize_rows(x)
        x = (q @ w).astype("float32") * scale[:, None]
    return qcc.softmax(x), x.max()


def report_on(program, **sizes):
    inputs = timing.generated(program.signature, sizes)
    return bench.bench(program._recipe, inputs, 1), inputs


@pytest.mark.parametrize("target", [pytest.param("generic", marks=pytest.mark.slow), "host"])
def test_one_list_of_kernels(target):
    program = qcc.compile(layers, qcc.Spec(("m", 128), "float32"), target=target)
    explained = re.findall(LABEL, program.explain(), re.M)
    assert f"{len(explained)} kernels for" in program.explain()
    for m in (1, 70):
        report, inputs = report_on(program, m=m)
        assert [row.kernel for row in report.kernels] == explained
        assert all(row.launches == 1 and row.seconds > 0 for row in report.kernels)
    checker = Checker(program._recipe.pipeline, inputs, 1, False)
    assert checker._check_kernels()[0] == len(explained)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", BF16, "float64"], ids=str)
@pytest.mark.parametrize("target", RUNNABLE[-2:])
def test_a_kernel_is_held_to_the_atom_that_it_runs(target, dtype):
    w = WEIGHTS[0].astype(dtype)
    program = qcc.compile(lambda x: x @ w, qcc.Spec(("m", 128), dtype), target=target)
    names, code = dict(kernels.functions(program._recipe.pipeline)), program._recipe.code
    for m in (1, 256):
        row = max(report_on(program, m=m)[0].kernels, key=lambda row: row.operations)
        function = module.kernels(code.lowered)[names[kernels.task_label(row.kernel, row.variant)]]
        used = {op.atom.data for op in function.walk() if isinstance(op, vec.MmaOp)}
        assert used == {row.instruction} and row.operations == 2 * m * w.size


def test_a_kernel_with_nothing_to_do_is_listed():
    program = qcc.compile(lambda x, y: (x + 1, y + 1), np.ones(0), np.ones(3))
    report, _ = report_on(program)
    assert [row.kernel for row in report.kernels] == re.findall(LABEL, program.explain(), re.M)
    assert len(re.findall(r"kernel\d", bench_table.table(report))) == len(report.kernels)


@pytest.mark.skipif("amx" not in RUNNABLE, reason="needs AMX")
def test_the_limit_of_tiles_is_far_above_that_of_vectors():
    loops = {n: limits.multiplier(find("amx").atom(n), "amx") for n in ("tdpbssd", "vpdpbusd.512")}
    seconds = timing.race({name: call for name, (call, _) in loops.items()}, 100, seconds=0)
    tiles, vectors = (count / seconds[name] for name, (_, count) in loops.items())
    assert tiles > 3 * vectors


def test_arithmetic_on_bytes_has_four_times_the_limit_of_float32():
    def scrambled(x):
        for step in range(40):
            x = (x + np.int8(step)) ^ np.int8(3 * step + 1)
        return x

    report, _ = report_on(qcc.compile(scrambled, qcc.Spec(2**16, "int8")))
    (row,), (peak,) = report.kernels, report.operations_per_second.values()
    floor = max(row.operations / (4 * peak), row.bytes / report.bytes_per_second)
    assert row.share_of_limit == pytest.approx(floor / row.seconds)
