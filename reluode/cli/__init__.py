"""The `reluode` command. JAX is imported only once a command runs, so that `--help` is instant."""

import typer

from reluode.cli import (
    classification,
    demo,
    densities,
    figures,
    geometry,
    learning,
    proofs,
    regression,
    steering,
)
from reluode.cli.commands import command

app = typer.Typer(
    help="Learning as simultaneous control: one control steers all the data.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for function in (
    demo.demo,
    classification.classify,
    geometry.interpolate,
    classification.predict,
    proofs.certify,
    learning.train,
    regression.regress,
    learning.gradcheck,
    densities.density,
    densities.sample,
    geometry.rank,
    steering.steer,
    figures.plot,
):
    app.command()(command(function))
