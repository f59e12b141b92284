"""Global JAX settings for programs. The library itself never calls this."""

import os
from pathlib import Path

import jax


def configure() -> None:
    """Turn on float64 and a persistent compilation cache, as the CLI and the scripts do.

    `JAX_COMPILATION_CACHE_DIR` moves the cache; `JAX_ENABLE_COMPILATION_CACHE=0` turns it off.
    """
    jax.config.update("jax_enable_x64", True)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "reluode"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
