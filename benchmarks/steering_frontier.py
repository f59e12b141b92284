"""How many points of the plane the five fields steer, with a proof."""

from harness import Row
from steering import measure


def run(quick: bool) -> list[Row]:
    return [measure("five", 2, n, 1) for n in ([30] if quick else [2000, 3000])]
