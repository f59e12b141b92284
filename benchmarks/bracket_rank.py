"""The rank of the five fields' brackets, beside word-by-word nested `jacfwd` and SymPy.

Each peer takes Lyndon words in order of length until the rank is full. It is timed at the
largest N that it finishes within the limit, found by letting it run on all the points at once.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import sympy
from harness import Row, interleave, isolated, timed, whole_command

import reluode
from reluode import lie

FIELDS = reluode.five_fields(2)


def points(n: int, m: int = 2) -> np.ndarray:
    return np.random.default_rng(m).uniform(-1, 1, (n, m))


def words() -> Iterator[Any]:
    done = 0
    for length in range(1, 11):  # 1.3 million words; `lyndon_words` refuses the next length
        known = lie.lyndon_words(5, length)
        yield from known[done:]
        done = len(known)


def by_jacfwd(x: np.ndarray) -> Iterator[np.ndarray]:
    # Op by op: compiling each word, to run it once, is slower still.
    return (np.ravel(jax.vmap(lie.bracket_field(FIELDS, word))(x)) for word in words())


def by_sympy(x: np.ndarray) -> Iterator[np.ndarray]:
    """With SymPy's fast sparse polynomials, and every shorter bracket remembered."""
    ring, a, b = sympy.ring("a b", sympy.ZZ)
    known = dict(
        enumerate([(b, ring(0)), (ring(0), a), (ring(0), ring(1)), (b**2, ring(0)), (a * b, b**2)])
    )
    for word in words():
        if word not in known:
            u, v = known[word[0]], known[word[1]]
            known[word] = tuple(
                sum(v[i].diff(z) * u[j] - u[i].diff(z) * v[j] for j, z in enumerate((a, b)))
                for i in range(2)
            )
        if any(known[word]):
            values = [
                sum((float(c) * (x**e).prod(1) for e, c in p.terms()), 0 * x[:, 0])
                for p in known[word]
            ]
            yield np.stack(values, 1).ravel()


def frontier(
    columns: Callable[[np.ndarray], Iterator[np.ndarray]], limit: float
) -> tuple[int, float]:
    """The largest N whose first N points reach full rank within the limit, and when they did."""
    start, basis, reached = time.perf_counter(), np.zeros((120, 0)), (0, 0.0)
    for column in columns(points(60)):
        if time.perf_counter() - start > limit or reached[0] == 60:
            return reached
        rest = column - basis @ (basis.T @ column)
        if np.linalg.norm(rest) > 1e-9 * np.linalg.norm(column):
            rest -= basis @ (basis.T @ rest)
            basis = np.c_[basis, rest / np.linalg.norm(rest)]
            while (
                reached[0] < 60
                and np.linalg.matrix_rank(basis[: 2 * reached[0] + 2], 1e-9) == 2 * reached[0] + 2
            ):
                reached = (reached[0] + 1, time.perf_counter() - start)
    return reached


def against(peer: str, limit: float) -> Row:
    n, seconds = frontier(globals()[f"by_{peer}"], limit)
    rank, x = reluode.hormander_rank, points(60)[:n]
    ours = interleave({"reluode": lambda: rank(FIELDS, x)})["reluode"]
    assert ours.value.verdict == "full"
    row = {
        "peer_s": seconds,
        "first_s": ours.first,
        "reluode_s": ours.seconds,
        "speedup": seconds / ours.seconds,
    }
    return {"case": f"{peer}, N={n}", **row}


def tanh_fields(n: int) -> Row:
    seconds, rank = timed(
        lambda: reluode.hormander_rank(reluode.random_tanh_fields(jax.random.key(7), 2), points(n))
    )
    return {"case": f"five tanh fields, N={n}", "verdict": rank.verdict, "first_s": seconds}


def run(quick: bool) -> list[Row]:
    rows = [
        isolated(against, peer, 3 if quick else 60) for peer in ("sympy", "jacfwd")[: 2 - quick]
    ]
    for n, m in [(5, 2)] if quick else [(1000, 2), (100, 10)]:
        seconds, figures = whole_command("rank", {"points": points(n, m)}, "--fields", "five")
        rows.append(
            {
                "case": f"reluode rank, N={n}, m={m}",
                "proved": figures["proved"],
                "command_s": seconds,
            }
        )
    return rows if quick else [*rows, isolated(tanh_fields, 50)]
