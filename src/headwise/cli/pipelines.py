"""The commands that write a run directory."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option

import headwise as hw
from headwise.cli import printing
from headwise.cli.flags import ModelArgument, with_options
from headwise.cli.printing import print_result, show_progress
from headwise.pipelines.train_lens.options import LensTrainingOptions

EXIT_NOT_ACCEPTED = 3  # the exit status of a run that finished, but whose edit was not accepted


def make_command(name: str, option_class: type) -> Callable[..., None]:
    """Return the command for `hw.<name>`, whose flags are the fields of the dataclass `option_class`."""

    def run_command(model: ModelArgument, options: Any) -> None:
        def run_pipeline() -> Any:
            with show_progress():
                return getattr(hw, name)(model, **vars(options))

        if name == "tune":
            from headwise.training.workers import run_data_parallel

            run = run_data_parallel(run_pipeline, lambda: hw.load(model, **options.get_loading_arguments()))
            if run is None:  # under torchrun, only rank 0 reports
                return
        else:
            run = run_pipeline()
        printing.print_run(run)
        raise typer.Exit(0 if run.passed else EXIT_NOT_ACCEPTED)

    run_command.__name__ = name
    run_command.__doc__ = option_class.__doc__
    run_command.__annotations__["options"] = option_class
    return with_options(run_command)


def compare(
    runs: Annotated[list[str], Argument(help="Finished run directories.")],
    out: Annotated[str | None, Option(help="The directory for the report. By default, a new one under runs/.")] = None,
) -> None:
    """Put several runs, or model sizes, in one report."""
    printing.print_run(hw.compare(runs, out))


def report(run: Annotated[str, Argument(help="A finished run directory.")]) -> None:
    """Print a finished run's verdict, and write its report again."""
    printing.print_run(hw.Run(run).write_report())


@with_options
def train_lens(model: ModelArgument, options: LensTrainingOptions) -> None:
    """Train a lens for every head."""
    with show_progress():
        lens = hw.train_lens(model, **vars(options))
    if lens.notes:  # under torchrun, only the first process measures and saves
        printing.print_table(lens.to_frame())
        print_result(f"Validation KL in nats per token. Lens: {options.out}")
