import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyg_textgnn.pretrained.encoder import Encoder
from pyg_textgnn.pretrained.subword_limit import SubwordLimit
from pyg_textgnn.text import Tokenizer
from pyg_textgnn.utils.errors import InputError
from tests.pretrained.tiny_models import POSITIONS


@pytest.fixture(scope="module")
def encoder(tiny_bert):
    return Encoder(tiny_bert)


def make_limited_tokenizer(encoder, max_subwords, **options):
    tokenizer = Tokenizer(**options)
    tokenizer.limit = SubwordLimit(encoder, max_subwords)
    return tokenizer


@given(
    words=st.lists(st.sampled_from(["The", "cat", "xyz", "abcdefg", ",", "\ufffd"]), max_size=30),
    max_subwords=st.integers(3, 30),
    keep=st.sampled_from(["head", "tail"]),
)
def test_longest_token_sequence_within_the_budget_is_kept(encoder, words, max_subwords, keep):
    text = " ".join(words)
    expected = Tokenizer()(text).tokens
    while len(encoder.tokenizer(" ".join(expected)).input_ids) > max_subwords:
        expected.pop(-1 if keep == "head" else 0)
    document = make_limited_tokenizer(encoder, max_subwords, keep=keep).encode([text]).get_document(0)
    assert document.tokens == expected
    assert [text[start:stop].lower() for start, stop in document.offsets] == expected


def test_maximum_length_gives_one_window(encoder):
    shapes = []
    with encoder.model.register_forward_hook(lambda _, __, out: shapes.append(out[0].shape[:2])):
        encoder.compute_states(make_limited_tokenizer(encoder, POSITIONS).encode(["the cat " * 100]))
    assert shapes == [(1, POSITIONS)]


def test_smaller_limit_applies(encoder):
    assert len(make_limited_tokenizer(encoder, 10, max_tokens=3)("the " * 20)) == 3
    assert len(make_limited_tokenizer(encoder, 4, max_tokens=3)("the " * 20)) == 2


def test_each_limit_has_a_separate_cache_entry(encoder, tmp_path):
    tokenizers = [Tokenizer(), make_limited_tokenizer(encoder, 5), make_limited_tokenizer(encoder, 6)]
    assert [tokenizer.encode(["the " * 9], tmp_path).lengths[0] for tokenizer in tokenizers] == [9, 3, 4]


def test_limit_without_capacity_for_text_is_rejected(encoder):
    with pytest.raises(InputError, match="2 special tokens"):
        SubwordLimit(encoder, 2)
