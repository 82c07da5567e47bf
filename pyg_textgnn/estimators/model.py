"""The fitted state of an estimator: tokenizer, feature sources, network and ensemble."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from pyg_textgnn.features.base import Arrays, FeatureSource, TrainingTexts
from pyg_textgnn.features.encoder import EncoderSource
from pyg_textgnn.features.target_encoding import NUM_FOLDS
from pyg_textgnn.features.word_vectors import WordVectors
from pyg_textgnn.labels.calibration import EnsembleCalibrator
from pyg_textgnn.lexical import LexicalModel
from pyg_textgnn.settings import Settings, presets
from pyg_textgnn.text import TokenizedCorpus, Tokenizer, Vocabulary
from pyg_textgnn.utils.batching import BatchSource
from pyg_textgnn.utils.errors import InputError
from pyg_textgnn.utils.rng import isolate_rng

if TYPE_CHECKING:  # Prediction must not import the training code or jinja2.
    from pyg_textgnn.explain import AttributionAdapter
    from pyg_textgnn.training.data import TrainingData


class TextModel(ABC):
    """Everything that `fit` learns. A subclass defines the network and the format of its batches.

    Args:
        settings: Resolved settings. The model owns them, and `fit` sets the data-dependent values in place.

    Attributes:
        sources: The feature sources, in the order in which they are fitted.
        word_source: The first of them, which provides word vectors or encoder outputs.
        network: The torch module, created by `fit_features` or by loading.
        lexical: The linear component of the ensemble, if any.
        calibrator: Combines and calibrates the scores of the components.
    """

    settings_class: ClassVar[type[Settings]]
    network: Any
    calibrator: EnsembleCalibrator

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tokenizer = Tokenizer(
            settings.max_tokens,
            settings.keep,
            settings.tokenizer,
            legacy=settings.legacy_preprocessing,
            pad_empty=bool(getattr(settings, "features", None)),
            pairs="reject" if settings.text_pairs is None else "require" if settings.text_pairs else "ignore",
        )
        self.word_source = EncoderSource(settings) if settings.encoder else WordVectors(settings)
        self.sources: list[FeatureSource] = [self.word_source]
        self.lexical: LexicalModel | None = None
        self.validation_scores: dict[str, float] = {}
        self.history: list[dict[str, float]] = []
        self.metadata: dict[str, Any] = {}

    @abstractmethod
    def make_batch_source(self, corpus: TokenizedCorpus, folds: np.ndarray | None = None) -> BatchSource:
        """Return the source of the network's input batches. Only training documents have `folds`."""

    @abstractmethod
    def create_attribution_adapter(self, corpus: TokenizedCorpus) -> "AttributionAdapter":
        """Return `corpus` as one batch, in the form that the explainer takes."""

    @abstractmethod
    def get_preprocessing_state(self) -> tuple[dict[str, Any], Arrays]:
        """Return the state of the tokenizer and of `_fit_preprocessing`, as JSON and named arrays."""

    @abstractmethod
    def load_preprocessing_state(self, state: dict[str, Any], arrays: Arrays, code: Mapping) -> None:
        """Restore the result of `get_preprocessing_state`. `code` maps setting names to user code."""

    @abstractmethod
    def _fit_preprocessing(self, training: TrainingTexts) -> None:
        """Store the vocabulary, and fit whatever else batching requires."""

    @abstractmethod
    def _create_network(self, num_outputs: int, **source_kwargs: Any) -> torch.nn.Module: ...

    def configure(self, fixed_names: Collection[str]) -> None:
        """Prepare for training, and raise for invalid settings before any text is read.

        Args:
            fixed_names: The settings that the user or a checkpoint chose. The others may be adapted.
        """
        for source in self.sources:
            source.validate_settings()

    def get_mark_fields(self) -> list[str]:
        """Return the record fields that mark the span of a text that a label refers to."""
        return []

    def get_plugins(self) -> dict[str, list[Any]]:
        """Return the fitted edge types and node features, by setting name."""
        return {}

    def get_plugin_specs(self) -> dict[str, list[Any]]:
        """Return the values of `edges` and `features` that recreate the plugins of a loaded model."""
        return {}

    def fit_features(self, data: "TrainingData", device: torch.device, dtype: torch.dtype) -> TrainingTexts:
        """Fit the vocabulary and the feature sources, and create the untrained network.

        Returns:
            The training documents, with their target encoding folds.
        """
        corpus = data.corpus.select(data.train)
        vocabulary = Vocabulary.build(corpus, private_numbers=bool(self.settings.private_numbers))
        training = self._select_training_texts(data, data.train, vocabulary)
        with isolate_rng(self.settings.random_state, device):
            training = self._fit_sources(training)
            self.build_network(len(data.target.classes))
        if (bias := data.target.compute_initial_bias(data.y[data.train])) is not None:
            self.network.classify.bias.data = torch.from_numpy(bias).float()
        self.move_to_device(device, dtype)
        return training

    def refit_sources(self, data: "TrainingData", vocabulary: Vocabulary) -> None:
        """Add the validation split to the target encodings of the trained network."""
        training = self._select_training_texts(data, data.trainable_rows, vocabulary)
        for source in self.sources:
            source.refit(self._adapt_texts(source, training), self.network)

    def _select_training_texts(
        self, data: "TrainingData", rows: np.ndarray, vocabulary: Vocabulary
    ) -> TrainingTexts:
        settings = self.settings
        labels, folds = data.get_label_matrix(rows), data.assign_folds(rows, NUM_FOLDS)
        is_private = bool(settings.vectors and settings.private_numbers and not settings.legacy_preprocessing)
        return TrainingTexts(
            data.corpus.select(rows), vocabulary, labels, data.sample_weight[rows], folds, is_private
        )

    def _adapt_texts(self, source: FeatureSource, training: TrainingTexts) -> TrainingTexts:
        """Return the form of `training` whose terms `source` counts."""
        return training

    def _fit_sources(self, training: TrainingTexts) -> TrainingTexts:
        """Fit the preprocessing and the feature sources, and return `training` with the final vocabulary."""
        for source in self.sources:
            training = replace(training, vocabulary=source.build_vocabulary(training))
        self._fit_preprocessing(training)
        for source in self.sources:
            source.fit(training)
        return training

    def choose_schedule(self, data: "TrainingData") -> tuple[int, int]:
        """Return the automatic values of `epochs` and `batch_size`."""
        size = len(data.train), int(data.corpus.lengths[data.train].sum())
        fine_tunes = self.settings.fine_tunes
        epochs = presets.choose_fine_tuning_epochs(size[0]) if fine_tunes else presets.choose_epochs(*size)
        return epochs, presets.choose_batch_size(*size)

    def adapt_network_size(self, data: "TrainingData") -> None:  # noqa: B027
        """Change the preset's network size in `settings`, if `data` calls for another."""

    def build_network(self, num_outputs: int) -> None:
        """Create `network` with the constructor arguments of the fitted feature sources."""
        kwargs: dict[str, Any] = {}
        for source_kwargs in (source.network_options() for source in self.sources):
            for name in source_kwargs.keys() & {"node_channels", "num_marks"}:
                source_kwargs[name] += kwargs.get(name, 0)  # The sources' columns are concatenated.
            kwargs |= source_kwargs
        self.network = self._create_network(num_outputs, **kwargs)

    def move_to_device(self, device: torch.device, dtype: torch.dtype, precision: str | None = None) -> None:
        """Set the device and the compute dtype of the network and any encoder.

        `precision` is the setting that `dtype` was resolved from, if it has changed since `fit`.
        """
        if isinstance(self.word_source, EncoderSource):  # No other source computes on the device.
            self.word_source.set_device(device, dtype, precision or self.settings.precision)
        if self.network.classify.weight.device != device:
            self.network.to(device)

    def supports_threads(self) -> bool:
        """Return whether several threads may predict at once. Users' code need not be thread-safe."""
        return False

    def compute_part_scores(self, corpus: TokenizedCorpus, logits: np.ndarray) -> dict[str, np.ndarray]:
        """Return the scores of each ensemble component for `corpus`, given the network's `logits`."""
        return {"graph": logits} | ({"lexical": self.lexical.predict_scores(corpus)} if self.lexical else {})

    def translate_errors(self) -> AbstractContextManager:
        """Return a context manager that replaces ids in the network's errors with user-facing names."""
        return nullcontext()

    def check_finite(self, outputs: np.ndarray, corpus: TokenizedCorpus) -> None:
        """Raise :class:`InputError` for the first document whose network output has NaN or infinity."""
        for index in np.flatnonzero(~np.isfinite(outputs).all(axis=1))[:1].tolist():
            raise InputError(
                f"the network's output for row {corpus.get_row_number(index)} (counting from 0), with "
                f"{corpus.lengths[index]:,} tokens, is not finite, because ",
                *self._diagnose_overflow(),
            )

    def _diagnose_overflow(self) -> tuple[object, ...]:
        """Return the cause of a non-finite output and its fix, as arguments for :class:`InputError`."""
        if not all(parameter.isfinite().all() for parameter in self.network.parameters()):
            return ("the network's weights are not finite: load the model or train it again",)
        return (
            "a value overflowed: check the scale of its node features and edge weights, and any custom layer",
        )

    def compute_fingerprints(self, corpus: TokenizedCorpus) -> dict[str, str]:
        """Return digests of the files and code that affect training on `corpus`, which settings only name."""
        return {
            name: digest for source in self.sources for name, digest in source.compute_fingerprints().items()
        }


def __getattr__(name: str) -> Any:
    # The pickle of a fitted estimator from version 0.2.0 looks up this class before any other internal name.
    if name == "Model":
        raise InputError(
            "this estimator was pickled by pyg_textgnn 0.2.0 or earlier, whose pickles cannot be opened: "
            "unpickle it with that version, call its save(directory), and then call load(directory) here"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
