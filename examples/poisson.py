"""Solves -laplace(u) = f on a curved mesh, by conjugate gradients around the compiled ax_helm.

The error falls exponentially as lx, the number of nodes along an element's edge, rises.
"""

import numpy as np

import qcc
from qcc.ops import sem

ELEMENTS = 3  # along each edge of the cube


def solution(x, y, z):
    return np.sin(np.pi * x) * np.sin(np.pi * y) * np.sin(np.pi * z)


class Mesh:
    """The unit cube, with its inside bent. Fields are [element, k, j, i]."""

    def __init__(self, lx):
        nodes, weights, self.d = sem.gll(lx)
        corners = np.indices([ELEMENTS] * 3).reshape(3, -1, 1, 1, 1)
        local = np.indices([lx] * 3)[:, None]
        z, y, x = (corners + (nodes[local] + 1) / 2) / ELEMENTS
        bulge = 0.08 * solution(x, y, z)
        self.points = x + bulge, y - bulge, z + bulge * np.cos(np.pi * x)

        # Neighbouring elements share the nodes on their faces.
        grid, side = corners * (lx - 1) + local, ELEMENTS * (lx - 1) + 1
        self.numbers = np.ravel_multi_index(grid, [side] * 3)
        self.inside = self.gather(((grid > 0) & (grid < side - 1)).all(axis=0)) > 0

        steps = "il,ekjl->ekji", "jl,ekli->ekji", "kl,elji->ekji"
        rows = [np.stack([np.einsum(s, self.d, p) for s in steps], -1) for p in self.points]
        jacobian = np.stack(rows, -2)
        self.mass = np.linalg.det(jacobian) * np.einsum("k,j,i", weights, weights, weights)
        inverse = np.linalg.inv(jacobian)
        metric = inverse @ inverse.mT * self.mass[..., None, None]
        pairs = (0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2)
        self.metrics = [np.ascontiguousarray(metric[..., a, b]) for a, b in pairs]

    def gather(self, field):
        return np.bincount(self.numbers.ravel(), field.ravel())


def conjugate_gradients(operator, b, tolerance=1e-13):
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    norm, steps = b @ b, 0
    while norm > tolerance**2 * (b @ b):
        image = operator(direction)
        length = norm / (direction @ image)
        x += length * direction
        residual -= length * image
        norm, previous = residual @ residual, norm
        direction, steps = residual + norm / previous * direction, steps + 1
    return x, steps


def solve(lx):
    mesh = Mesh(lx)
    d, field = mesh.d, qcc.Spec(("elements", lx, lx, lx), "float64")

    def stiffness(u, h1, *metrics):
        return sem.ax_helm(u, d.T, d.T, d.T, d, d, d, h1, *metrics)

    program, ones = qcc.compile(stiffness, *[field] * 8), np.ones_like(mesh.mass)

    def operator(u):
        return mesh.gather(program(u[mesh.numbers], ones, *mesh.metrics)) * mesh.inside

    exact = solution(*mesh.points)
    u, steps = conjugate_gradients(
        operator, mesh.gather(3 * np.pi**2 * exact * mesh.mass) * mesh.inside
    )
    return abs(u[mesh.numbers] - exact).max(), steps


if __name__ == "__main__":
    for lx in (3, 5, 7, 9, 11):
        error, steps = solve(lx)
        print(f"lx = {lx:2}: largest error {error:.1e}, after {steps} iterations")
