"""`steer` beside Adam through diffrax, and optimistix's Levenberg–Marquardt.

All have the same problems and time budget, in a fresh process, and must reach 1e-7. The peers
restart until the budget ends. Levenberg–Marquardt gets exact flows of V₁ to V₄ and a rotating
start, which suit it best; Adam gets the same start.
"""

import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
from harness import Row, isolated
from steering import pairing

from reluode import five_fields, steer


def rotating(rng: np.random.Generator, sweeps: int) -> np.ndarray:
    return np.array([0.4, -0.4, 0, 0]) + 0.02 * rng.normal(size=(sweeps, 4))


def exact(u: jax.Array, x: jax.Array) -> jax.Array:
    def sweep(z: tuple, u: jax.Array) -> tuple:
        first = z[0] + u[0] * z[1] + u[3] * z[1] ** 2
        return (first, z[1] + u[1] * first + u[2]), None

    return jnp.stack(jax.lax.scan(sweep, tuple(x.T), u)[0], 1)


def solved_ode(u: jax.Array, x: jax.Array) -> jax.Array:
    def field(_: float, z: jax.Array, u: jax.Array) -> jax.Array:
        return jnp.stack([u[0] * z[:, 1] + u[3] * z[:, 1] ** 2, u[1] * z[:, 0] + u[2]], 1)

    def layer(z: jax.Array, u: jax.Array) -> tuple:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field), diffrax.Tsit5(), 0, 1, 0.5, z, u, max_steps=2
        ).ys[0], None

    return jax.lax.scan(layer, x, u)[0]


def attempt(name: str, seed: int, n: int, budget: float) -> Row:
    """The time to reach 1e-7, or infinity. Peers are judged by their own discretisation."""
    (x, y), rng, started = pairing(seed, n, 2), np.random.default_rng(seed), time.perf_counter()
    if name == "reluode":
        # The peers only land, so reluode is not asked to minimise the energy either.
        options = {"key": seed, "budget": budget, "method": "search" if n <= 6 else "explicit"}
        result = steer(five_fields(2), x, y, **options)
        first, again = (
            time.perf_counter() - started,
            steer(five_fields(2), x, y, **options).seconds,
        )
        return {
            "seconds": first if result.error <= 1e-7 and first <= budget else np.inf,
            "again": again,
        }
    optimiser = optax.adam(optax.exponential_decay(0.01, 4000, 0.01))

    @jax.jit
    def adam(u: jax.Array, state: tuple) -> tuple:
        def step(carry: tuple, _: None) -> tuple:
            updates, state = optimiser.update(
                jax.grad(lambda u: jnp.mean((solved_ode(u, x) - y) ** 2))(carry[0]), carry[1]
            )
            return (optax.apply_updates(carry[0], updates), state), None

        u, state = jax.lax.scan(step, (u, state), length=200)[0]
        return u, state, jnp.abs(solved_ode(u, x) - y).max()

    @jax.jit
    def marquardt(u: jax.Array, state: tuple) -> tuple:
        solver = optimistix.LevenbergMarquardt(1e-12, 1e-12)
        u = optimistix.least_squares(
            lambda u, _: exact(u, x) - y, solver, u, max_steps=200, throw=False
        ).value
        return u, state, jnp.abs(exact(u, x) - y).max()

    compiled = 0.0
    while True:
        u = rotating(rng, 6 * n)
        state = optimiser.init(u)
        for _ in range(40 if name == "adam" else 5):
            if not compiled:
                (adam if name == "adam" else marquardt).lower(u, state).compile()
                compiled = time.perf_counter()
            u, state, error = jax.block_until_ready(
                (adam if name == "adam" else marquardt)(u, state)
            )
            if (now := time.perf_counter()) - started > budget:
                return {"seconds": np.inf, "again": np.inf}
            if error <= 1e-7:
                return {"seconds": now - started, "again": now - compiled}
            if not np.isfinite(error):
                break


def run(quick: bool) -> list[Row]:
    rows = []
    for name in ("reluode", "marquardt", "adam")[int(quick) : 3 - int(quick)]:
        for n in [1] if quick else range(4, 33, 4):
            runs = [isolated(attempt, name, seed, n, 20) for seed in range(1 if quick else 2)]
            solved = [run for run in runs if run["seconds"] < np.inf]
            row: Row = {"case": f"{name}, N={n}", "solved": f"{len(solved)} of {len(runs)}"}
            times = {
                "first_s": [r["seconds"] for r in solved],
                "compiled_s": [r["again"] for r in solved],
            }
            rows.append(row | {key: np.mean(values) for key, values in times.items() if solved})
            if not solved:
                break
    return rows
