"""The command line that the scripts share."""

import argparse
from pathlib import Path

from reluode.runtime import configure


def arguments(description: str | None, output: str) -> argparse.Namespace:
    """--out, whose folder is made, and --quick. Also turns on float64."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("results") / output)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    configure()
    return args
