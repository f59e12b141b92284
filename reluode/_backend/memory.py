"""How much work fits a processor's cache or an accelerator's memory."""

from reluode._backend.kernels import is_small
from reluode._backend.processor import on_cpu
from reluode._backend.products import MANY_POINTS, is_thin

# One pass may store this many bytes of states and activations.
TAPE_BYTES = 2**29
# A CPU takes this many points through a small network, whose layers then stay in the first cache.
SMALL_CHUNK = 512
# A core that works alone is fastest with a tape of this size, which its own cache holds.
CORE_BYTES = 5 * 2**18
# XLA shares only large operations among the cores. But a program that needs over 32 MB gets fresh
# pages from the system at every call, and runs at half the speed or less.
SHARED_BYTES = 10 * 2**20
# With fewer points than this, a matrix product spends its time on setting up.
FEWEST_POINTS = 256
# A chunk is a multiple of this many points, so that it fills whole vectors.
VECTOR = 16
# A neuron's elementwise work costs about as much as this many more dimensions would.
ELEMENTWISE = 16
# A thread pays once it has this much work, in the units of `parallel_parts`: about 0.2 ms.
THREAD_WORK = 20 * 2**20


def chunk_size(
    n: int, depth: int, dimension: int, width: int, itemsize: int, one_core: bool = False
) -> int:
    """The points in one pass through a network: equal chunks, as large as memory allows."""
    most = max(TAPE_BYTES // (depth * (dimension + 2 * width) * itemsize), VECTOR)
    if on_cpu():
        tape = CORE_BYTES if one_core else SHARED_BYTES
        # Chunks of few points would make the products thin, which pays only within one kernel.
        fewest = 2 * MANY_POINTS if is_thin(dimension, FEWEST_POINTS) else FEWEST_POINTS
        fit = max(tape // (depth * (dimension + width) * itemsize), fewest)
        most = min(most, SMALL_CHUNK if is_small(dimension, width, n) else fit)
    chunks = -(-n // most)
    return n if chunks == 1 else -(-n // (chunks * VECTOR)) * VECTOR


def parallel_parts(n: int, neurons: int, dimension: int, itemsize: int) -> int:
    """The most threads that n points would keep usefully busy."""
    work = n * neurons * (dimension + ELEMENTWISE) * itemsize
    return min(n // FEWEST_POINTS, work // THREAD_WORK)
