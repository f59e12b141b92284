"""Controls of least energy by CasADi and IPOPT, with multiple shooting."""

from collections.abc import Callable

import casadi
import numpy as np

LAYERS = 64


def unicycle(x: casadi.SX, u: casadi.SX) -> casadi.SX:
    return casadi.vertcat(u[0] * casadi.cos(x[2]), u[0] * casadi.sin(x[2]), u[1])


def five(x: casadi.SX, u: casadi.SX) -> casadi.SX:
    a, b = x[0::2], x[1::2]
    rates = u[0] * b + u[3] * b**2 + u[4] * a * b, u[1] * a + u[2] + u[4] * b**2
    return casadi.vec(casadi.horzcat(*rates).T)


class Shooting:
    """One program, built once, for all goals of one system. The ends are bounds on the states."""

    def __init__(
        self, velocity: Callable, states: int, inputs: int, substeps: int, **options: float
    ) -> None:
        x, u, h = casadi.SX.sym("x", states), casadi.SX.sym("u", inputs), 1 / LAYERS / substeps
        end = x
        for _ in range(substeps):
            k1 = velocity(end, u)
            k2 = velocity(end + h / 2 * k1, u)
            k3 = velocity(end + h / 2 * k2, u)
            end = end + h / 6 * (k1 + 2 * (k2 + k3) + velocity(end + h * k3, u))
        layers = casadi.Function("layer", [x, u], [end], {"cse": True}).map(LAYERS)
        path, us = casadi.SX.sym("x", states, LAYERS + 1), casadi.SX.sym("u", inputs, LAYERS)
        program = {
            "x": casadi.veccat(us, path),
            "f": casadi.sumsqr(us) / LAYERS,
            "g": casadi.vec(layers(path[:, :-1], us) - path[:, 1:]),
        }
        quiet = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"} | options}
        self.solver, self.inputs = casadi.nlpsol("solver", "ipopt", program, quiet), inputs

    def solve(
        self, x: np.ndarray, y: np.ndarray, rng: np.random.Generator, box: float = np.inf
    ) -> np.ndarray | None:
        """The inputs from one start, or None. The start has smooth random inputs, and states on a
        straight line. The states stay within ±box."""
        waves = np.cos(np.pi * np.outer(np.arange(LAYERS) + 0.5, np.arange(6)) / LAYERS)
        u = waves @ rng.normal(size=(6, self.inputs)) / np.sqrt(3)
        line = np.linspace(x.ravel(), y.ravel(), LAYERS + 1)
        low, high = np.full_like(line, -box), np.full_like(line, box)
        low[[0, -1]] = high[[0, -1]] = line[[0, -1]]
        free = np.full(u.size, np.inf)
        found = self.solver(
            x0=np.append(u, line),
            lbx=np.append(-free, low),
            ubx=np.append(free, high),
            lbg=0,
            ubg=0,
        )
        u = np.array(found["x"])[: u.size].reshape(u.shape)
        return u if self.solver.stats()["success"] else None
