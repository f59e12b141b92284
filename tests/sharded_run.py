"""Run by `test_devices`: prints gradients and trained controls, and where they were computed."""

import contextlib
import json
import sys

import jax

mode, *cluster = sys.argv[1:]
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", {"one": 1, "hosts": 2}.get(mode, 4))
if cluster:
    jax.distributed.initialize(cluster[0], 2, int(cluster[1]), coordinator_bind_address=cluster[0])

import numpy as np  # noqa: E402
import optax  # noqa: E402

import reluode  # noqa: E402
from reluode.training.groups import execution  # noqa: E402

rng, devices = np.random.default_rng(0), jax.devices()
x, y = rng.normal(size=(101, 2)), rng.integers(2, size=101)
small, points, steps = {"layers": 2, "width": 4, "steps": 30}, set(), []


class Watched(reluode.Logistic):
    """The logistic loss, which notes how many points a device gives it."""

    def values(self, x, y):
        points.add(x.shape[1])
        return super().values(x, y)


def advance(job, *args, original=execution._Job.advance):
    """Keep each member's count of steps, as the training program left it on the devices."""
    states, records = original(job, *args)
    steps.append(states.loop.step)
    return states, records


def places(array):
    return sorted(device.id for device in array.sharding.device_set)


def shared_out():
    single = reluode.train(x, y, key=0, loss=Watched(), devices=devices, **small)
    objective = reluode.Objective(Watched())
    gradient = reluode.adjoint_grad(single.control, x, y, objective, devices=devices)[1]
    work = {
        "points": [*points],
        "train": len(places(steps[-1])),
        "gradient": len(places(gradient.a)),
    }
    grid = reluode.sweep(x, y, grid={"key": range(3), "l2": [0, 0.1]}, devices=devices, **small)
    work["members"] = [*{shard.data.size for shard in steps[-1].addressable_shards}]
    arrays = [single.control.w, gradient.a, *(result.control.w for result in grid.results)]
    return {"values": np.asarray(arrays).tolist(), "work": work | {"sweep": len(places(steps[-1]))}}


def placed(x, context, **options):
    with context:
        control = reluode.train(x, y, key=0, **small, **options).control
        gradient = reluode.adjoint_grad(control, x, y, **options)[1]
    values = np.asarray([control.w, gradient.a]).tolist()
    return {"values": values, "train": places(steps[-1]), "gradient": places(gradient.a)}


def placed_in_three_ways():
    mesh, nothing = jax.make_mesh((4,), ("rows",)), contextlib.nullcontext()
    report = {
        "second": placed(jax.device_put(x, devices[0]), nothing, devices=devices[1:2]),
        "sharded": placed(jax.device_put(x, jax.NamedSharding(mesh, jax.P())), nothing),
        "set_mesh": placed(x, jax.set_mesh(mesh)),
    }
    # Rows that are split over the devices must number a multiple of four.
    start = reluode.train(x, y, key=0, **small).control
    rows = jax.device_put((x[:100], y[:100]), jax.NamedSharding(mesh, jax.P("rows")))
    for function in (
        lambda x, y: reluode.train(x, y, key=0, **small).control,
        lambda x, y: reluode.adjoint_grad(start, x, y)[1],
        lambda x, y: reluode.adjoint_grad(start, x, y, devices=devices[2:])[1],
        jax.jit(lambda x, y: reluode.adjoint_grad(start, x, y)[1]),
        lambda x, y: reluode.optimise(start, x, y, optimiser=optax.sgd(0.1), steps=3)[0],
    ):
        expected = function(x[:100], y[:100]).w
        np.testing.assert_allclose(function(*rows).w, expected, rtol=1e-8)
        with jax.set_mesh(mesh):
            np.testing.assert_allclose(function(*rows).w, expected, rtol=1e-8)
    return report


execution._Job.advance = advance
report = placed_in_three_ways() if mode == "placed" else shared_out()
print("\n" + json.dumps({"devices": len(devices), **report}))
