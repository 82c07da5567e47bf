"""The :func:`compare` function."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pyg_textgnn.experiments.comparison import Comparison
from pyg_textgnn.experiments.data import ExperimentData, LabeledTexts, Partition
from pyg_textgnn.experiments.runner import TrialRunner
from pyg_textgnn.experiments.runs import RunStore
from pyg_textgnn.experiments.scorers import SCORERS, TUNABLE_METRICS, Metric
from pyg_textgnn.experiments.variants import make_variants, reject_unused_settings
from pyg_textgnn.text import Record, Tokenizer
from pyg_textgnn.utils.errors import InputError, Option, format_values
from pyg_textgnn.utils.validation import check_integer

logger = logging.getLogger("pyg_textgnn")

MAX_SEEDS = 1000


def compare(
    texts: Iterable[Record],
    labels: Any,
    variants: Mapping[str, Any] | Iterable[Any] = (),
    *,
    task: str = "classification",
    test_data: LabeledTexts | None = None,
    folds: int | None = None,
    validation_data: LabeledTexts | None = None,
    groups: Iterable[Any] | None = None,
    test_groups: Iterable[Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    baselines: Iterable[str] = (),
    seeds: int | Iterable[int] = 5,
    metric: str | Metric | None = None,
    lengths: Iterable[int] | None = None,
    out: str | Path | None = None,
    redo: bool = False,
    train: bool = True,
    n_jobs: int | None = None,
    verbose: bool | None = None,
) -> Comparison:
    """Train each variant with the same seeds on the same splits, and compare it with the first variant.

    Args:
        texts: The training documents, as for `fit`.
        labels: Their labels, as for `fit`.
        variants: A list of variants, or a dict of them by name. A variant is a dict of settings of the task's
            estimator, in which `"model"` may select another model; a scikit-learn estimator of texts; or the
            name of a baseline.
        task: `"classification"`, `"regression"` or `"spans"`. The first two accept text pairs.
        test_data: The `(texts, labels)` to score on. Without it, the variants are cross-validated.
        folds: The number of cross-validation folds, by default 5. Groups and near-duplicates share a fold.
        validation_data: Passed to each `fit` that accepts it.
        groups: A group id for each training document. Passed to each `fit` that accepts it.
        test_groups: A group id for each test document. A group counts as one sample in the intervals.
        settings: Settings for each variant and baseline that accepts them and does not override them.
        baselines: `"svm"` or `"han"` for classification, `"ridge"` for regression, and `"svm"` for spans.
        seeds: The number of seeds, starting at 0, or a list of seeds.
        metric: For classes and spans, `"accuracy"`, `"macro_f1"`, `"micro_f1"` or `"balanced_accuracy"`, for
            which the models are also tuned, or `"weighted_f1"`. The default is accuracy, or micro-F1 for
            multilabel data. For regression, `"r2"` (the default), `"rmse"`, `"mae"`, `"spearman"` or
            `"kappa"`. Each task also accepts a custom :class:`Metric`.
        lengths: The token counts that delimit the bins of the scores by length. The default is the quartiles.
        out: The output directory for the tables, the plot and the runs. Later calls reuse its runs.
        redo: Invalidate the stored runs of these variants on this data, for all seeds, and train again.
        train: If False, only report the seeds that are finished in `out`, and write nothing.
        n_jobs: The number of runs to train concurrently through joblib; -1 is one per CPU. None is 1, unless
            a `joblib.parallel_config` context applies. Concurrent runs record no time or memory.
        verbose: Whether to show a progress bar. By default it is shown on a terminal.

    Returns:
        The scores, differences and predictions. Printing it shows the tables.

    Raises:
        InputError: If an argument, the data or a variant's settings are invalid.
    """
    if task not in SCORERS:
        raise InputError(Option("task"), f" must be one of {', '.join(SCORERS)}, not {task!r}")
    seeds = _validate_seeds(seeds)
    if test_data is None:
        if test_groups is not None:
            raise InputError(Option("test_groups"), " requires ", Option("test_data"))
        folds = check_integer(5 if folds is None else folds, Option("folds"), 2, 100)
    elif folds is not None:
        raise InputError("score on ", Option("test_data"), " or on ", Option("folds"), ", not on both")
    if lengths is not None:
        lengths = [check_integer(length, Option("lengths"), 1) for length in lengths]
    if n_jobs is not None and check_integer(n_jobs, Option("n_jobs"), -1) == 0:
        raise InputError(Option("n_jobs"), " must be positive, or -1 for one job per CPU, not 0")
    if not train and (redo or out is None):
        raise InputError(
            Option("train", False), " requires ", Option("out"), " and excludes ", Option("redo")
        )
    settings = dict(settings or {})
    shared_settings = {"metric": metric} | settings if metric in TUNABLE_METRICS else settings
    models = make_variants(variants, baselines, shared_settings, task)
    reject_unused_settings(settings.keys() - {"keep_labels"}, models)

    training = Partition("data", (texts, labels), groups)
    test = training if test_data is None else Partition("test_data", test_data, test_groups)
    if validation_data is not None:
        validation = Partition("validation_data", validation_data)
        validation_data = validation.records, validation.labels
    for partition in dict.fromkeys([training, test]) if task == "spans" else ():
        partition.validate_spans(Tokenizer(split=models[0].settings.get("tokenizer")))
    keep_labels = all(model.settings.get("keep_labels", settings.get("keep_labels")) for model in models)
    scorer = SCORERS[task](training.labels, test.labels, metric or settings.get("metric"), not keep_labels)
    # All variants share the folds, so near-duplicates are separated only if every network allows it.
    near_duplicates = {model.settings.get("near_copies") for model in models} - {None} != {False}
    data = ExperimentData(training, validation_data, test, scorer, folds, near_duplicates)
    if data.test_groups.max() == 0:
        raise InputError(
            "a confidence interval requires at least two distinct test texts in different groups"
        )

    runner = TrialRunner(data, models, seeds, RunStore(None if out is None else Path(out, "runs")))
    if train:
        runner.train_missing(redo, n_jobs, verbose)
    runs = runner.collect_runs()
    if runs and (unfinished := [model.name for model in models if model.name not in runs]):
        logger.warning("these variants have no finished seed and are omitted: %s", format_values(unfinished))
    comparison = Comparison(data, runs, lengths)
    if out is not None and train:
        comparison.save(out)
    return comparison


def _validate_seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(check_integer(seeds, Option("seeds"), 1, MAX_SEEDS)))
    seeds = [check_integer(seed, Option("seeds"), 0, 2**32 - 1) for seed in seeds]
    if not 1 <= len(set(seeds)) == len(seeds) <= MAX_SEEDS:
        raise InputError(Option("seeds"), f" must be 1 to {MAX_SEEDS:,} distinct integers, not {seeds!r:.60}")
    return seeds
