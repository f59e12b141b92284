"""Which processor new work goes to."""

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

T = TypeVar("T")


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


def side_by_side(work: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """`map` in threads, for programs that each keep only one core busy. JAX's contexts, such as
    `enable_x64`, do not reach them."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(work, *arguments))
