"""The conventional HAN implementation: padded tensors, `pack_padded_sequence` and `torch.nn.GRU`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence, pad_sequence

from pyg_textgnn.nn.han import HAN, AttentionPooling


def forward_padded(
    model: HAN, x: Tensor, lengths: Tensor, counts: Tensor, group_size: int | None = None
) -> Tensor:
    """Compute logits with `model`'s weights from the arguments of `SentenceBatch.build`.

    Padding is never embedded, dropped out or projected. With `group_size`, sentences are sorted by length and
    encoded in groups of that size: on the CPU, a packed GRU's backward pass is O(steps * tokens).
    """
    sentences = x.split(lengths.tolist())
    order = lengths.argsort(descending=True)
    sentence_vectors = []
    for sentence_indices in order.split(group_size or len(order)):
        ids = pad_sequence([sentences[i] for i in sentence_indices.tolist()])
        words = pack_padded_sequence(ids, lengths[sentence_indices])
        vectors = model.embedding(words.data).to(model.classify.weight.dtype)
        words = words._replace(data=F.dropout(vectors, model.input_dropout, model.training))
        sentence_vectors.append(_apply_attention_pooling(model.word_pooling, model.word_gru.gru(words)[0]))

    vectors = pad_sequence(list(torch.cat(sentence_vectors)[order.argsort()].split(counts.tolist())))
    states = model.sentence_gru.gru(pack_padded_sequence(vectors, counts, enforce_sorted=False))[0]
    return model.classify(
        F.dropout(_apply_attention_pooling(model.sentence_pooling, states), model.dropout, model.training)
    )


def _apply_attention_pooling(pooling: AttentionPooling, states: PackedSequence) -> Tensor:
    scores = states._replace(data=pooling.lin(states.data).tanh() @ pooling.context)
    weights = pad_packed_sequence(scores, batch_first=True, padding_value=-torch.inf)[0].softmax(1)
    return (weights.unsqueeze(1) @ pad_packed_sequence(states, batch_first=True)[0]).squeeze(1)
