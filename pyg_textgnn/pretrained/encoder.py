"""Contextual token states from a frozen or fine-tuned Hugging Face encoder, for texts of any length."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor
from tqdm.auto import tqdm

from pyg_textgnn.ops import Int16Linear
from pyg_textgnn.pretrained.fast_transformer import FastTransformerMode
from pyg_textgnn.pretrained.loading import LayerCount, PretrainedModel
from pyg_textgnn.pretrained.subwords import (
    SubwordWindow,
    batch_by_length,
    find_subword_spans,
    make_subword_windows,
)
from pyg_textgnn.text import Document, TokenizedCorpus
from pyg_textgnn.utils.cache import ensure_cache_directory
from pyg_textgnn.utils.device import move_to_device
from pyg_textgnn.utils.errors import InputError
from pyg_textgnn.utils.hashing import compute_fingerprint

_MAX_WINDOW_SIZE = 512  # Some encoders accept more, but the cost per subword grows with the window.
_STATE_FILE = "states.json"  # Saved next to the files of transformers.
_REFERENCE_TEXT = (
    "The council met on Tuesday and voted 7 to 2 for the new bridge, although nobody could say who would pay "
    "for it. I didn't expect much from this film, but it was wonderful! Patients given the drug recovered "
    "sooner (median, 11 days). Why does my printer stop working after every update? Shares fell sharply as "
    "oil prices rose, and the team lost its last game of the season."
)


class Encoder(PretrainedModel):
    """Computes each token's state as the mean state of the subwords that overlap it in the original text.

    A subword's state is the mean of the last third of the layers (at most four), or the last loaded layer if
    `layers` truncates the model. Fixed constants standardize it to about unit variance. A token without a
    subword gets zeros.

    Args:
        name: A model name on the hub, or a local directory. Remote code is never executed.
        device: The device on which `compute_states` runs.
        dtype: `torch.bfloat16` enables autocast in `compute_states`. The weights stay float32.
        revision: The hub branch, tag or commit hash.
        layers: How many layers to run. See `PretrainedModel`.
        legacy: Reproduce earlier releases, which ignore a sentence-transformers maximum length, do not
            escape special tokens in a text, and never use int16.

    Attributes:
        channels: The size of a state.
        allows_int16: Whether `compute_states` may use :class:`Int16Linear` where that is faster than fp32.
        window_size: The maximum number of subwords per forward pass, excluding special tokens.
        special_count: The number of special tokens that are added to each window.
        separator: The ids of the special tokens between the two texts of a pair.
        special_ids: The ids of all these tokens, and the padding id.

    Raises:
        InputError: If `name` is not a text encoder, or its tokenizer has more tokens than its embedding.
    """

    _mean: Tensor
    _scale: Tensor
    allows_int16 = False

    def __init__(
        self,
        name: str | Path,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        revision: str | None = None,
        layers: LayerCount = None,
        legacy: bool = False,
    ) -> None:
        super().__init__(name, revision, layers)
        self.device = torch.device(device)
        self.dtype = dtype
        self._int16_linear = Int16Linear()
        self._supports_int16 = not legacy
        row_count = getattr(self.model.config, "vocab_size", None) or 2**31
        self.subword_tokenizer.escapes_special_tokens = not legacy
        if not legacy:
            self.subword_tokenizer.validate_size(row_count, name)
            self.apply_trained_length()

        template = self.tokenizer("a", return_special_tokens_mask=True)
        text_positions = np.flatnonzero(np.logical_not(template["special_tokens_mask"]))
        self._prefix = template["input_ids"][: text_positions[0]]
        self._suffix = template["input_ids"][text_positions[-1] + 1 :]
        pair = self.tokenizer("a", "a", return_special_tokens_mask=True)
        is_special = np.array(pair["special_tokens_mask"], bool)
        first, *_, last = np.flatnonzero(~is_special)
        self.separator = np.array(pair["input_ids"])[first:last][is_special[first:last]].tolist()
        has_type_embedding = getattr(self.model.config, "type_vocab_size", 0) > 1
        self._has_token_types = has_type_embedding and self.separator and any(pair.get("token_type_ids", ()))
        padding_id = self.tokenizer.pad_token_id or 0
        self._padding_id = padding_id if padding_id < row_count else 0
        self.special_ids = [*self._prefix, *self.separator, *self._suffix, self._padding_id]
        self.special_count = len(self._prefix) + len(self._suffix)
        self.window_size = min(_MAX_WINDOW_SIZE, self.get_max_length()) - self.special_count
        # None averages the last third, because a model's final layer is specialized to its pretraining task.
        self._averaged_layers = 1 if self.is_truncated else None
        try:
            self._fit_standardization()
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise InputError(
                f"{name} is a {type(self.model).__name__}, which does not compute a state per subword from "
                f"text alone ({error}): pass a text encoder, such as BERT"
            ) from error
        self.channels = len(self._mean)

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        """Load the encoder that `save` wrote to `directory`, with the same window size and constants."""
        encoder = cls(directory, legacy=True)
        if Path(directory, _STATE_FILE).exists():
            state = json.loads(Path(directory, _STATE_FILE).read_bytes())
            encoder.window_size = state["window_size"]
            encoder._averaged_layers = state.get("averaged_layers")
            encoder.subword_tokenizer.escapes_special_tokens = state.get("escapes_special_tokens", False)
            encoder._supports_int16 = state.get("supports_int16", False)
            encoder._mean = torch.tensor(state["centre"])
            encoder._scale = torch.tensor(state["scale"])
            return encoder
        # Format version 1 had no state file, and reserved two positions in every encoder.
        positions = getattr(encoder.model.config, "max_position_embeddings", np.inf) - 2
        max_length = min(_MAX_WINDOW_SIZE, encoder.tokenizer.model_max_length, positions)
        encoder.window_size = int(max_length) - encoder.special_count
        encoder._fit_standardization()
        if positions < 0:  # It encoded each document in one XLNet window.
            encoder.window_size = 2**31
        return encoder

    def save(self, directory: str | Path) -> None:
        """Write the encoder to `directory`, which `transformers` can also load."""
        super().save(directory)
        state = {
            "window_size": self.window_size,
            "averaged_layers": self._averaged_layers,
            "escapes_special_tokens": self.subword_tokenizer.escapes_special_tokens,
            "supports_int16": self._supports_int16,
            "centre": self._mean.tolist(),
            "scale": self._scale.tolist(),
        }
        Path(directory, _STATE_FILE).write_text(json.dumps(state), encoding="ascii")

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of the weights, configuration and tokenizer, independent of their location."""
        config = self.full_model.config.to_dict()
        for key in ("_name_or_path", "architectures"):  # Saving changes these.
            config.pop(key, None)
        digest = xxhash.xxh3_128(
            json.dumps([config, self.subword_tokenizer.definition], default=str).encode()
        )
        for weight in self.full_model.parameters():
            digest.update(weight.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    @property
    def tokenizer_key(self) -> tuple[str, bool]:
        """The part of a cache key that determines the subwords."""
        return self.subword_tokenizer.definition, self.subword_tokenizer.escapes_special_tokens

    @property
    def _uses_int16(self) -> bool:
        return self.allows_int16 and self._supports_int16 and Int16Linear.is_faster(self.device, self.dtype)

    def compute_states(self, corpus: TokenizedCorpus, cache: str | Path | None = None) -> np.ndarray:
        """Encode the documents of `corpus` without gradients.

        Args:
            corpus: A corpus, or a view whose documents do not overlap.
            cache: A directory in which the states are stored, memory-mapped and reused.

        Returns:
            Float16 states of shape `[len(corpus.word_ids), channels]`. Rows outside a view are zero.
        """
        shape = (len(corpus.word_ids), self.channels)
        if cache is None or not corpus.lengths.any():
            return self._fill(np.zeros(shape, np.float16), corpus)

        def write_states(directory: Path) -> None:
            self._fill(
                np.lib.format.open_memmap(directory / "states.npy", "w+", np.float16, shape), corpus
            ).flush()

        precision = "int16" if self._uses_int16 else str(self.dtype)
        options = self.window_size, self._averaged_layers, self.tokenizer_key, precision
        directory = (
            Path(cache).expanduser()
            / f"states-{compute_fingerprint(self.fingerprint, options, corpus.fingerprint)}"
        )
        return np.load(ensure_cache_directory(directory, write_states) / "states.npy", mmap_mode="r")

    def tokenize_documents(self, documents: Iterable[Document]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each document's subword ids and the `find_subword_spans` of its tokens.

        The texts of a pair are tokenized separately, and joined by `separator`.
        """
        texts = []
        offsets = []
        side_counts = []
        for document in documents:  # Text that truncation removed is excluded.
            is_pair = 0 < document.pair_start < len(document)
            side_counts.append(1 + is_pair)
            for side in np.split(document.offsets, [document.pair_start] * is_pair):
                start = side.min(initial=len(document.text))
                texts.append(document.text[start : side.max(initial=0)])
                offsets.append(side - start)
        sides = zip(self.subword_tokenizer.encode_texts(texts), offsets, strict=True)
        for side_count in side_counts:
            ids: list[int] = []
            spans = []
            for index, (subwords, token_offsets) in enumerate(islice(sides, side_count)):
                ids += self.separator * index
                spans.append(find_subword_spans(subwords, token_offsets) + np.array([len(ids), 0]))
                ids += subwords.ids
            yield np.array(ids, np.int64), np.concatenate(spans)

    def batch_windows(
        self, windows: Iterable[SubwordWindow], max_subwords: int = 16384
    ) -> list[list[SubwordWindow]]:
        """Batch `windows` for the model's device. Padding dominates on a CPU, and call overhead on a GPU."""
        if self.model.device.type == "cpu":
            return batch_by_length(windows, min(max_subwords, 1024), max_padding=64)
        return batch_by_length(windows, max_subwords, max_padding=2048)

    def encode_sequences(self, sequences: Sequence[np.ndarray]) -> Tensor:
        """Encode sequences of subword ids without special tokens, as one padded batch.

        Returns:
            Float32 states of shape `[num_sequences, length, channels]`. Index 0 is the first subword.
        """
        self._mean = move_to_device(self._mean, self.model.device)
        self._scale = move_to_device(self._scale, self.model.device)
        return (self._compute_hidden_states(sequences) - self._mean) * self._scale

    def _compute_hidden_states(self, sequences: Sequence[np.ndarray]) -> Tensor:
        lengths = np.array(list(map(len, sequences))) + self.special_count
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self._padding_id, np.int64)
        ids[mask] = np.concatenate([part for row in sequences for part in (self._prefix, row, self._suffix)])
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self._has_token_types:
            is_separator = (ids == self.separator[-1]) & mask
            is_second = (is_separator.cumsum(axis=1) > is_separator) & mask
            if is_second.any():
                inputs["token_type_ids"] = is_second
        tensors = move_to_device(np.stack(list(inputs.values())), self.model.device)
        with FastTransformerMode(self._int16_linear if self._uses_int16 else None):
            output = self.model(**dict(zip(inputs, tensors, strict=True)), output_hidden_states=True)
        count = self._averaged_layers or min(4, max(1, len(output.hidden_states) // 3))
        states = torch.stack(output.hidden_states[-count:]).float()
        return F.layer_norm(states, states.shape[-1:]).mean(0)[:, len(self._prefix) :]

    def _fit_standardization(self) -> None:
        """Estimate the channel statistics. Dropout on the few outlier channels would dominate the others."""
        ids = self.subword_tokenizer.encode_texts([_REFERENCE_TEXT])[0].ids[: self.window_size]
        with torch.autocast("cpu", enabled=False):
            states = self._compute_hidden_states([np.array(ids)])[0, : len(ids)]
        self._mean = states.mean(0)
        std = states.std(0)
        self._scale = 1 / std.clamp(min=std.median())

    @torch.no_grad()
    def _fill(self, out: Any, corpus: TokenizedCorpus) -> Any:
        """Add the state of each token of `corpus` to its row of the array `out`, and return `out`."""
        corpus = corpus.select(corpus.lengths > 0)
        if (np.sort(corpus.starts)[1:] < np.sort(corpus.starts + corpus.lengths)[:-1]).any():
            raise InputError(
                "These documents share tokens: encode the corpus before resampling or windowing it."
            )
        self.model.to(self.device)
        options = {"desc": "Encoding", "unit": " tokens", "unit_scale": True, "delay": 2, "disable": None}
        with tqdm(total=int(corpus.lengths.sum()), **options) as progress:
            for chunk in corpus.iter_chunks(1 << 18):  # Windows are sorted by length within a chunk.
                for windows in self.batch_windows(self._make_windows(chunk)):
                    tokens, values = gather_weighted_states(self._encode_windows(windows), windows)
                    rows, index = tokens.unique(return_inverse=True)
                    out[rows.numpy()] += (
                        torch.zeros(len(rows), self.channels).index_add_(0, index, values).numpy()
                    )
                    progress.update(min(len(rows), progress.total - progress.n))
            progress.update(progress.total - progress.n)
        return out

    def _encode_windows(self, windows: list[SubwordWindow]) -> Tensor:
        """Return the states on the host. Equal windows, as of one text with different marks, run once."""
        sequences = {window.ids.tobytes(): window.ids for window in windows}
        rows = {key: row for row, key in enumerate(sequences)}
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            states = self.encode_sequences(list(sequences.values()))
        return states.cpu()[[rows[window.ids.tobytes()] for window in windows]]

    def _make_windows(self, corpus: TokenizedCorpus) -> Iterator[SubwordWindow]:
        subwords = self.tokenize_documents(map(corpus.get_document, range(len(corpus))))
        for (ids, spans), first_token in zip(subwords, corpus.starts, strict=True):
            yield from make_subword_windows(ids, spans, first_token, self.window_size, self.window_size // 4)

    def __reduce__(self) -> tuple[Any, ...]:
        # After a forward pass, a transformers model has hooks that cannot be pickled.
        with TemporaryDirectory() as directory:
            self.save(directory)
            files = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
        return _load_from_bytes, (files,), {"dtype": self.dtype, "allows_int16": self.allows_int16}

    def __repr__(self) -> str:
        return f"Encoder({type(self.model).__name__}, channels={self.channels})"


def gather_weighted_states(states: Tensor, windows: list[SubwordWindow]) -> tuple[Tensor, Tensor]:
    """Return token indices and weighted subword states, whose sum per index is that token's mean state.

    Args:
        states: The encoder output, of shape `[num_windows, length, channels]`.
        windows: The window of each row of `states`.
    """
    positions = np.concatenate(
        [row * states.size(1) + window.positions for row, window in enumerate(windows)]
    )
    weights = move_to_device(np.concatenate([window.weights for window in windows]), states.device)
    tokens = move_to_device(np.concatenate([window.tokens for window in windows]), states.device)
    values = states.flatten(0, 1).index_select(0, move_to_device(positions, states.device))
    return tokens, values * weights[:, None]


def _load_from_bytes(files: dict[str, bytes]) -> Encoder:
    with TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        return Encoder.load(directory)
