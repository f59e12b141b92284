"""References that share no code with the library, and small helpers."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import mpmath
import numpy as np
from typer.testing import CliRunner

import reluode
from reluode import Control, Integrator
from reluode.cli import app

ROOT = Path(__file__).parent.parent


def arrays(control):
    return (np.asarray(v, float) for v in (control.w, control.a, control.b, control.durations))


def replay(control, x):
    """The closed form, layer by layer in plain float64, as a reader of the file would write it."""
    x = np.array(x, float)
    for w, a, b, t in zip(*arrays(control), strict=True):
        z = (a * w).sum(1) * t
        gain = t * np.divide(np.expm1(z), z, out=np.ones_like(z), where=z != 0)
        x = x + (np.maximum(x @ a.T + b, 0) * gain) @ w
    return x


def precise(control, x):
    """The closed form of the stored numbers in 80 digits, checking that each layer has one."""
    with mpmath.workdps(80):
        lift = np.frompyfunc(mpmath.mpf, 1, 1)
        x = lift(np.asarray(x, float))
        for w, a, b, t in zip(*map(lift, arrays(control)), strict=True):
            c = a @ w.T
            assert not (c - np.diag(np.diag(c))).any()
            gain = [mpmath.expm1(rate * t) / rate if rate else t for rate in np.diag(c)]
            x = x + (np.maximum(x @ a.T + b, 0) * gain) @ w
        return x


def strips(x1, count):
    return np.clip(np.floor(np.asarray(x1, float)), 0, count - 1).astype(int)


def random_control(seed, layers=4, width=1, d=2, **options):
    rng = np.random.default_rng(seed)
    w, a = rng.normal(size=(2, layers, width, d))
    b, durations = rng.normal(size=(layers, width)), rng.uniform(0.05, 0.4, layers)
    return Control.neurons(w, a, b, durations, **options)


def cli(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def cli_json(*words):
    result = cli(*words, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def python(*words, cwd=ROOT, **options):
    """Run a fresh interpreter, and return what it prints."""
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@dataclass(frozen=True)
class RK4(Integrator):
    def step(self, field, layer, x):
        h, k1 = layer["duration"], field(layer, x)
        k2 = field(layer, x + h / 2 * k1)
        k3 = field(layer, x + h / 2 * k2)
        return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + field(layer, x + h * k3))


def classified(x, y, **options):
    """Classify, and confirm it by `predict`, by a plain NumPy replay and in ball arithmetic."""
    result = reluode.classify(x, y, **options)
    np.testing.assert_array_equal(result.predict(x), np.ravel(y))
    final = replay(result.control, result.states(x))
    np.testing.assert_array_equal(
        np.array(result.labels)[strips(final[:, 0], len(result.labels))], np.ravel(y)
    )
    proof = reluode.certify(result, x, y)
    assert proof.proved
    assert 0 < result.margin <= proof.margin * (1 + 1e-13)
    return result
