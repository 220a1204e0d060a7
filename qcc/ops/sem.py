"""Spectral-element operators, each a few lines of einsum. docs/spectral.md has their formulas.

A field is [e, k, j, i], and a matrix is the C view of a solver's Fortran buffer.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from numpy.polynomial import legendre

from qcc.frontend.builders.sizes import as_integer
from qcc.frontend.graph import at_user_line
from qcc.frontend.trace.functions import einsum
from qcc.ops.operator import expect_dtype, expect_shape, operator
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import F32, F64, Array

__all__ = ["ax_helm", "cdtp", "conv1", "dudxyz", "gll", "opgrad"]

F = TypeVar("F", bound=Callable[..., Any])
_MATRICES = ("dx", "dy", "dz", "dxt", "dyt", "dzt")
_MAX_NODES = 256


@at_user_line()
def gll(lx: int) -> tuple[Array, Array, Array]:
    """Returns the Gauss-Lobatto-Legendre nodes and weights on [-1, 1], and the matrix D whose [i,
    l] is the derivative of basis function l at node i. `dx` is `D.T`, and `dxt` is `D`."""
    if not 2 <= (count := as_integer(lx, "lx")) <= _MAX_NODES:
        raise InvalidValue(f"lx must be from 2 to {_MAX_NODES}, got {lx}")
    top = legendre.Legendre.basis(count - 1)
    inner = top.deriv().roots().real
    inner -= top.deriv()(inner) / top.deriv(2)(inner)  # a Newton step polishes the eigenvalues
    nodes = np.concatenate([[-1.0], inner, [1.0]])
    nodes = (nodes - nodes[::-1]) / 2
    values = np.asarray(top(nodes))
    matrix = values[:, None] / values / (nodes[:, None] - nodes + np.eye(count))
    np.fill_diagonal(matrix, 0)
    np.fill_diagonal(matrix, 0.0 - matrix.sum(axis=1))  # so that constants differentiate to zero
    return nodes, 2 / (count * (count - 1) * values**2), matrix


def _spectral(function: F) -> F:
    """Makes an operator whose first argument is a field, which the others must match."""
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*given: Any, **named: Any) -> Any:
        tensors = signature.bind(*given, **named).arguments
        first, field = next(iter(tensors.items()))
        dtype, shape = expect_dtype(first, field.dtype, (F64, F32)), field.node.shape
        if len(shape) != 4 or len(set(shape[1:])) > 1 or shape[1].constant is None:
            raise InvalidValue(f"{first}: the shape must be (e, lx, lx, lx), got {field.shape}")
        for name, tensor in tensors.items():
            if tensor.dtype != dtype:
                raise InvalidType(
                    f"{name}: the dtype must be {first}'s, {dtype}; got {tensor.dtype}"
                )
            expect_shape(name, tensor, shape[2 if name in _MATRICES else int(name == "w3") :])
        return function(**tensors)

    return cast(F, operator(*signature.parameters)(checked))


def _r(matrix: Any, field: Any) -> Any:
    return einsum("li,ekjl->ekji", matrix, field)


def _s(matrix: Any, field: Any) -> Any:
    return einsum("lj,ekli->ekji", matrix, field)


def _t(matrix: Any, field: Any) -> Any:
    return einsum("lk,elji->ekji", matrix, field)


def _gradient(u: Any, dx: Any, dy: Any, dz: Any, *metrics: Any) -> list[Any]:
    """Returns, for each triple of metric fields, the derivative of u along their direction."""
    ur, us, ut = _r(dx, u), _s(dy, u), _t(dz, u)
    triples = zip(metrics[::3], metrics[1::3], metrics[2::3], strict=True)
    return [dr * ur + ds * us + dt * ut for dr, ds, dt in triples]


@_spectral
def cdtp(x: Any, dr: Any, ds: Any, dt: Any, dxt: Any, dyt: Any, dzt: Any, w3: Any) -> Any:
    """Applies the transpose of a derivative to the weighted field."""
    return _r(dxt, x * w3 * dr) + _s(dyt, x * w3 * ds) + _t(dzt, x * w3 * dt)


@_spectral
def dudxyz(u: Any, dr: Any, ds: Any, dt: Any, dx: Any, dy: Any, dz: Any, jacinv: Any) -> Any:
    """Returns the derivative of u along one direction."""
    return _gradient(u, dx, dy, dz, dr, ds, dt)[0] * jacinv


@_spectral
def opgrad(
    u: Any, dx: Any, dy: Any, dz: Any, drdx: Any, dsdx: Any, dtdx: Any, drdy: Any, dsdy: Any,
    dtdy: Any, drdz: Any, dsdz: Any, dtdz: Any, w3: Any,
) -> tuple[Any, Any, Any]:  # fmt: skip
    """Returns the weighted gradient of u."""
    gx, gy, gz = _gradient(u, dx, dy, dz, drdx, dsdx, dtdx, drdy, dsdy, dtdy, drdz, dsdz, dtdz)
    return w3 * gx, w3 * gy, w3 * gz


@_spectral
def conv1(
    u: Any, vx: Any, vy: Any, vz: Any, dx: Any, dy: Any, dz: Any, drdx: Any, dsdx: Any, dtdx: Any,
    drdy: Any, dsdy: Any, dtdy: Any, drdz: Any, dsdz: Any, dtdz: Any, jacinv: Any,
) -> Any:  # fmt: skip
    """Returns the convection of u by the velocity (vx, vy, vz)."""
    gx, gy, gz = _gradient(u, dx, dy, dz, drdx, dsdx, dtdx, drdy, dsdy, dtdy, drdz, dsdz, dtdz)
    return jacinv * (vx * gx + vy * gy + vz * gz)


@_spectral
def ax_helm(
    u: Any, dx: Any, dy: Any, dz: Any, dxt: Any, dyt: Any, dzt: Any, h1: Any,
    g11: Any, g22: Any, g33: Any, g12: Any, g13: Any, g23: Any,
) -> Any:  # fmt: skip
    """Applies each element's stiffness matrix to u."""
    wr, ws, wt = _gradient(u, dx, dy, dz, g11, g12, g13, g12, g22, g23, g13, g23, g33)
    return _r(dxt, h1 * wr) + _s(dyt, h1 * ws) + _t(dzt, h1 * wt)
