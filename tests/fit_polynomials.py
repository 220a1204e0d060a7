"""Prints the tables of `qcc/passes/math/polynomials.py`: `python tests/fit_polynomials.py`."""

import mpmath as mp
import numpy as np

mp.mp.dps = 50


def minimax(function, weight, low, high, degree):
    """The polynomial with the least largest weighted error, by Lawson's reweighting."""
    x = low + (high - low) * (1 - np.cos(np.linspace(1e-3, np.pi, 600))) / 2
    y, w = (np.array([float(f(mp.mpf(v))) for v in x]) for f in (function, weight))
    basis, emphasis = np.vander(x, degree + 1, increasing=True) * w[:, None], np.ones_like(x)
    for _ in range(400):
        root = np.sqrt(emphasis)
        coefficients = np.linalg.lstsq(basis * root[:, None], y * w * root)[0]
        error = np.abs(basis @ coefficients - y * w)
        emphasis *= error / (emphasis @ error)
    return [float(f"{c:.9g}") for c in coefficients], error.max()


def relative(function, low, high, degree):
    return minimax(function, lambda x: 1 / function(x), low, high, degree)


def scaled_erfc(t):
    x = 4 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)


def chebyshev(function, low, high, terms):
    coefficients, error = mp.chebyfit(function, [low, high], terms, error=True)
    return [float(c) for c in reversed(coefficients)], float(error)


def pieces(tail, stretch=0.375):
    """Around each multiple of the stretch. Terms are rounded to float32 one by one, highest first,
    so that the lower ones make up for it."""
    rows, worst = [], 0
    for n in range(15):
        ends, terms = (max(n - 0.5, 0) * stretch, (n + 0.5) * stretch), {}
        for degree in range(4, -1, -1):

            def rest(x, terms=terms):
                return -tail(x) - sum(c * x**k for k, c in terms.items())

            fitted, error = minimax(rest, lambda x: x + 0.3, *ends, degree)
            terms[degree] = float(str(np.float32(fitted[-1])))
        rows.append(tuple(reversed(terms.values())))
        worst = max(worst, error)
    return rows, worst


def tanh_tail(x):
    return 1 / (1 + mp.exp(2 * mp.sqrt(2 / mp.pi) * (x + 0.044715 * x**3)))


def arctan_tail(s):
    return (mp.atan(mp.sqrt(s)) / mp.sqrt(s) - 1) / s


TABLES = {
    "EXP2_SHORT": relative(lambda x: 2**x, -0.5, 0.5, 4),
    "EXP2": relative(lambda x: 2**x, -0.5, 0.5, 5),
    "TANH": relative(lambda s: mp.tanh(mp.sqrt(s)) / mp.sqrt(s), 0, 0.55**2, 4),
    "ERF": relative(lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s), 0, 1, 6),
    "LOG2_ERFC": minimax(lambda x: mp.log(mp.erfc(x), 2), mp.erfc, 1, 4, 5),
    "LOG2_NORMAL_TAIL": minimax(
        lambda x: mp.log(mp.ncdf(-x), 2), lambda x: mp.ncdf(-x) * (x + 0.3), 0, 6, 6
    ),
    "SCALED_ERFC": chebyshev(scaled_erfc, -1, 0.75, 23),
    "ARCTAN_SHORT": chebyshev(arctan_tail, 1e-20, 0.25, 5),
    "ARCTAN": chebyshev(arctan_tail, 1e-20, 0.25, 12),
    "GELU_PIECES": pieces(lambda x: mp.ncdf(-x)),
    "GELU_TANH_PIECES": pieces(tanh_tail),
}

if __name__ == "__main__":
    for name, (coefficients, error) in TABLES.items():
        print(f"{name} = {tuple(coefficients)}  # {error:.1e}")
