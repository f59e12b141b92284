import contextlib
import json
import os
from pathlib import Path

# Two workers share two cores, where idle BLAS threads would spin against each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_enable_x64", True)
settings.register_profile("quick", deadline=None, derandomize=True, database=None, max_examples=40)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def expected():
    """Reference values of the course laboratory, computed by the course's own NumPy code."""
    return json.loads((Path(__file__).parent / "data" / "expected.json").read_text())


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Commands and scripts under test keep their compilation cache out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def forget_programs():
    """A whole run's compiled programs would take gigabytes, and fill Linux's table of maps."""
    yield
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps") as maps:
        if sum(1 for _ in maps) > 25_000:
            jax.clear_caches()
