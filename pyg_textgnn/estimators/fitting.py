"""The stages of `fit`, which all tasks share."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, cast

import numpy as np
import torch

from pyg_textgnn.estimators.model import TextModel
from pyg_textgnn.estimators.resume import bind_checkpoint, get_inherited_settings
from pyg_textgnn.features.base import TrainingTexts
from pyg_textgnn.features.encoder import EncoderSource
from pyg_textgnn.settings import Settings, presets
from pyg_textgnn.storage.checkpoint import Checkpoint, open_checkpoint
from pyg_textgnn.text import Record, TokenizedCorpus
from pyg_textgnn.text.records import MIN_CACHED_CHARACTERS, as_records, contains_pairs, get_text_sizes
from pyg_textgnn.training.data import TrainingData
from pyg_textgnn.training.ensemble import LexicalFitResult, fit_calibrator, fit_linear_part
from pyg_textgnn.training.optimizer import Schedule
from pyg_textgnn.training.trainer import LabeledBatchSource, Trainer
from pyg_textgnn.utils import distributed
from pyg_textgnn.utils.cache import create_temporary_directory
from pyg_textgnn.utils.device import choose_device, choose_dtype
from pyg_textgnn.utils.errors import InputError

logger = logging.getLogger("pyg_textgnn")

Estimator = Any  # A `TextEstimator`, whose module imports this one.


def fit_model(
    estimator: Estimator,
    texts: Iterable[Record],
    labels: Any,
    validation_data: Any,
    groups: Iterable[Any] | None,
    sample_weight: Any,
    on_epoch: Callable[[dict[str, float]], None] | None,
    checkpoint: str | Path | None,
    resume: bool,
) -> TextModel:
    """Train a model with the settings of `estimator`. :meth:`TextEstimator.fit` documents the arguments."""
    _validate_fit_arguments(estimator, validation_data, on_epoch, checkpoint, resume)
    records = as_records(texts)
    device = choose_device(estimator.device)
    with ExitStack() as stack:
        # Resolve the settings.
        stack.enter_context(torch.inference_mode(False))
        run_checkpoint = None
        inherited = {}
        if checkpoint is not None:
            is_writer = distributed.get_rank() == 0
            run_checkpoint = stack.enter_context(open_checkpoint(checkpoint, resume, is_writer))
            inherited = get_inherited_settings(estimator, run_checkpoint)
        model = create_training_model(estimator, records, **inherited)
        settings = model.settings
        stack.enter_context(model.translate_errors())

        # Tokenize and split the data.
        cache = stack.enter_context(open_work_directory(records, settings))
        inputs = records, labels, validation_data, groups, sample_weight
        data = estimator._create_training_data(*inputs, model, cache, settings)
        data.log_summary(model.get_mark_fields())
        if estimator.patience and len(data.validation) == 0:
            logger.warning("patience has no effect, because there is no validation data")
        resolve_schedule(model, data, estimator)
        model.adapt_network_size(data)

        # Fit the features, the network and the linear model.
        dtype = choose_dtype(settings.precision, device, training=True)
        has_linear_part = getattr(settings, "lexical", False)
        with start_linear_fit(data, device) if has_linear_part else nullcontext() as get_linear_fit:
            training = model.fit_features(data, device, dtype)
            if run_checkpoint is not None:
                bind_checkpoint(run_checkpoint, estimator, model, data, training.corpus, dtype, inherited)
        logits = train_network(model, training, data, dtype, run_checkpoint, on_epoch)
        # The validation logits are already computed, so calibration and the scores see no validation label.
        if getattr(settings, "refit_statistics", False) and len(data.train) < len(data.trainable_rows):
            model.refit_sources(data, training.vocabulary)
        finalize_model(model, data, logits, get_linear_fit() if get_linear_fit else None)
    return model


def finalize_model(
    model: TextModel, data: TrainingData, logits: np.ndarray, linear: LexicalFitResult | None
) -> None:
    """Release the training state of `model`, and calibrate its ensemble on the validation `logits`."""
    for source in model.sources:
        source.release_training_state(model.network)
    model.lexical = linear and linear.model
    is_pretrained = any(source.is_pretrained for source in model.sources)
    model.calibrator, model.validation_scores = fit_calibrator(
        data, logits, linear, is_pretrained, model.settings.metric
    )


def create_training_model(estimator: Estimator, records: Sequence[Record], **overrides: Any) -> TextModel:
    """Create an unfitted model with a seed that all processes share, and warn about unused settings."""
    if estimator.text_pairs is None and contains_pairs(records):
        overrides.setdefault("text_pairs", True)
    seed = estimator.get_validated_value("random_state")
    if not isinstance(seed, int):
        seed = distributed.broadcast_value(int((seed or np.random.RandomState()).randint(2**31 - 1)))
    model = estimator._create_model(random_state=seed, **overrides)
    for warning in estimator.get_warnings(model.settings):
        logger.warning(warning)
    model.word_source.configure_tokenizer(model.tokenizer)
    return model


def _validate_fit_arguments(
    estimator: Estimator, validation_data: Any, on_epoch: Any, checkpoint: Any, resume: bool
) -> None:
    if resume and checkpoint is None:
        raise InputError("resume=True requires checkpoint, the file to resume from")
    if resume and isinstance(estimator.random_state, np.random.RandomState | None):
        raise InputError("resume=True requires the seed of the first run: set random_state to an integer")
    if on_epoch is not None and not callable(on_epoch):
        raise InputError(f"on_epoch must be a function of an epoch's metrics, not {on_epoch!r}")
    if validation_data is not None and estimator._is_set("validation_fraction"):
        logger.warning("validation_fraction has no effect, because validation data is given")


def open_work_directory(records: Sequence[Record], settings: Settings) -> AbstractContextManager[Path | None]:
    """Open the directory for memory-mapped tokens, edges and encoder outputs. None keeps them in memory."""
    if settings.cache is not None:
        return nullcontext(Path(settings.cache).expanduser())
    is_large = get_text_sizes(records).sum() >= MIN_CACHED_CHARACTERS or (
        settings.encoder and not settings.fine_tunes
    )
    return create_temporary_directory() if is_large else nullcontext()


def resolve_schedule(model: TextModel, data: TrainingData, params: Settings) -> None:
    """Set the data-dependent values of `model.settings` that the user's `params` leave open."""
    settings = model.settings
    if settings.fine_tunes:
        channels = cast(EncoderSource, model.word_source).encoder.channels
        settings.encoder_lr = settings.encoder_lr or presets.choose_fine_tuning_lr(channels)
    epochs, batch_size = model.choose_schedule(data)
    settings.epochs = settings.epochs or epochs
    settings.batch_size = settings.batch_size or batch_size
    if not data.is_exclusive and params.label_smoothing is None:
        settings.label_smoothing = 0.0  # The presets' value was tuned for mutually exclusive classes.


def train_network(
    model: TextModel,
    training: TrainingTexts,
    data: TrainingData,
    dtype: torch.dtype,
    checkpoint: Checkpoint | None,
    on_epoch: Callable[[dict[str, float]], None] | None,
) -> np.ndarray:
    """Train `model.network` on `training`, set `model.history`, and return the validation logits."""

    def make_source(corpus: TokenizedCorpus, rows: np.ndarray, folds: Any = None) -> LabeledBatchSource:
        return LabeledBatchSource(model.make_batch_source(corpus, folds), data.y[rows], data.weight[rows])

    settings = model.settings
    rows = data.validation
    validation = make_source(data.corpus.select(rows), rows) if len(rows) else None
    schedule = Schedule(**{field.name: getattr(settings, field.name) for field in fields(Schedule)})
    trainer = Trainer(
        model.network,
        data.target,
        make_source(training.corpus, data.train, training.folds),
        validation,
        replace(schedule, patience=settings.patience or None),
        dtype,
        data.seed,
        checkpoint,
        settings.deterministic,
    )
    model.history = trainer.run(settings.verbose, on_epoch)
    if validation is None:
        return np.zeros((0, len(data.target.classes)), np.float32)
    return trainer.compute_logits(validation.source).cpu().numpy()


@contextmanager
def start_linear_fit(data: TrainingData, device: torch.device) -> Iterator[Callable[[], LexicalFitResult]]:
    """Yield a function that returns the fitted linear model, or raises the error of its fit.

    A core is idle while the features are fitted and while an accelerator trains, so the fit starts now in a
    background thread, unless torch is limited to one thread. On a CPU the context waits for it on exit,
    because a busy thread would stall the network's threads at every barrier.
    """
    if device.type == "cpu" and torch.get_num_threads() == 1:
        yield partial(fit_linear_part, data)
        return
    future: Future[LexicalFitResult] = Future()

    def run_fit() -> None:
        try:
            future.set_result(fit_linear_part(data))
        except BaseException as error:
            future.set_exception(error)

    # Unlike an executor's worker, a daemon thread does not delay the exit after Ctrl-C.
    Thread(target=run_fit, name="pyg_textgnn linear fit", daemon=True).start()
    yield future.result
    if device.type == "cpu":
        future.result()
