"""Documents as flat, unpadded tensors, with their packing indices."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch_geometric.data import Data

from pyg_textgnn.ops import Packing, move_fields
from pyg_textgnn.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class SentenceBatch:
    """Documents with S sentences and T tokens in all. Make one with :meth:`build`."""

    x: Tensor  # (T,): token ids.
    distinct: Tensor  # The ids that occur in `x`.
    inverse: Tensor  # (T,): `distinct[inverse]` is `x`.
    words: Packing  # T words in S sentences.
    sentences: Packing  # S sentences in the documents.
    features: Tensor | None = None  # (T, channels): a frozen encoder's states.
    pieces: Data | None = None  # What an encoder inside the network reads. It stays on the host.
    token_type: Tensor | None = (
        None  # (T,): for text pairs, each token's side and whether its word is shared.
    )

    @classmethod
    def build(cls, x: ArrayLike, sentence_lengths: ArrayLike, sentence_counts: ArrayLike) -> Self:
        """Build a batch and its packing indices.

        Args:
            x: The token ids of all documents, `(T,)`.
            sentence_lengths: The token count of each sentence, `(S,)`.
            sentence_counts: The sentence count of each document, `(documents,)`.
        """
        ids, lengths, counts = (
            np.asarray(a).astype(np.int64) for a in (x, sentence_lengths, sentence_counts)
        )
        if lengths.sum() != len(ids) or counts.sum() != len(lengths):
            raise InputError(
                f"sentence_lengths must add up to the {len(ids)} tokens, and sentence_counts to the "
                f"{len(lengths)} sentences, but they add up to {lengths.sum()} and {counts.sum()}"
            )
        distinct, inverse = map(torch.from_numpy, np.unique(ids, return_inverse=True))
        return cls(torch.from_numpy(ids), distinct, inverse, Packing.build(lengths), Packing.build(counts))

    def __len__(self) -> int:
        """The number of documents."""
        return len(self.sentences.lengths)

    def to(self, device: torch.device | str) -> Self:
        return move_fields(self, device)
