"""Run by `test_devices`: prints gradients and trained controls, computed on all devices or one."""

import json
import sys

import jax

mode, *cluster = sys.argv[1:]
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", {"one": 1, "four": 4, "hosts": 2}[mode])
if cluster:
    jax.distributed.initialize(cluster[0], 2, int(cluster[1]), coordinator_bind_address=cluster[0])

import numpy as np  # noqa: E402

import reluode  # noqa: E402

rng, devices = np.random.default_rng(0), jax.devices()
x, y = rng.normal(size=(101, 2)), rng.integers(2, size=101)
small = {"layers": 2, "width": 4, "steps": 30, "devices": devices}
single = reluode.train(x, y, key=0, **small)
grid = reluode.sweep(x, y, grid={"key": range(3), "l2": [0, 0.1]}, **small)
gradient = reluode.adjoint_grad(single.control, x, y, devices=devices)[1]
arrays = [single.control.w, gradient.a, *(result.control.w for result in grid.results)]
print("\n" + json.dumps({"devices": len(devices), "values": np.asarray(arrays).tolist()}))
