"""Run the benchmarks: python benchmarks/run.py [NAME ...] [--quick] [--out FOLDER]."""

import argparse
import importlib
import json
import math
import os
import platform
from importlib import metadata
from pathlib import Path

import jax
from harness import Row

from reluode import plot

NAMES = [
    "construction",
    "closed_form",
    "generalisation",
    "robustness",
    "accuracy",
    "densities",
    "laboratory_sweep",
    "training_defaults",
    "regression",
    "bracket_rank",
    "gradient",
    "spirals",
    "sweeps",
    "steering",
    "steering_peers",
    "steering_frontier",
    "optimal_control",
    "optimal_frontier",
    "few_layers",
    "scaling",
]
PACKAGES = {
    "reluode",
    "jax",
    "jaxlib",
    "numpy",
    "scipy",
    "diffrax",
    "optax",
    "optimistix",
    "python-flint",
}


def machine() -> Row:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": models[0] if models else platform.processor(),
        "cores": os.cpu_count(),
        "devices": [device.device_kind for device in jax.devices()],
        "python": platform.python_version(),
        "versions": {d.name: d.version for d in metadata.distributions() if d.name in PACKAGES},
    }


def draw(name: str, rows: list[Row], path: Path) -> None:
    """Every time in the rows on a logarithmic axis, a line for each case."""
    keys = list(dict.fromkeys(k for row in rows for k in row if k.endswith("_s")))
    if not keys:
        return
    figure, (ax,) = plot.panels()
    figure.set_size_inches(9, 1.5 + 0.3 * max(len(rows), len(keys)))
    for k, key in enumerate(keys):
        points = [(row[key], i) for i, row in enumerate(rows) if 0 < row.get(key, 0) < math.inf]
        if points:
            look = {"color": plot.style.colour(k), "marker": plot.style.marker(k)}
            ax.scatter(*zip(*points, strict=True), label=key[:-2].replace("_", " "), **look)
    ax.set(
        xscale="log", xlabel="seconds", title=name.replace("_", " "), ylim=(len(rows) - 0.5, -0.5)
    )
    ax.set_yticks(range(len(rows)), [row["case"] for row in rows])
    ax.tick_params(axis="x", which="minor", labelsize="x-small")
    ax.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right upper", fontsize="small")
    plot.save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that all runs")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no benchmark {', '.join(unknown)}; there are {', '.join(NAMES)}")
    jax.config.update("jax_enable_x64", True)  # There is no cache, as compiling is measured.
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.names or NAMES:
        rows = importlib.import_module(name).run(args.quick)
        record = {"benchmark": name, "quick": args.quick, "machine": machine(), "rows": rows}
        (args.out / f"{name}.json").write_text(
            json.dumps(record, indent=1).replace("Infinity", "null")
        )
        draw(name, rows, args.out / f"{name}.png")
        print(name, flush=True)
        for row in rows:
            print(
                "  "
                + "  ".join(
                    f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items()
                )
            )


if __name__ == "__main__":
    main()
