"""How much work fits a processor's cache or an accelerator's memory."""

import jax

# A CPU takes this many points in a pass, so that a layer's activations stay in its cache.
CPU_CHUNK = 1024
# One pass may store this many bytes of states and activations.
TAPE_BYTES = 2**29
# Starting a thread pays once it has this many points times parameters to work through.
THREAD_WORK = 2**21


def chunk_size(n: int, depth: int, dimension: int, width: int, itemsize: int) -> int:
    """The points in one pass through a network: equal chunks, as large as memory allows."""
    most = max(TAPE_BYTES // (depth * (dimension + 2 * width) * itemsize), 16)
    if jax.default_backend() == "cpu":
        most = min(most, CPU_CHUNK if width + dimension < 64 else CPU_CHUNK // 2)
    return -(-n // -(-n // most))


def parallel_parts(n: int, parameters: int) -> int:
    """The most threads that n points would keep usefully busy."""
    return min(n // CPU_CHUNK, n * parameters // THREAD_WORK)
