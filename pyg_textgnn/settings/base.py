"""The settings that all estimators have."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyg_textgnn.settings import presets
from pyg_textgnn.settings.constraints import (
    BOOLEAN,
    CALLABLE,
    CLASS_WEIGHT,
    COUNT,
    DEVICE,
    FRACTION,
    LENGTH,
    NAME,
    NON_NEGATIVE,
    POSITIVE,
    RANDOM_STATE,
    require_choice,
    require_integer,
    require_path,
)
from pyg_textgnn.settings.spec import define_setting, get_setting_specs, to_builtin, to_json_value
from pyg_textgnn.utils.errors import InputError, Option


@dataclass(eq=False, repr=False)
class Settings:
    """The settings of every estimator. An estimator stores them unchanged, and `fit` resolves a copy."""

    # Input
    tokenizer: Callable[[str], list[str]] | None = define_setting(
        CALLABLE, "A function that splits a text into tokens, instead of the built-in tokenizer."
    )
    max_tokens: int | None = define_setting(LENGTH, "Truncate each document to this many tokens.")
    max_pieces: int | None = define_setting(LENGTH, "Truncate each document to this many encoder subwords.")
    keep: str = define_setting(
        require_choice("head", "tail"), "The end of a document that truncation keeps.", "head"
    )
    text_pairs: bool | None = define_setting(
        BOOLEAN,
        "Read the field text_pair as a second text. By default, it is read if a training record has it.",
        legacy_default=False,
    )
    private_numbers: bool | None = define_setting(
        BOOLEAN,
        "Drop tokens with digits, and PMI word pairs, that occur in only one document.",
        legacy_default=False,
    )

    # Word embeddings
    vectors: str | Path | None = define_setting(
        require_path("FILE|NAME"),
        "Pretrained word vectors: a GloVe or word2vec file, or a Hugging Face model's embedding table.",
    )
    encoder: str | Path | None = define_setting(
        require_path("NAME"), "A Hugging Face encoder whose contextual embeddings are the token features."
    )
    encoder_revision: str | None = define_setting(
        NAME, "The Hugging Face revision (branch, tag or commit hash) of the encoder or word vectors."
    )
    encoder_layers: int | None = define_setting(
        require_integer(1, 1000), "The number of encoder layers to run, counted from the input."
    )
    freeze_embeddings: bool | None = define_setting(
        BOOLEAN, "Do not train the word vectors or the encoder. Disable this to fine-tune them."
    )
    vector_context: str | None = define_setting(
        require_choice("neighbours", "documents"),
        "What word vectors computed from the training texts count: nearby words, or whole documents.",
        legacy_default="documents",
    )
    fill_vectors: bool | None = define_setting(
        BOOLEAN,
        "Estimate vectors for frequent training words that the frozen pretrained vectors lack.",
        legacy_default=False,
    )

    # Network size and regularization
    hidden_channels: int | None = define_setting(
        require_integer(1, 4096), "The hidden size of the node states, or of each GRU in HAN."
    )
    dropout: float | None = define_setting(FRACTION, "The dropout rate of the document embedding.")
    input_dropout: float | None = define_setting(FRACTION, "The dropout rate of the word embeddings.")

    # Optimization
    epochs: int | None = define_setting(COUNT, "The maximum number of training epochs.")
    batch_size: int | None = define_setting(COUNT, "The number of documents per optimizer step.")
    optimizer: str | None = define_setting(
        require_choice("adam", "muon"),
        "adam is AdamW. muon is Muon for hidden weight matrices of at least 32 x 32, and AdamW for the rest.",
    )
    lr: float | None = define_setting(POSITIVE, "The peak learning rate.")
    encoder_lr: float | None = define_setting(POSITIVE, "The peak learning rate of a fine-tuned encoder.")
    warmup: float | None = define_setting(FRACTION, "The fraction of steps used for learning rate warmup.")
    weight_decay: float | None = define_setting(NON_NEGATIVE, "Decoupled weight decay, as in AdamW.")
    label_smoothing: float | None = define_setting(FRACTION, "The label smoothing factor of the loss.")
    patience: int | None = define_setting(
        require_integer(0, 10**6),
        "Stop after this many epochs without a better validation score, and restore the best epoch. "
        "0 disables early stopping.",
    )

    # Labels and validation
    class_weight: str | Mapping[Any, float] | None = define_setting(
        CLASS_WEIGHT, "Class weights in the loss: balanced (inverse class frequency), or one per class name."
    )
    metric: str | None = define_setting(
        require_choice("accuracy", "micro_f1", "macro_f1", "balanced_accuracy"),
        "The validation metric that the decision rule is tuned for. Probabilities are not affected.",
    )
    keep_labels: bool = define_setting(
        BOOLEAN,
        "Train on the labels as they are: do not merge spellings such as Positive and positive, and do not "
        "reject labels that look like ids, measurements or joined tags.",
        False,
        runtime_only=True,
    )
    validation_fraction: float = define_setting(
        FRACTION, "The fraction of documents held out for validation, unless validation data is passed.", 0.1
    )
    near_copies: bool | None = define_setting(
        BOOLEAN,
        "Keep near-duplicate texts, like exact duplicates, on the same side of every data split.",
        legacy_default=False,
    )

    # Runtime
    device: str = define_setting(
        DEVICE,
        "The torch device: cpu, cuda, cuda:N, mps or xpu. auto selects CUDA if it is available.",
        "auto",
        runtime_only=True,
    )
    precision: str = define_setting(
        require_choice("auto", "fp32", "bf16"),
        "The floating-point type. auto trains in bf16 where the hardware supports it, and predicts in fp32. "
        "On a processor with only AVX2, auto runs a frozen encoder's products in int16.",
        "auto",
    )
    random_state: Any = define_setting(
        RANDOM_STATE,
        "The random seed. In Python, each fit draws a new seed if this is None or a NumPy RandomState.",
        0,
        flag="--seed",
    )
    deterministic: bool = define_setting(
        BOOLEAN,
        "Use only deterministic algorithms. On a GPU, only this makes runs and resumed runs bit-identical.",
        False,
    )
    cache: str | Path | None = define_setting(
        require_path("DIRECTORY"),
        "A directory that caches tokens, edges and encoder outputs for later fits.",
        runtime_only=True,
    )
    verbose: bool | None = define_setting(
        BOOLEAN,
        "Show a progress bar. By default, only on a terminal.",
        runtime_only=True,
        flag="--verbose/--quiet",
    )

    # Not a setting: True only while resuming a checkpoint of a release up to 0.2.0, whose tokenization, label
    # handling and feature encoding must be reproduced. A saved model stores their effects in its own state.
    legacy_preprocessing = False

    @property
    def fine_tunes(self) -> bool:
        """Whether an encoder is trained with the network."""
        return self.encoder is not None and self.freeze_embeddings is not None and not self.freeze_embeddings

    def get_validated_value(self, name: str) -> Any:
        """Return the value of the setting `name`, or raise :class:`InputError` if it is invalid."""
        value = to_builtin(getattr(self, name))
        if value is not None:
            get_setting_specs(type(self))[name].constraint.validate(value, Option(name))
        return value

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the validated settings that are not None."""
        values = {name: self.get_validated_value(name) for name in get_setting_specs(type(self))}
        return {name: value for name, value in values.items() if value is not None}

    def get_preset_values(self) -> dict[str, Any]:
        """Return the values for settings that are None. A value of None is chosen from the data later."""
        if self.encoder is None:
            return {}
        # Fine-tuning is opt-in, also under a preset that trains its word vectors.
        return presets.FINE_TUNING if self.fine_tunes else {"freeze_embeddings": True}

    def validate_combinations(self) -> None:
        """Raise :class:`InputError` if explicit settings conflict."""
        encoder = Option("encoder")
        if self.encoder is not None:
            self._reject("vectors", " and ", encoder, " both provide word embeddings: set only one")
        else:
            self._reject("max_pieces", " requires ", encoder, ": without one, set ", Option("max_tokens"))
            self._reject("encoder_layers", " requires ", encoder)
            if self.vectors is None:
                self._reject("encoder_revision", " requires ", encoder, " or ", Option("vectors"))
        if not self.fine_tunes:
            self._reject("encoder_lr", " requires ", encoder, " and ", Option("freeze_embeddings", False))

    def find_unused_settings(self) -> Iterator[tuple[str, str]]:
        """Yield `(name, reason)` for each setting that these resolved settings make ineffective."""
        if self.max_tokens is None and self.max_pieces is None:
            yield "keep", "documents are not truncated"
        has_frozen_vectors = self.freeze_embeddings and self.encoder is None
        if not (has_frozen_vectors and self.vectors):
            yield "fill_vectors", "no frozen pretrained vectors are used"
        if not has_frozen_vectors or (self.vectors and not self.fill_vectors):
            yield "vector_context", "no frozen vectors are computed from the training texts"

    def get_warnings(self, resolved: "Settings") -> Iterator[str]:
        """Yield a warning for each explicit setting that has no effect in the `resolved` settings."""
        for name, reason in dict(resolved.find_unused_settings()).items():
            if self._is_set(name):
                yield f"{name} has no effect, because {reason}"

    def to_json(self) -> dict[str, Any]:
        """Return the settings that are saved with a model, as JSON types."""
        specs = get_setting_specs(type(self))
        return {name: to_json_value(getattr(self, name)) for name in specs if not specs[name].runtime_only}

    def _is_set(self, name: str) -> bool:
        return getattr(self, name) not in (None, [], (), {}, get_setting_specs(type(self))[name].default)

    def _reject(self, name: str, *message: str | Option) -> None:
        if self._is_set(name):
            raise InputError(Option(name), *message)
