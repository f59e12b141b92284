"""How many points the five fields steer at locally least energy in a minute, beside IPOPT."""

import time

import ipopt
import numpy as np
from harness import Row, isolated
from steering import pairing

from reluode import Control, five_fields, steer
from reluode.verify.replay import solve_precisely

# IPOPT's control counts as a solution if the true flow misses by no more than this.
LENIENT = 1e-2
BOX = 5.0  # A confined path of reluode's goes about this far.


def ours(n: int, seed: int, budget: float) -> Row:
    starts = None if n <= 8 else 1
    options = {"method": "optimal", "layers": 64 if n <= 6 else 128, "budget": budget}
    began = time.process_time()
    result = steer(five_fields(2), *pairing(seed, n, 2), key=seed, starts=starts, **options)
    times = {"reluode_s": result.seconds, "cpu_s": time.process_time() - began}
    names = "ok", "energy", "error", "optimality", "confined_optimality"
    return {name: getattr(result, name) for name in names} | times


def peer(n: int, seed: int, budget: float, box: float) -> Row:
    """Fresh starts until one converges and truly lands. Building the program is not counted."""
    (x, y), rng = pairing(seed, n, 2), np.random.default_rng(seed)
    shooting = ipopt.Shooting(ipopt.five, 2 * n, 5, 4, max_cpu_time=budget / 3)
    spent, starts, spurious = 0.0, 0, 0
    while spent < budget:
        began = time.process_time()
        u = shooting.solve(x, y, rng, box)
        spent, starts = spent + time.process_time() - began, starts + 1
        if u is not None:
            control = Control.affine(five_fields(2), u)
            if (error := np.abs(solve_precisely(control, x) - y).max()) <= LENIENT:
                return {"ok": True, "energy": control.l2_cost, "error": error, "ipopt_s": spent}
            spurious += 1
    return {"ok": False, "starts": starts, "spurious": spurious}


def run(quick: bool) -> list[Row]:
    rows, budget = [], 5 if quick else 60
    for n in (2,) if quick else (4, 5, 6, 7, 8, 10, 12, 14):
        rows.append({"case": f"reluode, N={n}"} | isolated(ours, n, 0, budget))
        for name, box in (("IPOPT", np.inf), ("IPOPT in a box", BOX))[quick:]:
            rows.append({"case": f"{name}, N={n}"} | isolated(peer, n, 0, budget, box))
    return rows
