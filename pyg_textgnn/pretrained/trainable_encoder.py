"""Fine-tuning of an encoder as part of a network."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

from pyg_textgnn.pretrained.encoder import Encoder, gather_weighted_states
from pyg_textgnn.pretrained.fast_transformer import SharedLookup
from pyg_textgnn.pretrained.subwords import (
    SubwordWindow,
    make_subword_windows,
)
from pyg_textgnn.utils.device import get_autocast_dtype, move_to_device, to_numpy
from pyg_textgnn.utils.errors import InputError

# The number of hidden values (subwords x layers x channels) whose activations a forward pass stores, at about
# 100 bytes each. Other windows use gradient checkpointing, which takes a third more time.
CPU_ACTIVATION_BUDGET = 2**23
GPU_ACTIVATION_BUDGET = 2**26


class TrainableEncoder(torch.nn.Module):
    """Fine-tunes an `Encoder` as part of a network, with activation memory independent of document length.

    The input graphs need the following attributes. Their indices are local to each document, so PyG's
    `DataLoader` only has to concatenate them.

    - `subword_id`, `[num_subwords]`: the subword ids, without special tokens.
    - `subword_span`, `[num_word_nodes, 2]`: the first subword and the subword count of each word node.
    - `subword_totals`, `[num_documents, 2]`: the subword count and the word node count of each document.

    Args:
        encoder: The encoder, whose weights become trainable.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.model = encoder.model.requires_grad_(True).train()

    @property
    def max_stored_subwords(self) -> int:
        """The number of subwords, including padding, above which `forward` uses gradient checkpointing."""
        budget = CPU_ACTIVATION_BUDGET if self.model.device.type == "cpu" else GPU_ACTIVATION_BUDGET
        return budget // (self.model.config.num_hidden_layers * self.encoder.channels)

    def forward(self, data: Data) -> Tensor:
        """Return the float32 states of the word nodes of `data`, of shape `[num_word_nodes, channels]`."""
        if "subword_id" not in data:
            raise InputError("a network with an encoder needs graphs with subword ids: use `clf.build`")
        if torch.compiler.is_exporting():
            raise InputError("a fine-tuned encoder cannot be exported: pass network.embed(batch) as x")
        out = torch.zeros(len(data.subword_span), self.encoder.channels, device=self.model.device)
        batches = self.encoder.batch_windows(self._make_windows(data), self.max_stored_subwords)
        sizes = [len(windows) * (len(windows[0].ids) + self.encoder.special_count) for windows in batches]
        used_ids = np.union1d(to_numpy(data.subword_id), self.encoder.special_ids)
        lookup = SharedLookup(self.model.get_input_embeddings(), move_to_device(used_ids, out.device))
        remaining = sum(sizes)
        for windows, size in zip(batches, sizes, strict=True):
            sequences = [window.ids for window in windows]
            # The last batches store their activations, which the backward pass frees before recomputing any.
            if torch.is_grad_enabled() and remaining > max(self.max_stored_subwords, size):
                # The tensor argument tells `checkpoint` which device's random state to preserve.
                states = checkpoint(
                    self._encode_uncached, sequences, lookup, lookup.rows, use_reentrant=False
                )
            else:
                with lookup:
                    states = self.encoder.encode_sequences(sequences)
            remaining -= size
            out.index_add_(0, *gather_weighted_states(states, windows))
        return out

    def _make_windows(self, data: Data) -> Iterator[SubwordWindow]:
        size = self.encoder.window_size
        subword_ends, node_ends = to_numpy(data.subword_totals).cumsum(axis=0).T
        all_ids = np.split(to_numpy(data.subword_id), subword_ends[:-1])
        all_spans = np.split(to_numpy(data.subword_span), node_ends[:-1])
        for ids, spans, node_end in zip(all_ids, all_spans, node_ends, strict=True):
            # Half the overlap of a frozen encoder, because the overlap is recomputed in every epoch.
            yield from make_subword_windows(ids, spans, node_end - len(spans), size, overlap=size // 8)

    def _encode_uncached(self, sequences: list[np.ndarray], lookup: SharedLookup, rows: Tensor) -> Tensor:
        """Disable autocast's weight cache, through which many calls would accumulate gradients in bf16."""
        dtype = get_autocast_dtype(next(self.model.parameters()))
        with torch.autocast(rows.device.type, dtype, dtype != torch.float32, cache_enabled=False), lookup:
            return self.encoder.encode_sequences(sequences)

    def __getstate__(self) -> dict[str, Any]:
        return {"encoder": self.encoder, "training": self.training}  # The encoder serializes the weights.

    def __setstate__(self, state: dict[str, Any]) -> None:
        TrainableEncoder.__init__(self, state["encoder"])
        self.train(state["training"])
