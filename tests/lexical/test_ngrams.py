import math
from collections import Counter

import numpy as np
import pytest

from pyg_textgnn.lexical.ngrams import (
    BIGRAMS,
    BLOCK_NORMS,
    CHAR_NGRAMS,
    POSITION_BONUS,
    POSITION_DECAY_TOKENS,
    SHAPES,
    WORDS,
    KeyIndex,
    NGramBatch,
    compute_tfidf,
    get_blocks,
    get_word_shape,
    hash_bigrams,
    hash_char_ngrams,
    hash_shapes,
    hash_words,
)
from pyg_textgnn.text import Tokenizer

TEXTS = ["The cat sat on the cats , the CAT did", "", "cat", "a banana 12 bandana sat " * 80, ""]


def count_ngrams_reference(text):
    counts = Counter()
    previous = None
    for position, token in enumerate(text.split()):
        word = hash_words([token.lower()])
        case = np.uint8(token.istitle() + 2 * token.isupper())
        shape = hash_shapes([token.lower()], np.array([0]), case)
        keys = [*word, *hash_char_ngrams([token.lower()])[0], *shape]
        if previous:
            keys += [*hash_bigrams(previous[0], word), *hash_bigrams(previous[1], shape, SHAPES)]
        previous = word, shape
        for key in keys:
            counts[int(key)] += 1 + POSITION_BONUS * math.exp(-position / POSITION_DECAY_TOKENS)
    return counts


@pytest.mark.parametrize("documents", [[3, 1, 0, 2, 4], [2], [1], []])
@pytest.mark.parametrize("step", [1, 2])
def test_counts_match_reference_loop(documents, step):
    expected = [count_ngrams_reference(TEXTS[index]) for index in documents]
    ngrams = NGramBatch(Tokenizer().encode(TEXTS).select(documents))
    assert ngrams.get_unique_keys().tolist() == sorted(set().union(*expected))
    known_keys = ngrams.get_unique_keys()[::step].copy()
    actual = ngrams.count_ngrams(KeyIndex(known_keys))
    assert actual.nnz == np.count_nonzero(actual.toarray())
    expected = [counts[key] for counts in expected for key in known_keys.tolist()]
    np.testing.assert_allclose(actual.toarray().ravel(), expected, rtol=1e-5)


def test_tfidf_matches_formula():
    ngrams = NGramBatch(Tokenizer().encode(TEXTS))
    key_index = KeyIndex(ngrams.get_unique_keys())
    counts = ngrams.count_ngrams(key_index)
    idf = np.random.default_rng(0).random(len(key_index), np.float32)
    expected = np.where(counts.toarray() > 0, 1 + np.log(counts.toarray().clip(1)), 0) * idf
    for block, norm in enumerate(BLOCK_NORMS):
        in_block = get_blocks(key_index.keys) == block
        expected[:, in_block] *= norm / np.linalg.norm(expected[:, in_block], axis=1, keepdims=True).clip(
            1e-9
        )
    np.testing.assert_allclose(compute_tfidf(counts, key_index, idf).toarray(), expected, rtol=1e-5)


def list_char_ngrams(word):
    return hash_char_ngrams([word])[0].tolist()


def test_keys_match_saved_model_values():
    first, second = hash_words(["graph"]), hash_words(["网络"])
    assert [*first.tolist(), *hash_bigrams(first, second).tolist(), *list_char_ngrams("of")] == [
        3506347198316370022,
        13340880582009388053,
        7579837810593854718,
    ]


def test_key_types_use_separate_blocks():
    keys = hash_words(["ab", "猫"])
    assert get_blocks(keys).tolist() == [WORDS, WORDS]
    assert get_blocks(hash_char_ngrams(["ab", "猫"])[0]).tolist() == [CHAR_NGRAMS, CHAR_NGRAMS]
    assert get_blocks(hash_bigrams(keys, keys)).tolist() == [BIGRAMS, BIGRAMS]


def test_bigram_keys_depend_on_order():
    keys = hash_words(["not", "good"])
    assert len(set(hash_bigrams(keys, keys[::-1]).tolist())) == 2


def test_common_substrings_give_equal_char_ngram_keys():
    assert len(set(list_char_ngrams("cats")) & set(list_char_ngrams("cat"))) == 1
    assert len(set(list_char_ngrams("cats")) & set(list_char_ngrams("bobcats"))) == 2
    assert list_char_ngrams("猫咪") == list_char_ngrams("猫") + list_char_ngrams("咪")


def test_char_ngrams_do_not_depend_on_adjacent_words():
    words = ["cats", "a", "", "猫咪", "of", "x" * 10_000, "\ud800"]
    keys, counts = hash_char_ngrams(words)
    assert counts.tolist() == [3, 0, 0, 2, 1, 23, 1]
    assert np.array_equal(keys, np.concatenate([hash_char_ngrams([word])[0] for word in words]))


def test_shapes_mask_letters_and_digits():
    words = ["cats", "isn't", "猫咪", "2024", "٢٠٢٤", "lh441", "12.50", "9f86d081", "...", "$"]
    assert list(map(get_word_shape, words)) == [
        "a",
        "a",
        "a",
        "0000",
        "0000",
        "aa000",
        "00.00",
        "?" * 8,
        ".",
        "$",
    ]
    keys = hash_shapes(["cat", "dog", "7"], np.array([0, 1, 1, 2]), np.array([0, 0, 2, 0], np.uint8))
    assert keys[0] == keys[1]
    assert len(set(keys.tolist())) == 3
