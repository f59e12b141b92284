"""The search for few layers: a vmapped population, trained, pruned and bred within a time budget.

One ReLU neuron's flow is x ↦ x + g σ(a·x + b), for any gain g with a·g > −1. The search moves
g itself, which needs no exponential, and converts to the speed w at the end.
"""

import functools
import threading
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from reluode._backend.devices import idle_cores, thread_pool
from reluode._base.labels import strip_bounds
from reluode._base.scales import spreads
from reluode.construct.job import Job
from reluode.control import Control
from reluode.flows.special import logrel
from reluode.learn.units import Units
from reluode.models.classifier import Classifier
from reluode.verify.certificate import certify

MAX_DEPTH = 48
STEPS = 300  # of Adam in a generation
RATE = 0.05
MARGIN = 0.02  # in standard units, at which a member counts as a solution
SQUEEZE = 0.05  # the least 1 + a·g
WORK = 2**14  # numbers in a population's states


def _forward(theta: Array, x: Array, depth: Any) -> tuple[Array, Array]:
    """The final states [d, N, members], and the states before each layer."""

    def layer(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, tape = carry
        g, a, b = _parts(theta[k])
        return x + g * jax.nn.relu((a * x).sum(0) + b), tape.at[k].set(x)

    return jax.lax.fori_loop(0, depth, layer, (x, jnp.zeros((len(theta), *x.shape), x.dtype)))


def _parts(row: Array) -> tuple[Array, Array, Array]:
    d = len(row) // 2
    return row[:d, None], row[d:-1, None], row[-1]


@jax.jit
def _generation(
    theta: Array, z: Array, lower: Array, upper: Array, depth: Any, rates: Array
) -> tuple[Array, Array, Array]:
    """Train every member; return them with their losses and their least margins."""
    start = jnp.broadcast_to(z.T[:, :, None], (*z.T.shape, theta.shape[-1]))
    optimiser, d = optax.scale_by_adam(b2=0.99), z.shape[1]

    def loss(x1: Array) -> Array:
        return (jax.nn.softplus(4 * (lower - x1)) + jax.nn.softplus(4 * (x1 - upper))).mean(0)

    def step(i: Array, carry: Any) -> Any:
        theta, state = carry
        end, tape = _forward(theta, start, depth)

        def retreat(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (p, gradient), k = carry, depth - 1 - j
            (g, a, b), x = _parts(theta[k]), tape[k]
            s = jax.nn.relu((a * x).sum(0) + b)
            q = jnp.where(s > 0, (g * p).sum(0), 0)
            return p + a * q, gradient.at[k].set(jnp.concatenate([p * s, x * q, q[None]]).sum(1))

        p = jnp.zeros_like(end).at[0].set(jax.grad(lambda x1: loss(x1).sum())(end[0]))
        gradient = jax.lax.fori_loop(0, depth, retreat, (p, jnp.zeros_like(theta)))[1]
        update, state = optimiser.update(gradient, state)
        theta -= rates * jnp.minimum(i / 20, 1.05 - i / STEPS).astype(theta.dtype) * update
        g, a = theta[:, :d], theta[:, d:-1]
        fold = jnp.minimum((a * g).sum(1, keepdims=True) + 1 - SQUEEZE, 0)
        return theta.at[:, :d].add(-fold * a / ((a * a).sum(1, keepdims=True) + 1e-12)), state

    theta = jax.lax.fori_loop(0, STEPS, step, (theta, optimiser.init(theta)))[0]
    x1 = _forward(theta, start, depth)[0][0]
    return theta, loss(x1), jnp.minimum(x1 - lower, upper - x1).min(0)


def search(job: Job, deadline: float) -> None:
    """Replace the job's control by ever shorter certified ones, until the deadline."""
    job.result()  # there must be a construction to improve on
    lock, threads = threading.Lock(), min(idle_cores(None), 8)
    halt = threading.Event()
    with thread_pool(threads) as pool:
        try:
            list(pool.map(functools.partial(_evolve, job, deadline, lock, halt), range(threads)))
        finally:
            halt.set()
    best = job.best
    proof = certify(
        Classifier(best["control"], tuple(range(len(job.problem.labels)))),
        job.problem.x,
        job.problem.classes,
    )
    if not proof.proved:
        job.best = {}


def _standard(job: Job) -> tuple[Units, float]:
    """Units in which to search, and the shift of x¹ that must come first, if any."""
    x = job.problem.x
    if len(job.problem.labels) > 2:
        return Units.of(x, strips=True), 0.0
    # Two strips meet only at x¹ = 1, so any scale about that point keeps them.
    centre, scale = x.mean(0), spreads(x)
    shift = 1 - centre[0] if abs(centre[0] - 1) > 3 * scale[0] else 0.0
    centre[0] = 1 - scale[0]
    return Units(centre, scale), shift


def _evolve(
    job: Job, deadline: float, lock: threading.Lock, halt: threading.Event, stream: int
) -> None:
    problem, rng = job.problem, np.random.default_rng([job.seed, stream])
    (n, d), (units, shift) = problem.x.shape, _standard(job)
    z = units.standard(problem.x + shift * np.eye(1, d))
    bounds = [
        np.clip(v, -1e30, 1e30).astype("f")[:, None]
        for v in strip_bounds(problem.classes, len(problem.labels))
    ]

    def control_of(layers: np.ndarray) -> Control:
        g, a, b = (
            layers[:, :d].astype(float),
            layers[:, d:-1].astype(float),
            layers[:, -1].astype(float),
        )
        control = units.fold(Control.neurons(g * logrel(-(a * g).sum(1, keepdims=True)), a, b, 1.0))
        if shift:
            control = Control.neurons(
                shift * np.eye(1, d), np.zeros((1, d)), [1.0], 1.0
            ).concatenate(control)
        return control.rescale(job.horizon).pad(width=job.width)

    def fresh(count: int) -> np.ndarray:
        a = rng.normal(size=(count, d)) / np.sqrt(d)
        return np.c_[
            0.05 * rng.normal(size=a.shape), a, -(a * z[rng.integers(n, size=count)]).sum(1)
        ]

    overhead = control_of(fresh(1)).layers - 1
    shape = min(int(job.fewest) - 1 - overhead, MAX_DEPTH)
    size = int(np.clip(WORK // z.size // 8 * 8, 8, 32))
    if (
        shape < 1 or n > 2 * MAX_DEPTH * d or z.size > 50 * WORK
    ):  # too many points for so few layers to sort
        return
    depth, stale = min(shape, max(round(0.8 * n / d), 2)), 0
    members = [fresh(depth) for _ in range(size)]
    while time.monotonic() < deadline and not halt.is_set():
        depth = min(depth, int(job.fewest) - 1 - overhead)
        if depth < 1:
            return
        members = [_resized(m, depth, fresh, rng) for m in members]
        theta = np.pad(np.stack(members, -1), ((0, shape - depth), (0, 0), (0, 0))).astype("f")
        rates = (RATE * np.exp(rng.uniform(-1.5, 1, size))).astype("f")
        theta, losses, margins = map(
            np.asarray, _generation(theta, z.astype("f"), *bounds, depth, rates)
        )
        order = np.argsort(np.nan_to_num(losses, nan=np.inf))
        solved = [i for i in order if margins[i] > MARGIN]
        with lock:
            won = any(_offer(job, control_of(theta[:depth, :, i])) for i in solved[:3])
        stale = 0 if won else stale + 1
        if job.best["method"] != "search" and stale % 4 == 3:
            depth = min(depth + 1 + depth // 4, shape)
        parents = [
            theta[: len(members[0]), :, i] for i in order[: size // 4] if np.isfinite(losses[i])
        ]
        if not parents or stale % 25 == 24:
            members = [fresh(depth) for _ in range(size)]
            continue
        # A child loses a layer, which `_resized` replaces by a fresh one unless the depth fell.
        children = [parents[i % len(parents)] for i in range(size - len(parents))]
        members = parents + [np.delete(child, rng.integers(len(child)), 0) for child in children]


def _resized(layers: np.ndarray, depth: int, fresh: Any, rng: np.random.Generator) -> np.ndarray:
    while len(layers) < depth:
        layers = np.insert(layers, rng.integers(len(layers) + 1), fresh(1)[0], 0)
    return layers[np.sort(rng.permutation(len(layers))[:depth])]


def _offer(job: Job, control: Control) -> bool:
    return control.layers < job.fewest and job.offer("search", control)
