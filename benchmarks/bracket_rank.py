"""The rank of the brackets: the whole command, tanh fields, and the classical systems.

There is no peer, since no other library at hand proves a rank.
"""

import jax
import numpy as np
from harness import Row, isolated, timed, whole_command

import reluode
from reluode import systems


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
    return {"case": f"five tanh fields, N={n}", "proved": rank.proved, "first_s": seconds}


def classical(case: str, fields: reluode.VectorFields, x: np.ndarray, length: int) -> Row:
    """`length` is the textbook's length of the longest bracket that is needed."""
    seconds, rank = timed(lambda: reluode.hormander_rank(fields, x))
    assert rank.ok and len(rank.growth) == length, rank
    return {"case": case, "growth": str(rank.growth), "proved": rank.proved, "first_s": seconds}


def growth_vectors(most: int) -> list[Row]:
    rows = [
        classical("unicycle", systems.unicycle(), points(1, 3), 2),
        classical("Brockett", systems.brockett(), points(1, 3), 2),
        classical("chained form, n=8", systems.chained(8), points(1, 8), 7),
        classical("three Bloch spins", systems.bloch(), systems.spins([-1, 0.2, 0.9]), 3),
    ]
    for n, fibonacci in enumerate([3, 5, 8, 13][:most], 1):
        fields, folded = systems.trailers(n), np.r_[0, 0, np.pi / 2 * np.arange(n + 1)][None]
        rows.append(classical(f"{n} trailers, regular", fields, points(1, n + 3) / 2, n + 2))
        rows.append(classical(f"{n} trailers, right angles", fields, folded, fibonacci))
    return rows


def run(quick: bool) -> list[Row]:
    if quick:
        return [command(5, 2), *growth_vectors(2)]
    return [command(1000, 2), command(100, 10), isolated(tanh_fields, 50), *growth_vectors(4)]
