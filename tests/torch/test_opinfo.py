"""PyTorch's own samples of its operators, which ship in its wheel. No operator may get fewer right
than `opinfo_counts.json` says, which `python -m tests.recount` writes."""

import os
import warnings
import zlib

import pytest

from tests.support.floors import OPINFO

with warnings.catch_warnings(action="ignore"):
    from tests.torch import samples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PARTS = 16


def count_evaluated(name):
    """Evaluates the imported graphs in NumPy, a few samples for each dtype."""
    found = [samples.check(name, dtype, samples.evaluated, 4) for dtype in samples.DTYPES]
    assert [text for _, wrong in found for text in wrong] == []
    return {"evaluated": sum(counts["right"] for counts, _ in found)}


def count_compiled(name, shift=0):
    """Compiles one sample, which `shift` moves."""
    skipped = zlib.crc32(name.encode()) + shift
    counts, wrong = samples.check(name, samples.DTYPES[0], samples.compiled_if_lowered, 1, skipped)
    assert wrong == []
    return {"compiled": counts["right"]}


def operators(part):
    return list(samples.OPERATORS)[part::PARTS]


def test_the_counted_operators_have_samples():
    assert OPINFO.read().keys() - samples.OPERATORS.keys() == set()


@pytest.mark.parametrize("part", range(PARTS))
def test_every_operator_is_right_or_left_to_pytorch(part):
    assert OPINFO.shortfalls({name: count_evaluated(name) for name in operators(part)}) == []


@pytest.mark.parametrize("part", range(PARTS))
def test_every_operator_is_right_when_compiled(part):
    shift = int(os.environ.get("QCC_TEST_SEEDS") or 0)
    counts = {name: count_compiled(name, shift) for name in operators(part)}
    if not shift:  # other samples were not counted
        assert OPINFO.shortfalls(counts) == []
