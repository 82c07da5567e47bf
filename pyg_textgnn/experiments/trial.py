"""Training and evaluation of one variant with one seed on one split."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import has_fit_parameter

from pyg_textgnn.experiments.data import ExperimentData
from pyg_textgnn.experiments.runs import Run, RunKey
from pyg_textgnn.experiments.variants import Variant
from pyg_textgnn.text.records import get_text_sizes
from pyg_textgnn.utils.errors import InputError

logger = logging.getLogger("pyg_textgnn")

TIME_MEASUREMENTS = ("seconds", "cpu_seconds", "predict_seconds")
WARM_UP_DOCUMENT_COUNT = 16
WARM_UP_SETTINGS: dict[str, Any] = {"epochs": 1, "verbose": False}
WARM_UP_SETTINGS |= dict.fromkeys(("vectors", "class_weight", "cache"))


class Trial(NamedTuple):
    """The specification of one run. `fold` is 0 if there is a test set."""

    variant: Variant
    seed: int
    fold: int
    train_rows: np.ndarray
    test_rows: np.ndarray
    key: RunKey


def run_trial(trial: Trial, data: ExperimentData, on_epoch: Callable[[Any], None] | None = None) -> Run:
    """Fit a clone of the trial's estimator, and return its predictions, settings and measurements."""
    estimator = trial.variant.clone_estimator(trial.seed)
    scorer: Any = data.scorer
    texts, labels = data.train.select_rows(trial.train_rows)
    test_texts, test_labels = data.test.select_rows(trial.test_rows)
    groups = None if data.train.groups is None else data.train.groups[trial.train_rows]
    fit_options = {"validation_data": data.validation_data, "groups": groups, "on_epoch": on_epoch}
    fit_options = {name: value for name, value in fit_options.items() if has_fit_parameter(estimator, name)}

    start, cpu_start = time.perf_counter(), time.process_time()
    estimator.fit(texts, labels, **fit_options)
    measurements = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    predictions, probabilities = scorer.predict_parts(estimator, test_texts, trial.test_rows)
    measurements["predict_seconds"] = time.perf_counter() - start - measurements["seconds"]

    for part, score in getattr(estimator, "validation_scores_", {}).items():
        measurements[f"validation_{part}"] = float(score)
    if probabilities is not None:
        measurements["calibration_error"] = scorer.measure_calibration(estimator, test_labels, probabilities)
    return Run(trial.test_rows, predictions, trial.variant.serialize_settings(estimator), measurements)


def warm_up_variant(variant: Variant, data: ExperimentData) -> None:
    """Train on a few short texts, so that the first timed run excludes imports and JIT compilation."""
    sample = np.random.default_rng(0).permutation(len(data.train.records))[: 8 * WARM_UP_DOCUMENT_COUNT]
    sizes = get_text_sizes(data.train.select_rows(sample)[0])
    texts, labels = data.train.select_rows(sample[np.argsort(sizes)[:WARM_UP_DOCUMENT_COUNT]])
    estimator = variant.clone_estimator(0)
    # A subclass's `set_params` may not accept all of these.
    vars(estimator).update(WARM_UP_SETTINGS, keep_labels=estimator.task != "regression")
    # The small sample may be rejected where the full data is valid. Otherwise the real run raises the error.
    with suppress(InputError), filter_logs(lambda record: False):
        estimator.fit(texts, labels).predict(texts)


@contextmanager
def filter_logs(predicate: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Drop the library's log records for which `predicate` is false, before any outer filter sees them."""
    logger.filters.insert(0, predicate)
    try:
        yield
    finally:
        logger.removeFilter(predicate)
