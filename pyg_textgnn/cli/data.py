"""Data loading for the commands."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pyg_textgnn.io import LabelledData, ReadOptions, Row, is_corpus, read_labelled, stream_rows
from pyg_textgnn.utils.errors import InputError, Option

logger = logging.getLogger("pyg_textgnn")

ROW_INDEX = re.compile(r"[Rr]ow (\d+) \(counting from 0\)")


def load_splits(
    training_source: str,
    validation_source: str | None,
    test_source: str | None,
    options: ReadOptions,
    output_directory: Path,
    *,
    default_test: bool = True,
    test_groups: bool = False,
) -> tuple[LabelledData, LabelledData | None, LabelledData | None]:
    """Read the training split, and then the validation and test splits with the same schema.

    Args:
        training_source: The `DATA` argument.
        validation_source: The value of `--val`.
        test_source: The value of `--test`.
        options: The read options, which apply to all three sources.
        output_directory: The value of `--out`. It must not be inside a source directory.
        default_test: Whether `test_source` defaults to the test split of a named corpus.
        test_groups: Whether to read `options.group_column` from the test data, if it has that column.

    Returns:
        The training, validation and test data. A split without a source is `None`.
    """
    is_training_corpus = is_corpus(training_source) and not training_source.lower().endswith(":test")
    if test_source is None and default_test and is_training_corpus:
        test_source = training_source.partition(":")[0] + ":test"
    training = read_labelled(training_source, options, "train")
    options = options.apply_schema(training.schema, training.labels)
    ungrouped = replace(options, group_column=None)
    validation = _read_held_out(validation_source, ungrouped, "val")
    test = _read_held_out(test_source, options if test_groups else ungrouped, "test")
    is_single_label = options.task == "classification" and not isinstance(training.labels[0], list)
    if test and isinstance(test.labels[0], list) and is_single_label:
        raise InputError(
            f"{test_source} has lists of labels but {training_source} has single labels: split them with ",
            Option("label_separator"),
        )
    for source in (Path(data.source) for data in (training, validation, test) if data):
        if source.is_dir() and output_directory.resolve().is_relative_to(source.resolve()):
            raise InputError(f"--out is inside {source}, where it would be read as data: choose another path")
    return training, validation, test


@contextmanager
def locate_errors(
    locations: Sequence[str], validation: LabelledData | None = None, test: LabelledData | None = None
) -> Iterator[None]:
    """Replace the record index in an estimator's error with the record's location in its file.

    Args:
        locations: The location of each record that the estimator receives.
        validation: The validation data, which an error may refer to instead.
        test: The test data, likewise.
    """
    try:
        yield
    except InputError as error:
        if str(error).startswith("variant "):  # The indices in a run of `compare` are relative to its fold.
            raise
        # Training appends the validation records to the training records.
        locations = [*locations, *(validation.locations if validation else ())]
        for name, data in (("validation", validation), ("test", test)):
            if data and f"in the {name} data" in str(error):
                locations = data.locations

        def replace_index(match: re.Match[str]) -> str:
            return locations[int(match[1])] if int(match[1]) < len(locations) else match[0]

        error.args = tuple(
            ROW_INDEX.sub(replace_index, part) if isinstance(part, str) else part for part in error.args
        )
        raise


def read_first_rows(source: str, options: ReadOptions, max_count: int) -> list[Row]:
    """Read at least one and at most `max_count` rows, which need no labels."""
    if not (rows := list(islice(stream_rows(source, options), max_count))):
        raise InputError(f"{source} has no rows: provide at least one text")
    return rows


def _read_held_out(source: str | None, options: ReadOptions, split: str) -> LabelledData | None:
    if source is None:
        return None
    try:
        return read_labelled(source, options, split)
    except InputError as error:
        if options.group_column is None:
            if error.setting is not None:
                error.add_note(f"options also apply to DATA, so the --{split} file must have DATA's format")
            raise
    data = _read_held_out(source, replace(options, group_column=None), split)
    logger.warning("%s has no column %r, so its texts count as independent", source, options.group_column)
    return data
