import numpy as np
import pytest
import torch

from pyg_textgnn.pretrained.encoder import gather_weighted_states
from pyg_textgnn.pretrained.subwords import (
    FastSubwordTokenizer,
    SlowSubwordTokenizer,
    Subwords,
    SubwordWindow,
    batch_by_length,
    find_subword_spans,
    make_subword_windows,
)


def test_byte_subwords_are_aligned_within_their_words():
    from transformers import ByT5Tokenizer

    text = "Héllo wörld, ok 猫 end"
    (subwords,) = SlowSubwordTokenizer(ByT5Tokenizer()).encode_texts([text])
    assert subwords.ids == ByT5Tokenizer().encode(text, add_special_tokens=False)
    found = [text[start:stop] for start, stop in subwords.offsets]
    assert all(subword in "Héllo" for subword in found[:6])
    assert found[-12:] == [*", ok 猫猫猫 end"]


def test_special_token_in_a_unigram_vocabulary_is_tokenized_as_text():
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = [("<unk>", 0), ("</s>", 0), *((character, -1) for character in "▁a</s")]
    backend = Tokenizer(models.Unigram(vocabulary, 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_special_tokens(["<unk>", "</s>"])
    tokenizer = FastSubwordTokenizer(backend)
    (subwords,) = tokenizer.encode_texts(["a</s>a"])
    assert subwords.ids == [2, 3, 4, 5, 6, 0, 3]
    assert list(subwords.offsets)[1:] == [(i, i + 1) for i in range(6)]
    tokenizer.escapes_special_tokens = False
    assert tokenizer.encode_texts(["a</s>a"])[0].ids == [2, 3, 1, 3]


def make_character_subwords(length):
    return Subwords(list(range(length)), [(i, i + 1) for i in range(length)])


def make_windows(subwords, token_offsets, first_token, size):
    spans = find_subword_spans(subwords, np.array(token_offsets))
    return list(make_subword_windows(np.array(subwords.ids), spans, first_token, size, size // 4))


@pytest.mark.parametrize("length", [1, 3, 16, 17, 28, 29, 100])
def test_each_subword_uses_the_window_with_most_context(length):
    encoding = make_character_subwords(length)
    windows = make_windows(encoding, encoding.offsets, 0, size=16)
    assert max(len(window.ids) for window in windows) <= 16
    assert [window.ids[i] for window in windows for i in window.positions] == encoding.ids

    def count_context(window, subword):
        return min(subword - window.ids[0], window.ids[-1] - subword)

    for window in windows:
        for subword in window.tokens:
            assert count_context(window, subword) == max(count_context(other, subword) for other in windows)
            assert count_context(window, subword) >= min(2, subword, length - 1 - subword)


def test_token_state_is_the_mean_of_its_subwords_across_windows():
    out = torch.zeros(5, 1)
    for window in make_windows(make_character_subwords(40), [[0, 2], [3, 38], [38, 38], [39, 40]], 1, 8):
        out.index_add_(0, *gather_weighted_states(torch.tensor(window.ids).view(1, -1, 1), [window]))
    assert out[:, 0].tolist() == pytest.approx([0, 0.5, 20, 0, 39])


def test_unused_windows_are_skipped():
    assert len(make_windows(make_character_subwords(100), [[0, 1], [99, 100]], 0, 8)) == 2
    assert make_windows(make_character_subwords(0), [[0, 1]], 0, 8) == []


def test_batches_limit_padding():
    windows = [
        SubwordWindow(np.zeros(length), None, None, None) for length in [3, 50, 10, 9, 10, 10, 4, 2, 1]
    ]
    groups = batch_by_length(windows, max_subwords=30, max_padding=3)
    assert [[len(w.ids) for w in group] for group in groups] == [[50], [10, 10, 10], [9], [4, 3, 2], [1]]
