import copy

import pytest
import torch
from torch.testing import assert_close

from pyg_textgnn.nn.han import HAN
from pyg_textgnn.nn.sentence_batch import SentenceBatch

DOCUMENTS = [[[1, 2, 3], [4]], [], [[5, 1, 1, 6, 7, 2]], [[3], [8, 9], [2, 2, 0]], []]


def make_batch(documents):
    sentences = [sentence for document in documents for sentence in document]
    x = [word for sentence in sentences for word in sentence]
    return SentenceBatch.build(x, list(map(len, sentences)), list(map(len, documents)))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return HAN(torch.nn.Embedding(10, 6), out_channels=3, hidden_channels=4).eval()


def compute_reference(model, document):
    """Compute one document's logits, word attention and sentence attention by the paper's equations."""

    def encode_sequence(gru, pooling, x):
        h = gru.gru(x)[0]
        a = (pooling.lin(h).tanh() @ pooling.context).softmax(0)
        return a @ h, a

    words = [
        encode_sequence(model.word_gru, model.word_pooling, model.embedding(torch.tensor(s)))
        for s in document
    ]
    vector, weights = encode_sequence(
        model.sentence_gru, model.sentence_pooling, torch.stack([s for s, _ in words])
    )
    return model.classify(vector), torch.cat([a for _, a in words]), weights


def compute_gradients(model, logits):
    return [grad.cpu() for grad in torch.autograd.grad(logits.float().square().sum(), model.parameters())]


def test_outputs_attention_and_gradients_match_reference(model):
    documents = [document for document in DOCUMENTS if document]
    logits, words, sentences = zip(
        *(compute_reference(model, document) for document in documents), strict=True
    )
    batch = make_batch(documents)
    assert_close(model(batch), torch.stack(logits))
    assert_close(model.attention(batch), (torch.cat(words), torch.cat(sentences)))
    assert_close(compute_gradients(model, model(batch)), compute_gradients(model, torch.stack(logits)))


def test_outputs_are_independent_of_batching(model):
    unbatched = torch.cat([model(make_batch([document])) for document in DOCUMENTS])
    assert_close(model(make_batch(DOCUMENTS)), unbatched)
    assert_close(model(make_batch([[[1] * 40] * 9, *DOCUMENTS]))[1:], unbatched)


def test_empty_documents_encode_to_zero(model):
    batch = make_batch([[], []])
    assert_close(model.encode(batch), torch.zeros(2, 8))
    assert [len(weights) for weights in model.attention(batch)] == [0, 0]
    assert model(make_batch([])).shape == (0, 3)
    model(batch).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_explicit_embeddings_receive_per_token_gradients(model):
    batch = make_batch(DOCUMENTS)
    embedded = model.embed(batch).detach().requires_grad_()
    assert_close(model(batch, embedded), model(batch))
    (token_gradients,) = torch.autograd.grad(model(batch, embedded).sum(), embedded)
    (word_gradients,) = torch.autograd.grad(model(batch).sum(), model.embedding.weight)
    assert_close(torch.zeros_like(word_gradients).index_add_(0, batch.x, token_gradients), word_gradients)


def test_frozen_fp16_embedding_matches_fp32(model):
    batch = make_batch(DOCUMENTS)
    expected = model(batch)
    model.embedding = torch.nn.Embedding.from_pretrained(model.embedding.weight.detach().half())
    assert_close(model(batch), expected, atol=1e-3, rtol=0)


def test_dropout_is_active_only_in_training(model):
    batch = make_batch(DOCUMENTS)
    assert torch.equal(model(batch), model(batch))
    model.train()
    assert not torch.equal(model.encode(batch), model.encode(batch))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bf16_gradients_on_a_long_document(model, device):
    batch = make_batch([[[1, 2] * 32] * 64, *DOCUMENTS])
    model.train().dropout = model.input_dropout = 0  # cuDNN has a backward pass only in training mode.
    device_model = copy.deepcopy(model).to(device)
    with torch.autocast(device, torch.bfloat16):
        logits = device_model(batch.to(device))
    assert_close(logits.float().cpu(), model(batch), atol=0.01, rtol=0)
    for grad, expected in zip(
        compute_gradients(device_model, logits), compute_gradients(model, model(batch)), strict=True
    ):
        assert (grad - expected).norm() <= 0.05 * expected.norm() + 1e-5
