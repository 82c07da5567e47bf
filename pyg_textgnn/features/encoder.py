"""Contextual word features from a frozen or fine-tuned Hugging Face encoder."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_textgnn.features.base import BatchTransform, FeatureSource, SavedSource
from pyg_textgnn.graph.collation import CorpusGraphs
from pyg_textgnn.pretrained.encoder import Encoder
from pyg_textgnn.pretrained.loading import LayerCount, resolve_model_name
from pyg_textgnn.pretrained.subword_limit import SubwordLimit
from pyg_textgnn.pretrained.trainable_encoder import TrainableEncoder
from pyg_textgnn.settings import Settings
from pyg_textgnn.text import TokenizedCorpus, Tokenizer
from pyg_textgnn.utils.arrays import Append, concatenate_ranges, store_arrays
from pyg_textgnn.utils.hashing import compute_fingerprint


class EncoderSource(FeatureSource):
    """Adds to each graph the `features` of a frozen encoder, or the subwords for a `TrainableEncoder`.

    A fine-tuned encoder is part of the network, but its weights are saved in a separate directory.

    Args:
        settings: The resolved estimator settings, in which `encoder` is set.
    """

    name = "encoder"
    is_pretrained = True

    def __init__(self, settings: Settings) -> None:
        self.model_name = str(settings.encoder)
        self.revision = settings.encoder_revision
        self.is_trainable = settings.fine_tunes
        self.max_subwords = settings.max_pieces
        self.legacy = settings.legacy_preprocessing
        self.layers = settings.encoder_layers

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder. It is loaded lazily, because `load_state` replaces it with the saved one."""
        layers: LayerCount = self.layers or (None if self.is_trainable or self.legacy else "auto")
        return Encoder(self.model_name, revision=self.revision, layers=layers, legacy=self.legacy)

    def validate_settings(self) -> None:
        resolve_model_name(self.model_name, self.revision)

    def set_device(self, device: torch.device, dtype: torch.dtype, precision: str) -> None:
        """Set the device of a frozen encoder, and the `dtype` that the setting `precision` resolved to."""
        if not self.is_trainable:  # A trainable encoder moves with the network.
            self.encoder.device = device
            self.encoder.dtype = dtype
            self.encoder.allows_int16 = precision == "auto"

    def configure_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Make `tokenizer` truncate each document to `max_pieces` subwords."""
        if self.max_subwords is not None:
            tokenizer.limit = SubwordLimit(self.encoder, self.max_subwords)

    def network_options(self) -> dict[str, Any]:
        module = TrainableEncoder(self.encoder) if self.is_trainable else None
        return {"embedding": None, "in_channels": self.encoder.channels, "encoder": module}

    def make_batch_transform(self, graphs: CorpusGraphs) -> BatchTransform:
        return self.make_corpus_transform(graphs.corpus, graphs.cache)

    def make_corpus_transform(self, corpus: TokenizedCorpus, cache: Path | None) -> BatchTransform:
        """Return the batch transform for `corpus`. It requires only the attributes `position` and `batch`."""
        if self.is_trainable:
            return _SubwordTransform(self.encoder, corpus, cache)
        return partial(_add_states, self.encoder.compute_states(corpus, cache))

    def compute_fingerprints(self) -> dict[str, str]:
        return {"encoder": self.encoder.fingerprint}

    def get_file_writer(self) -> Callable[[Path], None]:
        return self.encoder.save

    def load_state(self, saved: SavedSource) -> None:
        assert saved.files is not None
        self.encoder = Encoder.load(saved.files)


def _add_states(states: np.ndarray, data: Data, documents: np.ndarray) -> None:
    position = data.position.numpy()
    data.features = torch.from_numpy(states[position[position >= 0]])


class _SubwordTransform:
    """Adds the input attributes of `TrainableEncoder` to a batch. Each text is tokenized once."""

    def __init__(self, encoder: Encoder, corpus: TokenizedCorpus, cache: Path | None) -> None:
        def write_arrays(append: Append) -> None:
            for chunk in corpus.iter_chunks(1 << 18):
                for ids, spans in encoder.tokenize_documents(map(chunk.get_document, range(len(chunk)))):
                    append("ids", ids)
                    append("counts", len(ids))
                    append("spans", spans)

        path = cache and cache / f"subwords-{compute_fingerprint(encoder.tokenizer_key, corpus.fingerprint)}"
        arrays = store_arrays(path, {"ids": np.int32, "counts": np.int64, "spans": np.int32}, write_arrays)
        self.ids = arrays["ids"]
        self.counts = arrays["counts"]
        self.starts = self.counts.cumsum() - self.counts
        self.spans = arrays["spans"].reshape(-1, 2)
        # Per document, the offset from a position in `corpus.word_ids` to its row of `spans`.
        self.row_offsets = corpus.lengths.cumsum() - corpus.lengths - corpus.starts

    def __call__(self, data: Data, documents: np.ndarray) -> None:
        position = data.position.numpy()
        batch = data.batch.numpy()[position >= 0]
        rows = position[position >= 0] + self.row_offsets[documents][batch]
        counts = self.counts[documents]
        totals = np.stack([counts, np.bincount(batch, minlength=len(documents))], axis=1)
        data.subword_id = torch.tensor(self.ids[concatenate_ranges(self.starts[documents], counts)]).long()
        data.subword_span = torch.tensor(self.spans[rows]).long()
        data.subword_totals = torch.from_numpy(totals)
