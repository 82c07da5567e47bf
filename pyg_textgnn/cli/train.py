"""The `train` command."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pyg_textgnn.cli.data import load_splits, locate_errors
from pyg_textgnn.cli.options import drop_unset, model_options, pop_read_options, training_options
from pyg_textgnn.cli.outputs import TASK_OUTPUTS
from pyg_textgnn.cli.threads import reserve_cpu_core
from pyg_textgnn.cli.user_code import import_plugins
from pyg_textgnn.settings import get_setting_specs
from pyg_textgnn.utils.errors import TASK_ESTIMATORS, InputError, MissingExtraError, Option, format_values

if TYPE_CHECKING:
    from pyg_textgnn.estimators import TextEstimator

logger = logging.getLogger("pyg_textgnn")


@click.command()
@click.option("--out", required=True, type=Path, metavar="MODEL", help="The directory to save the model in.")
@click.option("--resume", is_flag=True, help="Resume an interrupted run from MODEL.checkpoint.")
@training_options
@model_options
def train(data: str, out: Path, val: str | None, test_data: str | None, resume: bool, **flags: Any) -> None:
    """Train a model on DATA and save it.

    A setting that is omitted takes the preset's value.
    """
    options = pop_read_options(flags)
    estimator = _make_estimator(flags.pop("model") or "ggnn", options.task, flags)
    from pyg_textgnn.storage.model_directory import check_destination
    from pyg_textgnn.training.data import log_overlap
    from pyg_textgnn.utils import distributed
    from pyg_textgnn.visualization import plots

    if estimator.verbose is False:
        logger.setLevel(logging.WARNING)
    with distributed.join_process_group(estimator.device), reserve_cpu_core(bool(flags["encoder"])):
        is_writer = distributed.get_rank() == 0
        if is_writer:
            check_destination(out)
            if out.exists() and not os.access(out, os.W_OK):
                raise InputError(f"{out} is not writable: choose another --out")
        training, validation, testing = load_splits(
            data, val, test_data if is_writer else None, options, out, default_test=is_writer
        )
        validation_data = (validation.records, validation.labels) if validation else None
        with (
            _manage_checkpoint(estimator, out, resume, is_writer) as path,
            locate_errors(training.locations, validation),
        ):
            data_arguments = training.records, training.labels, validation_data, training.groups
            estimator.fit(*data_arguments, checkpoint=path, resume=resume)
            if not is_writer:
                return
            estimator.metadata_.update(training.schema)
            estimator.save(out)

    inputs = " + ".join(map(repr, training.text_columns)) or "pretokenized input"
    if pair_column := training.schema["pair_column"]:
        inputs += f" paired with {pair_column!r}"
    logger.info("saved %s, which predicts %s from %s", out, format_values(training.label_columns), inputs)
    plots.save_figure(
        plots.plot_learning_curves(estimator.history_, estimator.target_.measure),
        out / "learning_curves.png",
    )
    if testing is not None:
        corpus = estimator.model_.tokenizer.encode([*training.records, *testing.records])
        log_overlap(corpus, len(training.records), "test")
        output = TASK_OUTPUTS[options.task](estimator)
        with locate_errors(testing.locations):
            click.echo(f"test {output.format_summary(output.evaluate(testing))}")


def _make_estimator(model: str, task: str, flags: dict[str, Any]) -> "TextEstimator":
    """Create the estimator that `flags` describe, and run the checks that need no data."""
    import pyg_textgnn

    if model == "han" and task != "classification":
        raise InputError(Option("model", model), " does not take ", Option("task", task))
    estimator_class = getattr(pyg_textgnn, "HANClassifier" if model == "han" else TASK_ESTIMATORS[task])
    settings = drop_unset(flags | {"plugins": None})
    if unsupported := sorted(settings.keys() - get_setting_specs(estimator_class).keys()):
        listing = [part for name in unsupported for part in (", ", Option(name))][1:]
        raise InputError(Option("model", model), " does not take ", *listing)
    estimator = estimator_class(**settings | import_plugins(flags))
    estimator.check_settings()
    return estimator


@contextmanager
def _manage_checkpoint(
    estimator: "TextEstimator", out: Path, resume: bool, is_writer: bool
) -> Iterator[Path]:
    """Yield the locked checkpoint path. The file is kept only after a failure that resuming can fix."""
    from pyg_textgnn.storage.checkpoint import get_checkpoint_path, lock_checkpoint

    path = get_checkpoint_path(out, resume)
    if not is_writer:
        yield path
        return

    def get_modification_time() -> int | None:
        return path.stat().st_mtime_ns if path.is_file() else None

    with lock_checkpoint(path):
        initial_time = get_modification_time()
        try:
            yield path
        except BaseException as error:
            if get_modification_time() == initial_time:  # A previous run's checkpoint is still valid.
                raise
            if isinstance(error, InputError | MissingExtraError) and not hasattr(estimator, "model_"):
                path.unlink(missing_ok=True)  # Resuming would raise the same error.
            else:
                error.add_note("repeat the command with --resume to continue from the last checkpoint")
            raise
        path.unlink(missing_ok=True)
