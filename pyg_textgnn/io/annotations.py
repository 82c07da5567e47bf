"""Adapters for the exports of annotation tools: Label Studio and Prodigy."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pyg_textgnn.io.options import ReadOptions
from pyg_textgnn.io.table import Cells, LocatedRow, Table

logger = logging.getLogger("pyg_textgnn")

PRODIGY_ANSWERS = ("accept", "reject", "ignore")


def adapt_annotations(table: Table, options: ReadOptions, labelled: bool) -> Table:
    """Convert an annotation tool's export to a flat table. Any other table is returned unchanged."""
    if not ({"data", "annotations"} <= set(table.columns) or (labelled and "answer" in table.columns)):
        return table
    sample = table.peek_rows()
    if all(is_label_studio_task(cells) for _, cells in sample):
        get_labels = _get_regions if options.task == "spans" else _get_choices
        max_count = None if labelled else int(options.task == "spans")  # Prediction needs only the spans.

        def flatten_tasks(rows: Iterable[LocatedRow]) -> Iterator[LocatedRow]:
            """Yield a row per annotation, as in Label Studio's CSV export, or one per task for prediction."""
            for location, task in rows:
                for results in _get_results(task)[:max_count] or [[]]:
                    yield location, task | (task.get("data") or {}) | get_labels(results)

        columns = [key for _, cells in flatten_tasks(sample) for key in cells]
        controls = [name for _, task in sample for each in _get_results(task) for name in get_labels(each)]
        return replace(
            table,
            columns=list(dict.fromkeys(columns)),
            rows=flatten_tasks(table.rows),
            annotation_columns=tuple(dict.fromkeys(controls)),
        )
    if labelled and all(cells.get("answer") in PRODIGY_ANSWERS for _, cells in sample):
        # With `answer` as the label column, accept and reject are the classes.
        is_binary = "answer" in options.get_column_names("label")
        return replace(
            table,
            rows=_filter_answers(table, ("ignore",) if is_binary else ("reject", "ignore")),
            annotation_columns=("accept",) if "accept" in table.columns else (),
        )
    return table


def is_label_studio_task(record: Cells) -> bool:
    """Return whether `record` is a task in Label Studio's nested JSON format."""
    return isinstance(record.get("data"), dict) and "annotations" in record


def _get_results(task: Cells) -> list[list[tuple[str, Cells]]]:
    """Return the control name and value of each result, by annotation. Ground truth takes precedence."""
    annotations = [each for each in _get_objects(task, "annotations") if not each.get("was_cancelled")]
    return [
        [
            (str(result.get("from_name")), result["value"])
            for result in _get_objects(annotation, "result")
            if isinstance(result.get("value"), dict)
        ]
        for annotation in [each for each in annotations if each.get("ground_truth")] or annotations
    ]


def _get_choices(results: list[tuple[str, Cells]]) -> Cells:
    return {name: {"choices": value["choices"]} for name, value in results if "choices" in value}


def _get_regions(results: list[tuple[str, Cells]]) -> Cells:
    regions: Cells = {}
    for name, value in results:
        if "labels" in value:
            regions.setdefault(name, []).append(value)
    return regions


def _get_objects(parent: Cells, key: str) -> list[Cells]:
    items = parent.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _filter_answers(table: Table, excluded: tuple[str, ...]) -> Iterator[LocatedRow]:
    """Skip and count the Prodigy rows whose `answer` is in `excluded`."""
    counts: Counter[str] = Counter()
    for location, cells in table.rows:
        if cells.get("answer") in excluded:
            counts[cells["answer"]] += 1
        elif isinstance(cells.get("accept"), list):
            yield location, cells | {"accept": {"choices": cells["accept"]}}
        else:
            yield location, cells
    for answer, count in counts.items():
        logger.warning("%s: skipped %d rows whose answer is %r", table.name, count, answer)
