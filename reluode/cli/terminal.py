"""What every command shares: start-up, refusals and reports."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import typer

from reluode._base.errors import ReluodeError

# These JSON keys are too short to say what was measured, so they are printed in full.
WORDS = {
    "accuracy": "training accuracy",
    "loss": "training loss",
    "margin": "margin in output space",
    "error": "largest error on these points",
    "checked": "is flow compares",
    "failures": "points with no finite image",
    "folds": "points at a fold",
    "flips": "labels that flip",
}


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Configure JAX first, and turn a refusal into its message and exit status 1."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> None:
        from reluode.runtime import configure

        configure()
        try:
            return function(*args, **kwargs)
        except BrokenPipeError:
            raise
        except ReluodeError as error:
            cause = str(error)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        except MemoryError:
            cause = "there is not enough memory for this input"
        note(f"error: {cause}")
        raise typer.Exit(1)

    return run


def note(text: str) -> None:
    typer.echo(text, err=True)


def report(figures: dict[str, Any], as_json: bool) -> None:
    """Print one JSON object, or one figure a line."""
    if as_json:
        typer.echo(json.dumps({name: _finite(value) for name, value in figures.items()}))
        return
    words = [WORDS.get(name, name.replace("_", " ")) for name in figures]
    for name, value in zip(words, figures.values(), strict=True):
        typer.echo(f"{name:<{max(map(len, words))}}  {_text(value)}")


def _finite(value: Any) -> Any:
    """The value with None for infinity and NaN, which JSON lacks."""
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        more = f", … ({len(value)} in all)" if len(value) > 20 else ""
        return ", ".join(map(_text, value[:20])) + more or "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
