"""The task-independent part of the estimators."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.metadata_routing import UNUSED

from pyg_textgnn import ops
from pyg_textgnn.estimators.model import TextModel
from pyg_textgnn.estimators.serialization import pack_model, restore_model, save_model, unpack_model
from pyg_textgnn.settings import Settings, get_setting_specs
from pyg_textgnn.settings.spec import to_builtin
from pyg_textgnn.storage import model_directory
from pyg_textgnn.text import Record, TokenizedCorpus
from pyg_textgnn.text.records import as_records, get_text_sizes
from pyg_textgnn.utils import distributed
from pyg_textgnn.utils.batching import run_inference, split_by_node_budget, split_for_threads
from pyg_textgnn.utils.device import choose_device, choose_dtype, enable_autocast
from pyg_textgnn.utils.errors import InputError

if TYPE_CHECKING:
    from pyg_textgnn.explain import Explanations, TextExplainer
    from pyg_textgnn.training.data import TrainingData

# The number of characters that are tokenized and processed at once.
PREDICTION_CHUNK_SIZE = 2_000_000
ACCELERATOR_CHUNK_SIZE = 16_000_000
EXPLANATION_CHUNK_SIZE = 50_000
MIN_THREAD_CHARACTERS = 20_000  # Fewer do not amortize a chunk's fixed cost.

# scikit-learn treats every argument that is not named X or y as metadata.
NON_METADATA_ARGUMENTS = {"texts": UNUSED, "labels": UNUSED}

Method = TypeVar("Method", bound=Callable[..., Any])
T = TypeVar("T")
Forward = Callable[[Any], torch.Tensor]
ChunkRunner = Callable[[np.ndarray], tuple[TokenizedCorpus, np.ndarray]]


def accept_sklearn_keywords(method: Method) -> Method:
    """Make `method` accept scikit-learn's keywords `X` and `y` for `texts` and `labels`."""

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        renamed = {
            name: kwargs.pop(alias) for alias, name in (("X", "texts"), ("y", "labels")) if alias in kwargs
        }
        return method(*args, **renamed, **kwargs)

    return cast(Method, wrapper)


class TextEstimator(Settings, BaseEstimator):
    """The base class of all estimators: training, saving, loading, embedding and explaining.

    A concrete estimator combines a task, such as :class:`TextClassifier`, with a settings class, and sets
    `kind` (its name in a model directory) and `model_class`. `task` is `"classification"`, `"regression"`
    or `"spans"`.
    """

    registry: ClassVar[dict[str, type["TextEstimator"]]] = {}
    task: ClassVar[str]
    kind: ClassVar[str]
    model_class: ClassVar[type[TextModel]]

    __metadata_request__fit: ClassVar = NON_METADATA_ARGUMENTS | {"groups": True, "on_epoch": UNUSED}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "kind" in vars(cls) and cls.registry.setdefault(cls.kind, cls) is cls:
            lines = (f"    {name}: {spec.help}\n" for name, spec in get_setting_specs(cls).items())
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n\nArgs:\n{''.join(lines)}"

    @accept_sklearn_keywords
    def fit(
        self,
        texts: Iterable[Record],
        labels: Any,
        validation_data: tuple[Iterable[Record], Any] | None = None,
        groups: Iterable[Any] | None = None,
        *,
        sample_weight: Any = None,
        on_epoch: Callable[[dict[str, float]], None] | None = None,
        checkpoint: str | Path | None = None,
        resume: bool = False,
    ) -> Self:
        """Train a new model. If training fails, the estimator is unchanged.

        Args:
            texts: Strings, or mappings with `"text"` and further fields for edge types and node features.
                Also accepted as `X`.
            labels: One label per text. For multilabel data, a list of labels per text or a 0/1 matrix.
                For regression, numbers of shape `(num_texts,)` or `(num_texts, num_targets)`.
                Also accepted as `y`.
            validation_data: `(texts, labels)` for early stopping and calibration, never used for training.
                By default, a stratified `validation_fraction` of the data is held out.
            groups: A group id per text. Texts of one group stay on the same side of every split.
            sample_weight: A non-negative weight per text. A text with weight 0 is excluded.
            on_epoch: Called after each epoch with the new entry of `history_`.
            checkpoint: A file to which the training state is written periodically.
            resume: Whether to continue from `checkpoint`, if it exists.

        Returns:
            The fitted estimator.

        Raises:
            InputError: If the data or a setting is invalid, or `checkpoint` belongs to a different run.
        """
        # Imported here so that a process that only predicts never loads the training code.
        from pyg_textgnn.estimators.fitting import fit_model

        inputs = texts, labels, validation_data, groups, sample_weight
        self.model_ = fit_model(self, *inputs, on_epoch, checkpoint, resume)
        return self

    def check_settings(self) -> dict[str, Any]:
        """Run every check that requires no data.

        Returns:
            All settings by name, with the preset's values filled in.

        Raises:
            InputError: If a setting is invalid, or conflicts with another.
        """
        return vars(self._create_model(random_state=to_builtin(self.random_state)).settings)

    @property
    def target_(self) -> Any:
        """The :class:`Target`: the label encoding, loss and decision rule."""
        return self._get_model().calibrator.target

    @property
    def network_(self) -> Any:
        """The trained `torch.nn.Module`."""
        return self._get_model().network

    @property
    def settings_(self) -> dict[str, Any]:
        """The settings of the fitted model, with preset and automatic values resolved."""
        return dict(vars(self._get_model().settings))

    @property
    def history_(self) -> list[dict[str, float]]:
        """The training and validation metrics of each epoch."""
        return self._get_model().history

    @property
    def validation_scores_(self) -> dict[str, float]:
        """Validation scores of the network (`"graph"`), linear model (`"lexical"`) and ensemble (`"whole"`).

        The score is accuracy, micro-F1 for multilabel data, or R² for regression. The result is empty without
        validation data.
        """
        return self._get_model().validation_scores

    @property
    def metadata_(self) -> dict[str, Any]:
        """User-defined JSON data that is saved with the model."""
        return self._get_model().metadata

    @metadata_.setter
    def metadata_(self, metadata: dict[str, Any]) -> None:
        self._get_model().metadata = metadata

    def part_scores(self, texts: Iterable[Record]) -> dict[str, np.ndarray]:
        """Compute the uncalibrated scores of each ensemble component.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            Arrays of shape `(num_texts, num_classes)`: `"graph"` for the network and, if the model has a
            linear component, `"lexical"`.

        Raises:
            InputError: If a text is invalid, or the network's output for it is not finite.
        """
        model = self._get_model()
        empty = np.zeros((0, len(self.target_.classes)), np.float32)
        chunks = self._map_chunks(model.network, texts, model.compute_part_scores)
        return {
            name: np.concatenate([empty, *(scores[name] for scores in chunks)])
            for name in model.calibrator.weights
        }

    def embed(self, texts: Iterable[Record]) -> np.ndarray:
        """Compute document embeddings, the input of the network's output layer.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            An array of shape `(num_texts, embedding_size)`.
        """
        empty = np.zeros((0, self.network_.classify.in_features), np.float32)
        return np.concatenate([empty, *self._map_chunks(self.network_.encode, texts, lambda _, rows: rows)])

    def explain(self, texts: Iterable[Record], label: Any = None) -> "Explanations":
        """Attribute the log-odds of a label, or a predicted score, to the tokens of each text.

        Args:
            texts: The documents, as for `fit`.
            label: The label to explain. By default, each text's most probable label. For regression, the
                name or index of a target, by default the first.

        Returns:
            One explanation per text.

        Raises:
            InputError: If the model has no such `label`.
        """
        explainer = self._create_explainer()
        class_index = None if label is None else self.target_.get_output_index(to_builtin(label))
        return explainer.explain(self._iter_explained_chunks(self._read_records(texts)), class_index)

    def trace(self, texts: Iterable[Record]) -> str:
        """Describe the shapes and value ranges of each stage of prediction, for debugging.

        Args:
            texts: A few documents, as for `fit`.

        Returns:
            A multi-line report.
        """
        return self._create_explainer().trace(self._iter_tokenized_chunks(texts))

    def save(self, folder: str | Path) -> None:
        """Write the model as JSON and safetensors files. An existing model is replaced atomically.

        Args:
            folder: A new directory, an empty one, or one that contains a model.

        Raises:
            InputError: If `folder` contains other files and no model, or the model cannot be serialized.
        """
        model = self._get_model()
        if distributed.get_rank() == 0:
            params = self.to_json()
            if isinstance(self.random_state, np.random.RandomState):
                params["random_state"] = model.settings.random_state
            save_model(model, folder, self.kind, params)

    @classmethod
    def load(cls, folder: str | Path, *, device: str = "auto", **code: Any) -> Self:
        """Load a saved model. Nothing is unpickled, and no code named in the directory is imported.

        Args:
            folder: A directory that `save` wrote.
            device: The device for prediction.
            **code: The custom code that the model was trained with: `tokenizer`, `conv`, `readout`, and
                unregistered `edges` or `features`.

        Returns:
            The fitted estimator. Called on a base class, `load` returns the class that was saved.

        Raises:
            InputError: If the directory is corrupt, has a newer format, or requires code that is not passed.
        """

        def restore_estimator(stored: model_directory.StoredModel) -> Any:
            saved_class = cls.registry.get(stored.description["model"])
            if saved_class is None:
                raise InputError(f"{folder} holds a model type that this pyg_textgnn lacks: upgrade it")
            estimator_class = saved_class if issubclass(saved_class, cls) else cls
            if estimator_class is not saved_class and not issubclass(cls, saved_class):
                name = saved_class.__name__
                raise InputError(f"{folder} holds a {name}: open it with {name}.load")
            model, params = restore_model(stored, estimator_class.model_class, code)
            estimator: Any = estimator_class()  # A subclass's constructor may not accept every setting.
            vars(estimator).update(params, device=device, model_=model)
            return estimator

        return model_directory.load_model(folder, restore_estimator)

    def _create_model(self, **overrides: Any) -> TextModel:
        """Validate and resolve the settings, and return an unfitted model. `overrides` take precedence."""
        fixed = self.get_explicit_values() | overrides
        self.validate_combinations()
        settings = self.model_class.settings_class()
        vars(settings).update(self.get_preset_values() | fixed)
        choose_device(settings.device)
        model = self.model_class(settings)
        model.configure(fixed.keys())
        return model

    def _create_training_data(
        self,
        texts: Iterable[Record],
        labels: Any,
        validation_data: Any,
        groups: Iterable[Any] | None,
        sample_weight: Any,
        model: TextModel,
        cache: Path | None,
        settings: Settings,
    ) -> "TrainingData":
        """Tokenize, encode and split the arguments of `fit`."""
        from pyg_textgnn.training.data import TrainingData
        from pyg_textgnn.training.regression import RegressionData

        data_class = RegressionData if self.task == "regression" else TrainingData
        inputs = texts, labels, validation_data, groups, sample_weight
        return data_class(*inputs, model.tokenizer, cache, settings)

    def _get_model(self) -> TextModel:
        if not hasattr(self, "model_"):
            raise NotFittedError(f"this {type(self).__name__} is not fitted: call fit, or load a saved model")
        return self.model_

    def _prepare_inference(self) -> tuple[torch.device, torch.dtype]:
        """Apply the current `device` and `precision`, which may have changed since `fit`."""
        model = self._get_model()
        if self.precision != model.settings.precision:
            self.get_validated_value("precision")
        device = choose_device(self.device)
        dtype = choose_dtype(self.precision, device, training=False)
        model.move_to_device(device, dtype, self.precision)
        if model.network.training:
            model.network.eval()
        return device, dtype

    def _read_records(self, texts: Iterable[Record]) -> Sequence[Record]:
        return as_records(texts)

    def _tokenize_rows(self, records: Sequence[Record], rows: np.ndarray) -> TokenizedCorpus:
        return self.model_.tokenizer.encode([records[row] for row in rows.tolist()], first_row=rows[0])

    def _split_rows(self, sizes: np.ndarray, size: int = 0) -> list[np.ndarray]:
        """Split rows with these character counts into chunks of about `size`, to bound memory use."""
        if not size:
            # An encoder's outputs for a whole chunk are kept in host memory, which limits the chunk size.
            is_large = choose_device(self.device).type != "cpu" and not self.model_.settings.encoder
            size = ACCELERATOR_CHUNK_SIZE if is_large else PREDICTION_CHUNK_SIZE
        return split_by_node_budget(np.arange(len(sizes)), sizes + 100, size)

    def _iter_tokenized_chunks(self, texts: Iterable[Record]) -> Iterator[TokenizedCorpus]:
        records = self._read_records(texts)
        return (self._tokenize_rows(records, rows) for rows in self._split_rows(get_text_sizes(records)))

    def _make_chunk_runner(self, forward: Forward, records: Sequence[Record]) -> ChunkRunner:
        """Return a function of row indices. It gives their tokens, and the finite result of `forward`."""
        model = self.model_
        device, dtype = self._prepare_inference()

        def run_chunk(rows: np.ndarray) -> tuple[TokenizedCorpus, np.ndarray]:
            corpus = self._tokenize_rows(records, rows)
            with model.translate_errors(), enable_autocast(dtype, device):
                batches = model.make_batch_source(corpus)
                outputs = run_inference(forward, batches, np.arange(len(batches.sizes)), device).cpu().numpy()
            model.check_finite(outputs, corpus)
            return corpus, outputs

        return run_chunk

    def _map_chunks(
        self, forward: Forward, texts: Iterable[Record], collect: Callable[[TokenizedCorpus, np.ndarray], T]
    ) -> list[T]:
        """Return `collect` of the tokens and the network's outputs, for each chunk of `texts`.

        On a CPU, threads take whole chunks if they can, so that tokenization and `collect` are parallel too.
        """
        records = self._read_records(texts)
        run_chunk = self._make_chunk_runner(forward, records)
        sizes = get_text_sizes(records)
        thread_count = ops.get_thread_count()
        longest = sizes.max(initial=MIN_THREAD_CHARACTERS // 8)
        is_divisible = 8 * longest <= min(sizes.sum() / thread_count, PREDICTION_CHUNK_SIZE)
        if thread_count == 1 or not (is_divisible and self.model_.supports_threads()):
            return [collect(*run_chunk(rows)) for rows in self._split_rows(sizes)]
        chunks = split_for_threads(sizes + 100, PREDICTION_CHUNK_SIZE, thread_count)
        results = {}
        ops.run_in_parallel(lambda rows: results.update({rows[0]: collect(*run_chunk(rows))}), chunks)
        return [results[rows[0]] for rows in chunks]

    def _iter_explained_chunks(self, records: Sequence[Record]) -> Iterator[TokenizedCorpus]:
        # Running the network first raises for a non-finite output, which has no explanation.
        run_chunk = self._make_chunk_runner(self.network_, records)
        for rows in self._split_rows(get_text_sizes(records), EXPLANATION_CHUNK_SIZE):
            yield run_chunk(rows)[0]

    def _create_explainer(self) -> "TextExplainer":
        from pyg_textgnn.explain import TextExplainer  # Imported here because it loads jinja2.

        device, dtype = self._prepare_inference()
        model = self.model_
        return TextExplainer(
            model.create_attribution_adapter,
            model.lexical,
            model.calibrator,
            self.target_.classes,
            device,
            dtype,
        )

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "model_" in state:
            state["model_"] = pack_model(self.model_, self.kind)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(state.get("model_"), dict):
            self.model_ = unpack_model(state["model_"], self.model_class)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags
