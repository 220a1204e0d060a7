"""Sizes times floats, against NumPy's products."""

import numpy as np
import pytest

from qcc.frontend.builders.ratios import Ratio
from qcc.frontend.builders.scaled_sizes import Quotient, scaled
from qcc.frontend.graph import solving
from qcc.symbolic.expr import size


@pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str)
def test_a_constant_scale(dtype, random):
    n = np.concatenate([np.arange(2000), random.integers(2000, size=2000) * 100])
    for scale in np.array([*np.arange(1, 400) / 100, 1 / 3, 10 / 3, *random.random(20)], dtype):
        with solving():
            length = scaled(size("n"), float(scale), dtype)
        expected = (n.astype(dtype) * scale).astype(int)
        np.testing.assert_array_equal(length.evaluate(lambda _: n), expected, str(scale))


@pytest.mark.parametrize("divisor", ["b", "n"])
def test_a_quotient_of_sizes(divisor, random):
    with solving():
        length = Quotient.of(Ratio(size("a"), size(divisor))).times(size("n"))
    sizes = {name: random.integers(20, 5000, 100_000) for name in "abn"}
    a, b, n = (sizes[name].astype("f4") for name in ("a", divisor, "n"))
    actual = length.evaluate(lambda var: sizes[var.key])
    np.testing.assert_array_equal(actual, (a / b * n).astype(int))
