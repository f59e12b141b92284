"""Which processor new work goes to."""

import contextlib

import jax


def on_cpu() -> bool:
    """Whether it is a CPU. `jax.default_backend` alone would overlook `jax.default_device`."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) == "cpu"


def using_cpu() -> contextlib.AbstractContextManager[object]:
    """A context for many small steps in a row, each of which would wait on an accelerator."""
    # `JAX_PLATFORMS` may have left the CPU out.
    allowed = "cpu" in (jax.config.values["jax_platforms"] or "cpu").split(",")
    if on_cpu() or not allowed:
        return contextlib.nullcontext()
    return jax.default_device(jax.local_devices(backend="cpu")[0])
