"""What every command shares: start-up, refusals and reports."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import typer

from reluode._base.errors import ReluodeError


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
        # JSON has no infinity or NaN.
        finite = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v
            for k, v in figures.items()
        }
        typer.echo(json.dumps(finite))
        return
    column = max(map(len, figures))
    for name, value in figures.items():
        typer.echo(f"{name.replace('_', ' '):<{column}}  {_text(value)}")


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        more = f", … ({len(value)} in all)" if len(value) > 20 else ""
        return ", ".join(map(_text, value[:20])) + more or "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
