"""Making a command of a function that returns a `Report`."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any

import typer

from reluode._base.errors import ReluodeError
from reluode.cli.terminal import Report, note

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def command(function: Callable[..., Report]) -> Callable[..., None]:
    """The function as typer needs it, with `--json`, and with status 1 for a refusal.

    A parameter whose type is a dataclass is a group of options, one for each field.
    """
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def run(as_json: Json = False, **given: Any) -> None:
        from reluode.runtime import configure

        configure()
        for name, group in groups.items():
            given[name] = group(**{option: given.pop(option) for option in members[name]})
        try:
            return function(**given).show(as_json)
        except BrokenPipeError:
            raise  # Typer ends quietly when a reader such as `head` has had enough.
        except ReluodeError as error:
            cause = str(error)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        except MemoryError:
            cause = "there is not enough memory for this input"
        note(f"error: {cause}")
        raise typer.Exit(1)

    flat = [option for name in own for option in members.get(name, {name: own[name]}).values()]
    flat.append(inspect.signature(run).parameters["as_json"])
    run.__name__ = function.__name__
    run.__doc__ = function.__doc__
    run.__annotations__ = {option.name: option.annotation for option in flat}
    signature = inspect.Signature([option.replace(kind=option.KEYWORD_ONLY) for option in flat])
    run.__signature__ = signature  # type: ignore[attr-defined]
    return run
