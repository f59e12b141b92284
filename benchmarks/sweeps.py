"""`sweep` beside `jax.vmap` with optax, and what a sweep costs apart from its training.

Both take the same Adam steps from the same starts. The peer is the fastest of four scans, and is
handed its starts, whereas `sweep` also makes and scores them.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
import peers
from harness import Row, interleave, timed

import reluode

RATES = [0.003, 0.01, 0.02, 0.03]
LAYERS, WIDTH, H = 20, 8, 0.1
# Hundreds of Adam steps magnify rounding, so the answers are compared after this many.
FEW_STEPS = 10
TOLERANCE = {"float32": 1e-3, "float64": 1e-9}


def ours(members: int, steps: int, dtype: str) -> reluode.Sweep:
    x, y = reluode.datasets.cloud()
    return reluode.sweep(
        x.astype(dtype),
        y,
        grid={"key": range(members // len(RATES)), "learning_rate": RATES},
        steps=steps,
        layers=LAYERS,
        width=WIDTH,
        activation="tanh",
        optimiser=optax.adam,
        standardise=False,
    )


def by_vmap(network: peers.Network, starts: reluode.Sweep, dtype: str) -> Callable:
    """A function from the number of steps to the members' parameters and last losses."""
    x, y = (v.astype(dtype) for v in reluode.datasets.cloud())
    controls = jax.device_get([member.control for member in starts.results[:: len(RATES)]])
    theta = tuple(np.repeat([c.params[name] for c in controls], len(RATES), 0) for name in "wab")
    inputs = jax.device_put((theta, np.tile(RATES, len(controls)).astype(dtype)))
    loss = peers.loss(network, H, "tanh")

    def train(theta: peers.Theta, rate: jax.Array, steps: int) -> tuple:
        adam = optax.adam(rate)

        def step(_: int, carry: tuple) -> tuple:
            updates, state = adam.update(jax.grad(loss)(carry[0], x, y), carry[1])
            return optax.apply_updates(carry[0], updates), state

        theta = jax.lax.fori_loop(0, steps, step, (theta, adam.init(theta)))[0]
        return theta, loss(theta, x, y)

    program = jax.jit(jax.vmap(train, (0, 0, None)))
    return lambda steps: program(*inputs, steps)


def compare(members: int, steps: int, dtype: str, networks: dict[str, peers.Network]) -> Row:
    first = timed(lambda: ours(members, steps, dtype))[0]
    starts, expected = ours(members, 0, dtype), ours(members, FEW_STEPS, dtype).table.loss
    programs = {name: by_vmap(network, starts, dtype) for name, network in networks.items()}
    trials = interleave({n: lambda p=p: p(FEW_STEPS) for n, p in programs.items()}, 2)
    for trial in trials.values():
        np.testing.assert_allclose(trial.value[1], expected, rtol=TOLERANCE[dtype])
    fastest = min(trials, key=lambda name: trials[name].seconds)
    calls = lambda: ours(members, steps, dtype), lambda: programs[fastest](steps)
    seconds, peer = np.median([[timed(call)[0] for call in calls] for _ in range(3)], 0)
    return {
        "case": f"{members} members, {steps} steps, {dtype}",
        "speedup": peer / seconds,
        "fastest_peer": fastest,
        "reluode_s": seconds,
        "vmap_s": peer,
        "compilation_s": first - seconds,
        "vmap_compilation_s": trials[fastest].first - trials[fastest].seconds,
    }


def dispatches(call: Callable[[], object]) -> int:
    """How many compiled programs a call runs, eager operations included, by JAX's profiler."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            call()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = (line for plane in profile.planes for line in plane.lines)
    names = [event.name for line in lines for event in line.events]
    return sum(name.endswith("::ExecutePrepare") for name in names)


def overhead(members: int, steps: int) -> Row:
    """A whole sweep of no steps bounds the host's cost, since it also runs on the device."""
    seconds = interleave({"": lambda: ours(members, 0, "float32")}, 5)[""].seconds
    return {
        "case": f"{members} members, float32",
        "no_steps_s": seconds,
        "microseconds_a_member": 1e6 * seconds / members,
        f"dispatches_in_{steps}_steps": dispatches(lambda: ours(members, steps, "float32")),
    }


def run(quick: bool) -> list[Row]:
    if quick:
        return [compare(8, 20, "float64", {"rows": peers.by_rows}), overhead(8, 20)]
    sizes = [256] if jax.default_backend() == "cpu" else [256, 4096]
    rows = [compare(n, 500, dtype, peers.SCANS) for n in sizes for dtype in TOLERANCE]
    return [*rows, *(overhead(members, 25) for members in (256, 4096))]
