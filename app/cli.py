"""The `ipuserve` command."""

from typing import Annotated

import typer

from app import VERSION
from app.commands.advise import advise
from app.commands.deploy import deploy
from app.commands.profile import profile
from app.commands.promote import promote
from app.commands.serve import serve
from app.commands.triton_flags import TakesTritonFlags

cli = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
cli.command(cls=TakesTritonFlags)(serve)
cli.command()(deploy)
cli.command()(promote)
cli.command()(profile)
cli.command()(advise)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ipuserve {VERSION}")
        raise typer.Exit


@cli.callback()
def ipuserve(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Serve ONNX models on simulated Graphcore IPUs, with Triton's protocol.

    \b
    Examples:
      ipuserve serve
      ipuserve deploy Xenova/all-MiniLM-L6-v2 --name minilm --pooling mean
      ipuserve profile model.onnx --shape input_ids:1,128
    """


def main() -> None:
    cli(prog_name="ipuserve")
