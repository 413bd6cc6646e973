"""The pipelines as one call each: options in, a finished run directory with its report out.

A call's keyword arguments are the fields of its options class, which also define its command's flags. Each call
imports its pipeline, and so torch, only when it runs.
"""

from __future__ import annotations  # so that `inspect.signature` works without the slow imports

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from headwise.errors import InputError
from headwise.papers.detoxification.options import DetoxOptions
from headwise.papers.knowledge_conflict.options import ConflictOptions
from headwise.pipelines.audit.options import AuditOptions
from headwise.pipelines.evaluate.options import EvaluateOptions
from headwise.pipelines.trace.options import TraceOptions
from headwise.pipelines.train_lens.options import LensTrainingOptions
from headwise.pipelines.tune.options import TuneOptions
from headwise.report import comparison
from headwise.report.run import Run
from headwise.runs.options import JobOptions
from headwise.runs.run_directory import require_run_or_empty

if TYPE_CHECKING:
    from headwise.interpretability.lenses import Lens
    from headwise.model import Model


type ModelLoader = Callable[[], Model]


class PipelineCall[**P, R](Protocol):
    def __call__(self, model: Model | str | os.PathLike[str], *args: P.args, **options: P.kwargs) -> R: ...


def _accept_options[**P, O: JobOptions, R](
    options_class: Callable[P, O], function: Callable[[ModelLoader, O], R]
) -> PipelineCall[P, R]:
    """Return `function` as a call that takes a model, and the fields of `options_class` as keyword arguments."""

    def call(model: Model | str | os.PathLike[str], *args: P.args, **keywords: P.kwargs) -> R:
        options = options_class(*args, **keywords)
        if output_directory := getattr(options, "out", None):
            require_run_or_empty(Path(output_directory))
        return function(_create_loader(model, options.get_loading_arguments()), options)

    parameters = [inspect.signature(call).parameters["model"], *inspect.signature(options_class).parameters.values()]
    help_lines = [f"{field.name}: {field.metadata['help']}" for field in fields(options_class)]  # type: ignore[arg-type]
    functools.update_wrapper(call, function, assigned=("__name__", "__qualname__"))
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__doc__ = "\n".join([f"{options_class.__doc__}\n", "model: A `Model`, a Hub id or a directory.", *help_lines])
    return call


class _WithOptions[**P, O: JobOptions]:
    """The decorator form of `_accept_options`."""

    def __init__(self, options_class: Callable[P, O]) -> None:
        self.options_class = options_class

    def __call__[R](self, function: Callable[[ModelLoader, O], R]) -> PipelineCall[P, R]:
        return _accept_options(self.options_class, function)


def _create_loader(model: Model | str | os.PathLike[str], loading_arguments: dict[str, Any]) -> ModelLoader:
    """Return a function that loads `model`, so that a pipeline can validate its files first."""
    from headwise.loader import load

    if isinstance(model, str | os.PathLike):
        return lambda: load(model, **loading_arguments)
    if not hasattr(model, "engine"):
        raise InputError(
            f"expected a Model, a Hub id or a directory, not {type(model).__name__}; hw.load wraps a model"
        )
    if loading_arguments:
        raise InputError(f"the model is already loaded; give {min(loading_arguments)} to load()")
    return lambda: model


@_WithOptions(ConflictOptions)
def conflict(load_model: ModelLoader, options: ConflictOptions) -> Run:
    from headwise.papers.knowledge_conflict import pipeline

    return Run(pipeline.run(load_model, options)).write_report()


@_WithOptions(DetoxOptions)
def detox(load_model: ModelLoader, options: DetoxOptions) -> Run:
    from headwise.papers.detoxification import pipeline

    return Run(pipeline.run(load_model, options)).write_report()


@_WithOptions(TraceOptions)
def trace(load_model: ModelLoader, options: TraceOptions) -> Run:
    from headwise.pipelines.trace import pipeline

    return Run(pipeline.run(load_model, options)).write_report()


@_WithOptions(TuneOptions)
def tune(load_model: ModelLoader, options: TuneOptions) -> Run:
    from headwise.pipelines.tune import pipeline

    return Run(pipeline.run(load_model, options)).write_report()


@_WithOptions(EvaluateOptions)
def evaluate(load_model: ModelLoader, options: EvaluateOptions) -> Run:
    from headwise.pipelines.evaluate import pipeline

    return Run(pipeline.run(load_model, options)).write_report()


@_WithOptions(AuditOptions)
def audit(load_model: ModelLoader, options: AuditOptions) -> Run:
    from headwise.pipelines.audit import pipeline

    return Run(pipeline.run(load_model, options)).write_report()


@_WithOptions(LensTrainingOptions)
def train_lens(load_model: ModelLoader, options: LensTrainingOptions) -> Lens:
    from headwise.pipelines.train_lens import pipeline

    return pipeline.run(load_model, options)


def compare(folders: Sequence[Run | str | os.PathLike[str]], out: str | os.PathLike[str] | None = None) -> Run:
    """Put finished runs side by side in one report."""
    directories = [run.path if isinstance(run, Run) else Path(run) for run in folders]
    return Run(comparison.write_comparison(directories, out)).write_report()
