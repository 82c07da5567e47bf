"""The hierarchical attention network baseline."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from pyg_textgnn import ops
from pyg_textgnn.nn.sentence_batch import SentenceBatch
from pyg_textgnn.ops import Packing
from pyg_textgnn.utils.errors import InputError

__all__ = ["HAN", "SentenceBatch"]


class BidirectionalGRU(torch.nn.Module):
    """A bidirectional :class:`torch.nn.GRU` over concatenated sequences. See `ops.bidirectional_gru`."""

    def __init__(self, in_channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.gru = torch.nn.GRU(in_channels, hidden_channels, bidirectional=True)

    def reset_parameters(self) -> None:
        self.gru.reset_parameters()

    def forward(self, x: Tensor, packing: Packing, index: Tensor | None = None) -> Tensor:
        return ops.bidirectional_gru(x, self.gru, packing, index)


class AttentionPooling(torch.nn.Module):
    r"""The attention of Yang et al. (2016), which pools each sequence into one vector:

    .. math::
        u_i = \tanh(W h_i + b), \quad a = \mathrm{softmax}(u^\top c), \quad s = \sum_i a_i h_i

    An empty sequence gives zeros.

    Shapes:
        - input: `h` of `(N, channels)`, in flat order
        - output: `s` of `(sequences, channels)` and `a` of `(N,)`
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.lin = torch.nn.Linear(channels, channels)
        self.context = torch.nn.Parameter(torch.empty(channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.lin.reset_parameters()
        bound = len(self.context) ** -0.5
        torch.nn.init.uniform_(self.context, -bound, bound)

    def forward(self, h: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        count = len(packing.lengths)
        # tanh(x) is 2 sigmoid(2 x) - 1, which is faster on the CPU, and the softmax ignores the constant.
        u = ops.linear(h, 2 * self.lin.weight).to(h.dtype).add_(2 * self.lin.bias).sigmoid_()
        with torch.autocast(h.device.type, enabled=False):
            scores = u @ (2 * self.context)
            maximum = scatter(scores.detach(), packing.sequence, dim_size=count, reduce="max")
            weight = (scores - maximum[packing.sequence]).exp()
            # Segment sums, which unlike atomic additions are deterministic on a GPU.
            items, starts = torch.arange(len(h), device=h.device), packing.lengths.cumsum(0) - packing.lengths
            total = F.embedding_bag(items, weight[:, None], starts, mode="sum").clamp(min=0.5)
            pooled = F.embedding_bag(items, weight[:, None] * h, starts, mode="sum") / total
        return pooled, weight / total[packing.sequence, 0]


class HAN(torch.nn.Module):
    """The network of "Hierarchical Attention Networks for Document Classification" (Yang et al. 2016).

    A bidirectional GRU reads each sentence's words and attention pools them. A second GRU and a second
    attention do the same over the sentences, and a linear layer classifies the result. Nothing is padded.

    Every method that takes a batch also takes `embedded`, of shape `(T, in_channels)`, to use in place
    of `embed(batch)`: gradients with respect to it explain a prediction token by token.

    Args:
        embedding: Word vectors. A frozen table may be float16. With None, they are the batch's `features`.
        out_channels: The number of classes.
        hidden_channels: The size of each GRU, in each direction.
        dropout: Applied to document vectors.
        input_dropout: Applied to word vectors. All uses of a word in one batch share a mask.
        in_channels: The size of a word's vector, where there is no `embedding`.
        encoder: A module in place of the embedding: `encoder(batch.pieces)` gives what `features` would hold.
        num_token_types: The number of ids in the batch's `token_type`. Each adds a learned vector to a
            word's.
    """

    def __init__(
        self,
        embedding: torch.nn.Embedding | None,
        out_channels: int,
        hidden_channels: int = 50,
        dropout: float = 0.3,
        input_dropout: float | None = None,
        *,
        in_channels: int | None = None,
        encoder: torch.nn.Module | None = None,
        num_token_types: int = 0,
    ) -> None:
        super().__init__()
        if embedding is not None and in_channels is None and encoder is None:
            in_channels = embedding.embedding_dim
        elif embedding is not None or in_channels is None:
            raise InputError(
                "HAN requires either an embedding alone, or in_channels with or without an encoder"
            )
        self.dropout = dropout
        self.input_dropout = dropout if input_dropout is None else input_dropout
        self.embedding = embedding
        self.word_gru = BidirectionalGRU(in_channels, hidden_channels)
        self.word_pooling = AttentionPooling(2 * hidden_channels)
        self.sentence_gru = BidirectionalGRU(2 * hidden_channels, hidden_channels)
        self.sentence_pooling = AttentionPooling(2 * hidden_channels)
        self.classify = torch.nn.Linear(2 * hidden_channels, out_channels)
        self.encoder = encoder
        self.token_types = torch.nn.Embedding(num_token_types, in_channels) if num_token_types else None

    def reset_parameters(self) -> None:
        """Reset everything but the embedding and the encoder, which may be pretrained."""
        for module in (self.word_gru, self.word_pooling, self.sentence_gru, self.sentence_pooling):
            module.reset_parameters()
        self.classify.reset_parameters()
        if self.token_types is not None:
            self.token_types.reset_parameters()

    def embed(self, batch: SentenceBatch) -> Tensor:
        """Return the token embeddings, of shape `(T, in_channels)`, in the dtype of the other weights."""
        if self.embedding is not None:
            vectors = self.embedding(batch.x)
        elif self.encoder is not None and batch.pieces is not None:
            vectors = self.encoder(batch.pieces)
        elif self.encoder is None and batch.features is not None:
            vectors = batch.features
        else:
            raise InputError("a HAN with no embedding needs batches with `features`, or `pieces` to encode")
        vectors = vectors.to(self.classify.weight.dtype)
        return vectors if self.token_types is None else vectors + self.token_types(batch.token_type)

    def forward(self, batch: SentenceBatch, embedded: Tensor | None = None) -> Tensor:
        """Return the logits, of shape `(documents, out_channels)`."""
        return self.classify(ops.dropout(self.encode(batch, embedded), self.dropout, self.training))

    def encode(self, batch: SentenceBatch, embedded: Tensor | None = None) -> Tensor:
        """Return document vectors of shape `(documents, 2 * hidden_channels)`.

        An empty document gives zeros.
        """
        return self._encode_with_attention(batch, embedded)[0]

    def attention(self, batch: SentenceBatch, embedded: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the word attention weights, `(T,)`, and the sentence attention weights, `(S,)`."""
        return self._encode_with_attention(batch, embedded)[1:]

    def _encode_with_attention(
        self, batch: SentenceBatch, embedded: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if embedded is None and self.embedding is not None and self.token_types is None:  # One row per word.
            x = self.embedding(batch.distinct).to(self.classify.weight.dtype)
            index = batch.inverse
        else:
            x = self.embed(batch) if embedded is None else embedded
            index = None
        x = ops.dropout(x, self.input_dropout, self.training)
        sentences, word_weights = self.word_pooling(self.word_gru(x, batch.words, index), batch.words)
        states = self.sentence_gru(sentences, batch.sentences)
        documents, sentence_weights = self.sentence_pooling(states, batch.sentences)
        return documents, word_weights, sentence_weights
