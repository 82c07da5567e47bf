"""The commands that apply a saved model to data: `predict`, `evaluate`, `explain` and `trace`."""

import gc
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pyg_textgnn.cli.data import locate_errors, read_first_rows
from pyg_textgnn.cli.options import (
    check_output_path,
    code_options,
    compose_decorators,
    hardware_options,
    label_options,
    pop_read_options,
    text_options,
)
from pyg_textgnn.cli.outputs import TASK_OUTPUTS, ClassOutput, Prediction
from pyg_textgnn.cli.user_code import import_plugins
from pyg_textgnn.io import ReadOptions, Row, read_labelled, stream_rows, write_predictions
from pyg_textgnn.utils.errors import InputError

if TYPE_CHECKING:
    from pyg_textgnn.estimators import TextEstimator

logger = logging.getLogger("pyg_textgnn")

MAX_BATCH_ROWS = 1024
MAX_BATCH_CHARACTERS = 2_000_000
ROW_LIMIT = click.IntRange(1, 10**9)

inference_options = compose_decorators(
    click.argument("model"), click.argument("data"), text_options, code_options, hardware_options
)


@contextmanager
def _defer_garbage_collection() -> Iterator[None]:
    """Suspend the collector, which would repeatedly traverse the objects that importing torch creates."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Unfreezing moves all objects to the oldest generation.
        gc.unfreeze()
        if was_enabled:
            gc.enable()


def load_model(directory: str, flags: dict[str, Any]) -> tuple["TextEstimator", ReadOptions]:
    """Load the model in `directory`, and return it with the read options for its input data."""
    options = pop_read_options(flags)
    with _defer_garbage_collection():
        from pyg_textgnn.estimators import TextEstimator
        from pyg_textgnn.utils.device import choose_device

    choose_device(device := flags["device"] or "auto")
    estimator = TextEstimator.load(directory, device=device, **import_plugins(flags))
    if flags["precision"]:
        estimator.set_params(precision=flags["precision"]).get_validated_value("precision")
    options = replace(options, task=estimator.task)
    return estimator, options.apply_schema(estimator.metadata_, estimator.target_.classes)


@click.command()
@click.option("--top-k", type=click.IntRange(min=1), metavar="K", help="Add the K most probable labels.")
@click.option("--out", type=Path, metavar="FILE", help="Write DATA and its predictions as a table instead.")
@inference_options
def predict(model: str, data: str, top_k: int | None, out: Path | None, **flags: Any) -> None:
    """Print a JSON line with the predicted label, score or span labels of each row of DATA.

    --out takes a .csv, .tsv, .xlsx or .jsonl file.
    """
    estimator, options = load_model(model, flags)
    rows = stream_rows(data, options)
    output = TASK_OUTPUTS[estimator.task](estimator)
    pairs = _predict_rows(output, rows, top_k)
    if out is None:
        for _, prediction in pairs:
            click.echo(json.dumps(prediction, ensure_ascii=False))
        return
    if not out.name.lower().removesuffix(".gz").endswith(".jsonl"):
        separator = options.label_separator or ", "
        pairs = ((row, output.to_cells(prediction, separator)) for row, prediction in pairs)
    logger.info(f"wrote {write_predictions(out, rows, pairs):,} rows to {out}")


def _iter_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch = []
    character_count = 0
    for row in rows:
        batch.append(row)
        character_count += sum(len(str(cell)) for cell in row.cells.values())
        if len(batch) == MAX_BATCH_ROWS or character_count >= MAX_BATCH_CHARACTERS:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch


def _predict_rows(
    output: ClassOutput, rows: Iterable[Row], top_k: int | None
) -> Iterator[tuple[Row, Prediction]]:
    for batch in _iter_batches(rows):
        with locate_errors([row.location for row in batch]):
            predictions = output.predict([row.record for row in batch], top_k)
        yield from zip(batch, predictions, strict=True)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
@click.option(
    "--plot",
    "--confusion-matrix",
    "plot_path",
    type=Path,
    metavar="FILE",
    help="Plot the confusion matrix, or the predicted against the true scores, to .png, .svg or .pdf.",
)
@label_options
@inference_options
def evaluate(model: str, data: str, as_json: bool, plot_path: Path | None, **flags: Any) -> None:
    """Print the metrics of MODEL on the labelled DATA."""
    if plot_path is not None:
        check_output_path(plot_path, "--plot", (".png", ".svg", ".pdf"))
    estimator, options = load_model(model, flags)
    if plot_path is not None and estimator.target_.form in ("lists", "matrix"):
        raise InputError("a confusion matrix needs one label per document, but this model is multi-label")
    output = TASK_OUTPUTS[estimator.task](estimator)
    labelled = read_labelled(data, options, "test")
    with locate_errors(labelled.locations):
        evaluation = output.evaluate(labelled)
    click.echo(
        json.dumps(evaluation.to_dict(), ensure_ascii=False) if as_json else output.format_report(evaluation)
    )
    if plot_path is not None:
        from pyg_textgnn.visualization import plots

        plots.save_figure(plots.plot_evaluation(evaluation), plot_path)


@click.command()
@click.option("--out", required=True, type=Path, metavar="FILE", help="The .html page to write.")
@click.option("--label", metavar="LABEL", help="The label or target to explain (default: the predicted one).")
@click.option("--limit", type=ROW_LIMIT, default=20, metavar="N", help="Maximum row count (default 20).")
@inference_options
def explain(model: str, data: str, out: Path, label: str | None, limit: int, **flags: Any) -> None:
    """Write an HTML page with each word's contribution to the prediction."""
    check_output_path(out, "--out", (".html", ".htm"))
    estimator, options = load_model(model, flags)
    with _open_records(data, options, limit) as records:
        estimator.explain(records, label).save(out)
    logger.info("wrote %s", out)


@click.command()
@click.option("--limit", type=ROW_LIMIT, default=3, metavar="N", help="Maximum row count (default 3).")
@inference_options
def trace(model: str, data: str, limit: int, **flags: Any) -> None:
    """Print the tensor shapes and value ranges of each step, for debugging."""
    estimator, options = load_model(model, flags)
    with _open_records(data, options, limit) as records:
        click.echo(estimator.trace(records))


@contextmanager
def _open_records(source: str, options: ReadOptions, limit: int) -> Iterator[list[Any]]:
    rows = read_first_rows(source, options, limit + 1)
    if len(rows) > limit:
        logger.warning(f"reading only the first {limit:,} rows of {source}: raise --limit for more")
    with locate_errors([row.location for row in rows]):
        yield [row.record for row in rows[:limit]]
