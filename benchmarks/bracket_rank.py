"""The rank of the brackets: proved by the whole command, and numerical for tanh fields.

There is no peer, since no other library at hand proves a rank.
"""

import jax
import numpy as np
from harness import Row, isolated, timed, whole_command

import reluode


def points(n: int, m: int = 2) -> np.ndarray:
    return np.random.default_rng(m).uniform(-1, 1, (n, m))


def command(n: int, m: int) -> Row:
    seconds, figures = whole_command("rank", {"points": points(n, m)}, "--fields", "five")
    case = f"reluode rank, N={n}, m={m}"
    return {"case": case, "proved": figures["proved"], "command_s": seconds}


def tanh_fields(n: int) -> Row:
    seconds, rank = timed(
        lambda: reluode.hormander_rank(reluode.random_tanh_fields(jax.random.key(7), 2), points(n))
    )
    return {"case": f"five tanh fields, N={n}", "verdict": rank.verdict, "first_s": seconds}


def run(quick: bool) -> list[Row]:
    if quick:
        return [command(5, 2)]
    return [command(1000, 2), command(100, 10), isolated(tanh_fields, 50)]
