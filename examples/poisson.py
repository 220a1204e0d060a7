"""Solves -laplace(u) = f on a curved mesh, by conjugate gradients around ax_helm.

The whole solve is one compiled program: its loop, its gather-scatter and its test of convergence.
The error falls exponentially as lx, the number of nodes along an element's edge, rises.
"""

import numpy as np

import qcc
from qcc.ops import sem


def solution(x, y, z):
    return np.sin(np.pi * x) * np.sin(np.pi * y) * np.sin(np.pi * z)


class Mesh:
    """The unit cube, with its inside bent. Fields are [element, k, j, i]."""

    def __init__(self, lx, per_edge=3):
        nodes, weights, self.d = sem.gll(lx)
        corners = np.indices([per_edge] * 3).reshape(3, -1, 1, 1, 1)
        local = np.indices([lx] * 3)[:, None]
        z, y, x = (corners + (nodes[local] + 1) / 2) / per_edge
        bulge = 0.08 * solution(x, y, z)
        self.points = x + bulge, y - bulge, z + bulge * np.cos(np.pi * x)

        # Neighbouring elements share the nodes on their faces.
        grid, side = corners * (lx - 1) + local, per_edge * (lx - 1) + 1
        self.numbers = np.ravel_multi_index(grid, [side] * 3)
        self.inside = np.zeros(side**3)
        self.inside[self.numbers] = ((grid > 0) & (grid < side - 1)).all(axis=0)

        steps = "il,ekjl->ekji", "jl,ekli->ekji", "kl,elji->ekji"
        rows = [np.stack([np.einsum(s, self.d, p) for s in steps], -1) for p in self.points]
        jacobian = np.stack(rows, -2)
        self.mass = np.linalg.det(jacobian) * np.einsum("k,j,i", weights, weights, weights)
        inverse = np.linalg.inv(jacobian)
        metric = inverse @ inverse.mT * self.mass[..., None, None]
        pairs = (0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2)
        self.metrics = np.stack([metric[..., a, b] for a, b in pairs])


def conjugate_gradients(operator, b, tolerance=1e-13, most_steps=10_000):
    def goes_on(state):
        *_, norm, steps = state
        return (norm > tolerance**2 * (b @ b)) & (steps < most_steps)

    def step(state):
        x, residual, direction, previous, steps = state
        image = operator(direction)
        length = previous / (direction @ image)
        x += length * direction
        residual -= length * image
        norm = residual @ residual
        return x, residual, residual + norm / previous * direction, norm, steps + 1

    x, *_, steps = qcc.while_loop(goes_on, step, (np.zeros_like(b), b, b, b @ b, 0))
    return x, steps


def poisson(f, mass, metrics, d, numbers, inside):
    """Returns u as a field, and the count of steps. `numbers` names the node at each point of a
    field, and `inside` is 0 at the nodes on the boundary, where u is 0 too."""

    def assemble(field):
        total = np.zeros_like(inside)
        np.add.at(total, numbers, field)
        return total * inside

    def stiffness(u):
        return assemble(sem.ax_helm(u[numbers], d.T, d.T, d.T, d, d, d, np.ones_like(f), *metrics))

    u, steps = conjugate_gradients(stiffness, assemble(f * mass))
    return u[numbers], steps


def compiled(lx, **options):
    """Returns the solver for any mesh of such elements."""
    shape = "elements", lx, lx, lx
    field, metrics = qcc.Spec(shape, "float64"), qcc.Spec((6, *shape), "float64")
    numbers = qcc.Spec(shape, "int64")
    d, inside = qcc.Spec((lx, lx), "float64"), qcc.Spec("nodes", "float64")
    return qcc.compile(poisson, field, field, metrics, d, numbers, inside, **options)


def solve(lx):
    mesh = Mesh(lx)
    exact = solution(*mesh.points)
    f = 3 * np.pi**2 * exact
    u, steps = compiled(lx)(f, mesh.mass, mesh.metrics, mesh.d, mesh.numbers, mesh.inside)
    return abs(u - exact).max(), steps


if __name__ == "__main__":
    for lx in (3, 5, 7, 9, 11):
        error, steps = solve(lx)
        print(f"lx = {lx:2}: largest error {error:.1e}, after {steps} iterations")
