"""How many points five fields steer in five minutes."""

from harness import Row
from steering import measure


def run(quick: bool) -> list[Row]:
    return [
        measure("five", 2, n, seeds, 280)
        for n, seeds in ([(3, 1)] if quick else [(20, 3), (25, 3), (30, 2)])
    ]
