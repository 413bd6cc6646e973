"""The commands. Each is a wrapper around one Python call."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option

import headwise as hw
from headwise.cli import count, explore, export, generate, interpretability, pipelines
from headwise.cli.help import GroupedHelpCommand
from headwise.cli.printing import print_result
from headwise.papers.detoxification.options import DetoxOptions
from headwise.papers.knowledge_conflict.options import ConflictOptions
from headwise.pipelines.audit.options import AuditOptions
from headwise.pipelines.evaluate.options import EvaluateOptions
from headwise.pipelines.trace.options import TraceOptions
from headwise.pipelines.tune.options import TuneOptions

_TYPER_SETTINGS: dict[str, Any] = {"rich_markup_mode": None, "no_args_is_help": True, "pretty_exceptions_enable": False}
app = typer.Typer(
    help=hw.__doc__, add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}, **_TYPER_SETTINGS
)
lens_app = typer.Typer(help="Train lenses, and decode each head's output with them.", **_TYPER_SETTINGS)
app.add_typer(lens_app, name="lens")


_COMMANDS: list[Callable[..., None]] = [
    pipelines.make_command("conflict", ConflictOptions),
    pipelines.make_command("detox", DetoxOptions),
    pipelines.make_command("trace", TraceOptions),
    pipelines.make_command("tune", TuneOptions),
    pipelines.make_command("evaluate", EvaluateOptions),
    pipelines.make_command("audit", AuditOptions),
    pipelines.compare,
    pipelines.report,
    generate.generate,
    interpretability.attribute,
    interpretability.inspect,
    count.count,
    export.export,
    explore.explore,
]
for _command in _COMMANDS:
    app.command(cls=GroupedHelpCommand)(_command)
lens_app.command("train", cls=GroupedHelpCommand)(pipelines.train_lens)
lens_app.command("show", cls=GroupedHelpCommand)(interpretability.show)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"headwise {hw.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass
