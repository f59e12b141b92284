"""The closed-form flow beside diffrax's Tsit5 at tolerance 1e-10."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from harness import Row, interleave

import reluode


def tsit5(layers: tuple, x: jax.Array) -> jax.Array:
    """One solve a layer inside a scan, which is diffrax's fast way through switches."""
    term = diffrax.ODETerm(lambda _, y, p: jax.nn.relu(y @ p[1] + p[2])[..., None] * p[0])
    controller = diffrax.PIDController(rtol=1e-10, atol=1e-10)

    def advance(y: jax.Array, p: tuple) -> tuple[jax.Array, None]:
        solution = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, p[3], None, y, p, stepsize_controller=controller
        )
        return solution.ys[0], None

    return jax.lax.scan(advance, x, layers)[0]


def compare(depth: int, n: int) -> Row:
    rng = np.random.default_rng(depth + n)
    w, a = rng.normal(size=(2, depth, 2))
    layers = jax.device_put((w, a, rng.normal(size=depth), np.full(depth, 0.1)))
    control, x = reluode.Control.neurons(*layers), jnp.asarray(rng.normal(size=(n, 2)))
    together, apart = jax.jit(tsit5), jax.jit(jax.vmap(tsit5, (None, 0)))
    times = interleave(
        {
            "reluode": lambda: reluode.flow(control, x),
            "tsit5_one_system": lambda: together(layers, x),
            "tsit5_vmapped": lambda: apart(layers, x),
        }
    )
    ours, *peers = times.values()
    for peer in peers:
        np.testing.assert_allclose(peer.value, ours.value, rtol=1e-6, atol=1e-6)
    return {
        "case": f"K={depth}, N={n}",
        **{f"{name}_s": timing.seconds for name, timing in times.items()},
        "first_s": ours.first,
        "peer_first_s": min(peer.first for peer in peers),
        "speedup": min(peer.seconds for peer in peers) / ours.seconds,
    }


def run(quick: bool) -> list[Row]:
    return [
        compare(*size) for size in ([(4, 50)] if quick else [(16, 100), (64, 10**4), (64, 10**5)])
    ]
