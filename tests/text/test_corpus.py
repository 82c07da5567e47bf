import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyg_textgnn.text import Tokenizer, Vocabulary
from pyg_textgnn.utils.errors import InputError

TEXTS = ["One two. Three four five", "", "two One two"]


def get_tokens(corpus):
    return [corpus.get_document(i).tokens for i in range(len(corpus))]


def test_flat_arrays_and_views():
    corpus = Tokenizer().encode(pd.Series(TEXTS, index=[2, 1, 0]))
    assert corpus.words == ["one", "two", ".", "three", "four", "five"]
    assert corpus.word_ids.tolist() == [0, 1, 2, 3, 4, 5, 1, 0, 1]
    assert (corpus.starts.tolist(), corpus.lengths.tolist()) == ([0, 6, 6], [6, 0, 3])
    assert corpus.get_positions([2, 1, 0]).tolist() == [6, 7, 8, 0, 1, 2, 3, 4, 5]
    view = corpus.select([2, 0]).select([0])
    assert view.word_ids is corpus.word_ids
    assert view.get_document(0).text == TEXTS[2]
    assert len(corpus.select([]).get_positions()) == 0
    assert [row for chunk in corpus.iter_chunks(4) for row in get_tokens(chunk)] == get_tokens(corpus)


@given(st.lists(st.integers(0, 20), max_size=4), st.integers(1, 6), st.integers(1, 6))
def test_windows_cover_every_token(lengths, stride, extra):
    size = stride + extra - 1
    corpus = Tokenizer().encode(["a " * length for length in lengths])
    windows, ptr = corpus.split_windows(size, stride)
    for i, length in enumerate(lengths):
        selected = windows.select(range(ptr[i], ptr[i + 1]))
        assert set(selected.lengths) == {min(size, length)}
        assert set(selected.get_positions()) == set(corpus.get_positions([i]))
    assert windows.remove_overlap().get_positions().tolist() == corpus.get_positions().tolist()


def test_windows_reuse_offsets_and_sentence_boundaries():
    calls = []
    corpus = Tokenizer(split=lambda text: calls.append(text) or text.split()).encode(TEXTS[:1])
    windows, _ = corpus.split_windows(3, 1)
    documents = [windows.get_document(i) for i in range(3)]
    assert [document.sentence_ptr.tolist() for document in documents] == [[0, 2, 3], [0, 1, 3], [0, 3]]
    assert [TEXTS[0][start:end] for start, end in documents[2].offsets] == ["Three", "four", "five"]
    assert len(calls) == 2  # Once for the tokens, once for the offsets.


def test_corpus_is_picklable_after_use():
    windows, _ = Tokenizer().encode(TEXTS).split_windows(2, 1)
    expected = get_tokens(windows)
    assert get_tokens(pickle.loads(pickle.dumps(windows))) == expected


def test_stride_larger_than_the_window_is_rejected():
    with pytest.raises(InputError, match="stride"):
        Tokenizer().encode(TEXTS).split_windows(2, 3)


def test_cache_is_memory_mapped_and_reused(tmp_path, monkeypatch):
    expected = get_tokens(Tokenizer().encode(TEXTS, tmp_path))
    monkeypatch.setattr(Tokenizer, "_tokenize_record", None)
    corpus = Tokenizer().encode(TEXTS, tmp_path)
    assert isinstance(corpus.word_ids, np.memmap)
    assert get_tokens(corpus) == expected


def test_changed_input_or_settings_miss_the_cache(tmp_path):
    def make_tokenizer(separator):
        return Tokenizer(split=lambda text: text.split(separator))

    for tokenizer, texts, expected in [
        (Tokenizer(), ["a b", "c"], [["a", "b"], ["c"]]),
        (Tokenizer(), ["a ", "bc"], [["a"], ["bc"]]),
        (Tokenizer(1), ["a b", "c"], [["a"], ["c"]]),
        (Tokenizer(), [""], [[]]),
        (make_tokenizer("-"), ["a-b+c"], [["a", "b+c"]]),
        (make_tokenizer("+"), ["a-b+c"], [["a-b", "c"]]),
    ]:
        assert get_tokens(tokenizer.encode(texts, tmp_path)) == expected


def test_fingerprint_depends_on_content_settings_and_view():
    corpus = Tokenizer().encode(TEXTS)
    assert corpus.fingerprint == Tokenizer().encode(TEXTS).fingerprint
    others = [
        corpus.select([1, 0, 2]),
        corpus.split_windows(2, 2)[0],
        Tokenizer(2).encode(TEXTS),
        Tokenizer().encode([text.upper() for text in TEXTS]),
        *(Tokenizer().encode([{"text": text, "field": value} for text in TEXTS]) for value in (1, 2)),
    ]
    assert len({other.fingerprint for other in [corpus, *others]}) == 7


def test_vocabulary_is_sorted_and_counts_only_its_view():
    corpus = Tokenizer().encode(["b a c c c a b d <UNK>", "e e e e"])
    assert Vocabulary.build(corpus).words[1:] == ["e", "c", "a", "b"]
    assert Vocabulary.build(corpus, max_size=2).words[1:] == ["e", "c"]
    assert "e" not in Vocabulary.build(corpus.select([0]), min_count=0).words
    assert Vocabulary.build(corpus.split_windows(3, 1)[0]).words == Vocabulary.build(corpus).words


def test_extending_a_vocabulary_preserves_ids():
    vocabulary = Vocabulary(["b", "a"])
    assert vocabulary.with_words(["a", "z"]).lookup_ids(["b", "a", "z", "?"]).tolist() == [1, 2, 3, 0]
    assert len(vocabulary) == len(Vocabulary(vocabulary.words)) == 3


def test_private_vocabulary_excludes_numbers_from_one_text():
    corpus = Tokenizer().encode(["pin 4711 pin 4711 a7 2024", "PIN 4711 pin 4711 a7 2024", "in 2024", "a7"])
    assert Vocabulary.build(corpus.select([0, 1, 2]), private_numbers=True).words[1:] == ["pin", "2024"]
    assert "4711" in Vocabulary.build(corpus).words


def test_equal_spans_of_different_texts_are_not_copies():
    corpus = Tokenizer().encode(["paris is large", "paris has rivers", "paris is large"])
    assert corpus.find_unique_documents().tolist() in ([0, 1], [1, 0])
    first_tokens = corpus.split_windows(1, 1)[0].select([0, 3, 6])
    assert len(first_tokens.find_unique_documents()) == 2
