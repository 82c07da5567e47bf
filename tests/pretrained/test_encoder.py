import json
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

from pyg_textgnn.features.encoder import EncoderSource
from pyg_textgnn.ops import Int16Linear
from pyg_textgnn.pretrained.encoder import Encoder
from pyg_textgnn.settings import Settings
from pyg_textgnn.text.tokenizer import Tokenizer
from pyg_textgnn.utils.errors import InputError
from tests.pretrained.tiny_models import CHANNELS, POSITIONS, tiny_model

HUB_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The river bank flooded.", "", "A [SEP] bank lends  money 🦜 \ud800", " ", "VPN连不上 at the café"]


@pytest.fixture(scope="module")
def encoder(tiny_bert):
    return Encoder(tiny_bert)


@pytest.fixture(scope="module")
def corpus():
    return Tokenizer().encode(TEXTS)


def encode_text(encoder, text):
    return encoder.compute_states(Tokenizer().encode([text]))


def test_token_state_is_the_mean_of_its_subwords(encoder, tiny_bert):
    from transformers import AutoModel, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(tiny_bert)("The cat xyz", return_tensors="pt")
    assert inputs.tokens() == ["[CLS]", "the", "cat", "x", "##y", "##z", "[SEP]"]
    with torch.no_grad():
        last = AutoModel.from_pretrained(tiny_bert)(**inputs).last_hidden_state
    subwords = F.layer_norm(last[0], [CHANNELS])
    expected = (
        torch.stack([subwords[1], subwords[2], subwords[3:6].mean(0)]) - encoder._mean
    ) * encoder._scale

    states = encode_text(encoder, "The cat xyz")
    assert states.dtype == np.float16 and encoder.channels == CHANNELS
    assert_allclose(states, expected, atol=0.01)
    assert 0.5 < states.astype(float).std() < 2


@pytest.mark.parametrize(
    ("architecture", "length"),
    [
        ("BertModel", POSITIONS),
        ("RobertaModel", POSITIONS - 1),
        ("XLNetModel", 512),
        ("T5Model", 512),
        ("T5EncoderModel", 512),
        ("DPRContextEncoder", POSITIONS),
        ("DPRQuestionEncoder", POSITIONS),
        ("DPRReader", POSITIONS),
    ],
)
def test_each_architecture_uses_its_maximum_window_size(architecture, length, tmp_path):
    encoder = Encoder(tiny_model(tmp_path / "source", architecture))
    assert encoder.window_size == length - 2
    corpus = Tokenizer().encode(["the " * (length - 2), "the cat " * length])
    lengths = []
    with encoder.model.register_forward_hook(
        lambda _, __, out: lengths.append(out.last_hidden_state.size(1))
    ):
        states = encoder.compute_states(corpus)
    assert max(lengths) == length
    assert (states.std(1) > 0.1).all()
    encoder.save(tmp_path / "copy")
    assert_array_equal(Encoder.load(tmp_path / "copy").compute_states(corpus), states)


def test_slow_tokenizer_gives_the_same_states(encoder, tmp_path):
    slow = Encoder(tiny_model(tmp_path, fast=False))
    assert not slow.tokenizer.is_fast
    corpus = Tokenizer().encode(["The river bank, (flooded).", "", "A bank 🦜 lends  money \ud800"])
    assert_allclose(slow.compute_states(corpus), encoder.compute_states(corpus), atol=0.01)
    assert_array_equal(pickle.loads(pickle.dumps(slow)).compute_states(corpus), slow.compute_states(corpus))


def test_states_are_independent_of_the_batch(encoder, corpus):
    assert_allclose(
        encoder.compute_states(corpus),
        np.concatenate([encode_text(encoder, text) for text in TEXTS]),
        atol=0.01,
    )


@pytest.mark.hub
@pytest.mark.slow
def test_document_longer_than_the_maximum_length():
    encoder = Encoder(HUB_MODEL)
    assert encoder.window_size == 254
    states = encode_text(encoder, "the cat sat here . " * 150 + "the dog sat here .").astype(float)
    assert states.shape == (755, 384) and (states.std(1) > 0.3).all()
    words = encode_text(encoder, "the cat sat here . the dog sat here .").astype(float)[[1, 6]]
    assert (states[[1, 376, 746, 751]] @ words.T).argmax(1).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(("keep", "kept"), [("head", "One two"), ("tail", "four five")])
def test_truncated_text_is_not_encoded(encoder, keep, kept):
    corpus = Tokenizer(max_tokens=2, keep=keep).encode(["One two three four five"])
    assert_array_equal(encoder.compute_states(corpus), encode_text(encoder, kept))


def test_corpus_views(encoder, corpus):
    view = corpus.select([4, 0])
    assert_allclose(
        encoder.compute_states(view)[view.get_positions()],
        encoder.compute_states(corpus)[view.get_positions()],
        atol=0.01,
    )
    with pytest.raises(InputError, match="share tokens"):
        encoder.compute_states(corpus.split_windows(3, 1)[0])


def test_cache_key_depends_on_text_and_weights_not_on_paths(encoder, corpus, tmp_path):
    cache = tmp_path / "cache"
    states = encoder.compute_states(corpus, cache)
    assert isinstance(states, np.memmap)
    assert_array_equal(states, encoder.compute_states(corpus))
    assert encoder.compute_states(Tokenizer().encode([""]), cache).shape == (0, CHANNELS)
    assert (
        encoder.compute_states(Tokenizer().encode([text.upper() for text in TEXTS]), cache).filename
        != states.filename
    )

    encoder.save(tmp_path / "copy")
    assert Encoder(tmp_path / "copy").compute_states(corpus, cache).filename == states.filename
    changed = Encoder(tmp_path / "copy")
    next(changed.model.parameters()).mul_(2)
    assert changed.compute_states(corpus, cache).filename != states.filename


def test_save_and_pickle(encoder, corpus, tmp_path):
    expected = encoder.compute_states(corpus)
    encoder.save(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    assert_array_equal(Encoder(tmp_path).compute_states(corpus), expected)
    assert_array_equal(pickle.loads(pickle.dumps(encoder)).compute_states(corpus), expected)

    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        Encoder(tmp_path)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bf16_matches_fp32(encoder, tiny_bert, corpus, device):
    error = Encoder(tiny_bert, device, torch.bfloat16).compute_states(corpus).astype(
        float
    ) - encoder.compute_states(corpus)
    assert 0 < np.abs(error).mean() < 0.03


@pytest.mark.parametrize(("total", "frozen", "expected"), [(12, True, 8), (11, True, 11), (12, False, 12)])
def test_default_depth_is_two_thirds_for_deep_frozen_encoders(tmp_path, total, frozen, expected):
    source = EncoderSource(Settings(encoder=tiny_model(tmp_path, layers=total), freeze_embeddings=frozen))
    assert len(source.encoder.model.encoder.layer) == expected


@pytest.mark.parametrize("architecture", ["BertModel", "XLNetModel", "DPRContextEncoder"])
def test_truncated_encoder_returns_the_hidden_state_of_that_layer(tmp_path, architecture):
    directory = tiny_model(tmp_path / "source", architecture, layers=9)
    full = Encoder(directory)
    truncated = Encoder(directory, layers=6)
    ids = torch.tensor([[2, 5, 6, 3]])
    hidden = full.model(input_ids=ids, output_hidden_states=True).hidden_states[6]
    expected = (F.layer_norm(hidden[0, 1:3], [CHANNELS]) - truncated._mean) * truncated._scale
    corpus = Tokenizer().encode(["the cat"])
    states = truncated.compute_states(corpus, tmp_path / "cache")
    assert_allclose(states, expected, atol=0.01)
    assert full.compute_states(corpus, tmp_path / "cache").filename != states.filename
    truncated.save(tmp_path / "copy")
    assert_array_equal(Encoder.load(tmp_path / "copy").compute_states(corpus), states)


def test_more_layers_than_the_model_has_are_rejected(tiny_bert):
    with pytest.raises(InputError, match="from 1 to 2, not 3"):
        Encoder(tiny_bert, layers=3)


def test_sentence_transformers_maximum_length_applies_to_new_models(tmp_path):
    directory = tiny_model(tmp_path / "source")
    (directory / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 12}))
    assert Encoder(directory).window_size == 10
    Encoder(directory, legacy=True).save(tmp_path / "copy")
    assert Encoder.load(tmp_path / "copy").window_size == POSITIONS - 2


def test_tokenizer_larger_than_the_embedding_is_rejected(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model(tmp_path))
    tokenizer.add_special_tokens({"pad_token": "<padding>"})
    tokenizer.save_pretrained(tmp_path)
    assert Encoder(tmp_path).compute_states(Tokenizer().encode(["the <padding>", "cat"])).any(axis=1).all()
    tokenizer.add_tokens(["offside"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"offside.*resize_token_embeddings"):
        Encoder(tmp_path)


def test_revision_is_rejected_for_a_local_directory(tiny_bert):
    with pytest.raises(InputError, match="local path"):
        Encoder(tiny_bert, revision="main")


@pytest.mark.hub
@pytest.mark.slow
def test_revision_selects_the_hub_commit():
    assert Encoder(HUB_MODEL, revision="main").channels == 384
    with pytest.raises(InputError, match="Cannot open"):
        Encoder(HUB_MODEL, revision="no-such-branch")


@pytest.mark.skipif(not Int16Linear.is_faster(torch.device("cpu"), torch.float32), reason="requires AVX2")
def test_only_auto_precision_uses_int16_and_has_its_own_cache_entry(tiny_bert, corpus, tmp_path):
    source, states = EncoderSource(Settings(encoder=tiny_bert)), {}
    for precision in ("auto", "fp32"):
        source.set_device(torch.device("cpu"), torch.float32, precision)
        states[precision] = source.encoder.compute_states(corpus, tmp_path)
    assert_array_equal(states["fp32"], Encoder(tiny_bert).compute_states(corpus))
    assert_allclose(states["auto"], states["fp32"], atol=0.01)
    assert (states["auto"] != states["fp32"]).any()


@pytest.mark.skipif(not Int16Linear.is_faster(torch.device("cpu"), torch.float32), reason="requires AVX2")
@pytest.mark.parametrize("is_from_earlier_release", [False, True])
def test_only_an_encoder_of_this_release_uses_int16(is_from_earlier_release, tiny_bert, corpus, tmp_path):
    Encoder(tiny_bert).save(tmp_path)
    if is_from_earlier_release:
        state = json.loads((tmp_path / "states.json").read_text())
        del state["supports_int16"]
        (tmp_path / "states.json").write_text(json.dumps(state))
    loaded = Encoder.load(tmp_path)
    exact = loaded.compute_states(corpus)
    loaded.allows_int16 = True
    assert np.array_equal(loaded.compute_states(corpus), exact) is is_from_earlier_release


def test_equal_texts_are_encoded_once(encoder, monkeypatch):
    texts = ["The river bank.", "A bank lends.", "The river bank."]
    expected = np.concatenate([encode_text(encoder, text) for text in texts])
    sequences, encode = [], encoder.encode_sequences
    monkeypatch.setattr(encoder, "encode_sequences", lambda batch: sequences.extend(batch) or encode(batch))
    assert_allclose(encoder.compute_states(Tokenizer().encode(texts)), expected, atol=0.01)
    assert len(sequences) == 2
