import json
import re
import subprocess
import sys
import unicodedata
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pyg_textgnn.text import Tokenizer
from pyg_textgnn.text.scanner import TokenPatterns, normalize_text
from pyg_textgnn.text.sentences import MemoizedPunkt
from pyg_textgnn.text.tokenizer import ABBREVIATIONS
from pyg_textgnn.utils.errors import InputError

FRAGMENTS = [
    *"aB3 .,'’\n-_",
    "n't",
    "'s",
    "é",
    "e\u0301",
    "İ",
    "ß",
    "中国",
    "の",
    "ง่า",
    "हि",
    "한",
    "🙂",
    "\ud800",
    "≠",
]
texts = st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join)


def get_original_tokens(document):
    return [document.text[start:end] for start, end in document.offsets]


def get_sentences(document):
    ptr = document.sentence_ptr
    return [" ".join(document.tokens[ptr[s] : ptr[s + 1]]) for s in range(len(ptr) - 1)]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Hello, World!", "hello , world !"),
        ("It's John’s, isn’t it... ------", "it 's john 's , isn't it ... ------"),
        ("Café CAFE\u0301", "café café"),
        ("हिन्दी भाषा مُحَمَّد Привет می\u200cروم", "हिन्दी भाषा مُحَمَّد привет می\u200cروم"),
        ("VPN连不上，我们在北京café", "vpn 连不上 ， 我们 在 北京 café"),
        ("我们の北京大学今天放假了", "我们 の 北京大学 今天 放假 了"),
        ("東京都のコンピューターです", "東京 京都 の コンピューター です"),
        ("ง่ายok", "ง่า าย ok"),
        ("ok🙂👍🏽👨\u200d👩\u200d👧🇩🇪🇫🇷", "ok 🙂 👍🏽 👨\u200d👩\u200d👧 🇩🇪 🇫🇷"),
        ("\ufeffa\ud800b\x00c\xa0d", "a \ufffd b c d"),
        (" \n", ""),
    ],
)
def test_tokens(text, tokens):
    assert Tokenizer()(text).tokens == tokens.split()


@pytest.mark.parametrize("word", ["ພາສາລາວ", "ភាសាខ្មែរ", "မြန်မာဘာသာ"])
def test_unspaced_word_tokens_are_independent_of_context(word):
    alone = set(Tokenizer()(word).tokens)
    assert len(alone) > 1
    assert alone <= set(Tokenizer()(word[::-1][:1] + word + word).tokens)


def test_offsets_refer_to_the_original_when_normalization_changes_length():
    words = ["İstanbul", "Cafe\u0301", unicodedata.normalize("NFD", "한국어"), "END"]
    assert get_original_tokens(Tokenizer()(" ".join(words))) == words


@given(texts)
def test_each_token_matches_the_text_at_its_offsets(text):
    document = Tokenizer(legacy=True)(text)
    assert document.offsets.shape == (len(document), 2)
    assert (np.diff(document.offsets, axis=0) >= 0).all()
    for token, original in zip(document.tokens, get_original_tokens(document), strict=True):
        assert token.replace("ς", "σ") in normalize_text(original).replace("ς", "σ")
    assert document.sentence_ptr[[0, -1]].tolist() == [0, len(document)]


@given(texts)
def test_nfc_and_nfd_give_equal_tokens(text):
    composed, decomposed = (Tokenizer()(unicodedata.normalize(form, text)) for form in ("NFC", "NFD"))
    assert composed.tokens == decomposed.tokens


def assert_kernel_matches_pattern(text):
    reference = TokenPatterns(latin_pattern="")  # The kernel runs only for the default patterns.
    actual, expected = (
        [chunk.spans.tolist() for chunk in patterns.scan_text(text)]
        for patterns in (TokenPatterns(), reference)
    )
    assert actual == expected, ascii(text)


def test_kernel_matches_the_unicode_pattern_in_every_block():
    for code in [*range(0x300), *range(0x2000, 0x2200), *range(0x300, 0x20100, 37), 0x16FF0, 0xE0020]:
        assert_kernel_matches_pattern("a{0}b {0}{0} x'{0} it's{0} don't{0} !{0}-{0}中{0}国".format(chr(code)))


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"aж3 .'-\n，々𠀀的了人\u0301\ufe0f❤", "'t", "'re", "北京", "大学", "한"])).map(
        "".join
    )
)
def test_kernel_matches_the_unicode_pattern_on_mixed_scripts(text):
    assert_kernel_matches_pattern(text)


@given(
    st.lists(st.lists(st.sampled_from([*"aZ3 .'-=*!é€\xa0\x7ftsdmrvel", "'t", "'re", "'ll"])).map("".join))
)
def test_kernels_match_the_saved_latin_pattern(texts):
    corpus = Tokenizer().encode(texts)
    pattern = Tokenizer().get_state()["patterns"][0]
    expected = [token for text in texts for token in re.findall(pattern, text.lower())]
    assert [corpus.words[index] for index in corpus.word_ids] == expected
    assert corpus.words == list(dict.fromkeys(expected))


def test_word_ids_are_independent_of_batch_size(monkeypatch):
    records = ["B a b", "", {"tokens": ["", "a", "Ж"]}, "ж c a"]
    for size in (1, 20, 1000):
        monkeypatch.setattr("pyg_textgnn.text.tokenizer.BATCH_CHARACTERS", size)
        corpus = Tokenizer().encode(records)
        assert corpus.words == ["b", "a", "", "ж", "c"]
        assert corpus.word_ids.tolist() == [0, 1, 0, 2, 1, 3, 3, 4, 1]
        assert corpus.cases.tolist() == [1, 0, 0, 0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("text", ["so I DON'T Like iPods 4 X9Y", "уже Я НЕТ Да мГу 中 İKİ"])
def test_capitalization_is_recorded_for_each_token(text):
    expected = [0, 1, 2, 1, 3, 0, 2]
    for record in (text, {"tokens": text.split()}, {"sentences": text.split(" ", 1)}):
        assert Tokenizer().encode([record]).cases.tolist() == expected
        assert Tokenizer(3).encode([record]).cases.tolist() == expected[:3]
        assert Tokenizer(3, "tail").encode([record]).cases.tolist() == expected[-3:]
    assert Tokenizer(split=str.split).encode([text]).cases.tolist() == expected
    assert not Tokenizer(split=lambda text: text.lower().split()).encode([text]).cases.any()


@given(st.lists(st.sampled_from("\u0301\u0316\u0323\u0344\u0f73\u093e\u0e48"), min_size=25, max_size=80))
def test_long_mark_sequence_matches_nfc(marks):
    text = "ậ" + "".join(marks) + "e"
    assert normalize_text(text) == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize("marks", ["\u0301\u0316", "\u0f73\u0f75"])
def test_long_mark_sequence_is_one_token(marks):
    assert Tokenizer()("a" + marks * 50_000).offsets.tolist() == [[0, 100_001]]


@given(texts, st.integers(1, 6), st.sampled_from(["head", "tail"]))
def test_truncation_keeps_the_head_or_tail(text, limit, keep):
    full, truncated = Tokenizer()(text), Tokenizer(limit, keep)(text)
    part = slice(limit) if keep == "head" else slice(-limit, None)
    assert truncated.tokens == full.tokens[part]
    assert truncated.offsets.tolist() == full.offsets[part].tolist()


@pytest.mark.parametrize("tokenizer", [Tokenizer(), Tokenizer(30), Tokenizer(30, "tail")])
def test_chunked_scanning_gives_the_same_document(tokenizer, monkeypatch):
    text = "It's a café, isn't it? 我们在北京。 " * 9
    tokens, offsets = tokenizer(text).tokens, tokenizer(text).offsets
    monkeypatch.setattr("pyg_textgnn.text.scanner._CHUNK_CHARACTERS", 7)
    assert tokenizer(text).tokens == tokens
    assert np.array_equal(tokenizer(text).offsets, offsets)


def test_length_limit_applies_after_truncation(monkeypatch):
    monkeypatch.setattr("pyg_textgnn.text.tokenizer.MAX_DOCUMENT_TOKENS", 5)
    assert len(Tokenizer()("word " * 5)) == len(Tokenizer(5, "tail")("word " * 9)) == 5
    with pytest.raises(InputError, match=r"Row 1 .* limit of 5 tokens"):
        Tokenizer().encode(["a", "word " * 6])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mr. Lee left. He ran!", ["mr . lee left .", "he ran !"]),
        ("mr. lee left in 1990. he ran", ["mr . lee left in 1990 .", "he ran"]),
        ("Title\r\n\r\nOne line\nand more", ["title", "one line and more"]),
        ("他说：“你好。”我们走！好", ["他 说 ： “ 你好 。 ”", "我们 走 ！", "好"]),
        ("a<br>b<br /> <br/>c\n。。d", ["a < br > b < br / > < br / >", "c 。 。", "d"]),
        ("no punctuation at all", ["no punctuation at all"]),
        ("", []),
    ],
)
def test_sentence_segmentation(text, expected):
    assert get_sentences(Tokenizer()(text)) == expected


@pytest.fixture(scope="module")
def sentence_splitters():
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

    parameters = PunktParameters()
    parameters.abbrev_types = set(ABBREVIATIONS)
    return MemoizedPunkt(ABBREVIATIONS), PunktSentenceTokenizer(parameters)


SENTENCE_FRAGMENTS = [
    *["Mr", "etc", "U.S", "e.g", "so", "It", "J", "x", "7", "1990", "É", "ж", "٣", "中", "--", ". ", ". "],
    *"...   ??!\"')(]”«-,;_@\n\t\xa0\x1c\u3000\0\udfff",
]


@pytest.mark.slow
@settings(max_examples=500)
@given(text=st.lists(st.sampled_from(SENTENCE_FRAGMENTS), min_size=5, max_size=40).map("".join))
@example(text=' ?! No. ?! "Yes." ) So.)-- J. Lee, ex-Gov. Roe. In 1990. it . . . ended.")')
@example(text=" ".join(f"{word}. Then {word.title()}. so x{word}. It" for word in ABBREVIATIONS))
@example(text="a/" * 100 + ". The end")
def test_memoized_sentence_ends_match_punkt(sentence_splitters, text):
    memoized, punkt = sentence_splitters
    expected = {end for _, end in punkt.span_tokenize(text)}
    assert set(memoized.find_ends(text)) - {0} == expected


@pytest.mark.slow
@given(st.lists(st.sampled_from(["so", "It", "7", "<br>", *" .?!。।\n\x1c"]), max_size=8).map("".join))
def test_single_sentence_shortcut_keeps_the_boundaries(text):
    actual = Tokenizer()(text).sentence_ptr.tolist()
    with patch("pyg_textgnn.text.tokenizer.may_have_inner_boundary", return_value=True):
        assert actual == Tokenizer()(text).sentence_ptr.tolist()


@pytest.mark.parametrize(
    "record",
    [
        {"sentences": ["A b", "", "c d e"]},
        {"sentences": [["A", "b"], ["c", "d", "e"]], "text": "A  b c d e"},
        {"sentences": ["A b", "c d e"], "tokens": np.array(["A", "b", "c", "d", "e"])},
    ],
)
def test_presegmented_sentences(record):
    assert get_sentences(Tokenizer()(record)) == ["a b", "c d e"]
    assert get_sentences(Tokenizer(4, "tail")(record)) == ["b", "c d e"]
    assert get_original_tokens(Tokenizer(3)(record)) == ["A", "b", "c"]


@pytest.mark.parametrize(
    ("text", "tokens", "expected"),
    [
        ("New York's big", ["New York", "'s", "big"], ["New York", "'s", "big"]),
        ("That is a cat", ["a", "cat"], ["a", "cat"]),
        ("He was here to be", ["he", "be", "here", "to", "be"], ["He", "was", "here", "to", "be"]),
        ('Say "hi" now', ["say", "``", "hi", "''", "now"], ["Say", '"', "hi", '"', "now"]),
        ("我们在北京", ["我们", "北京"], ["我们", "北京"]),
        ("Abcd", ["ab", "bc", "cd"], ["Ab", "bc", "cd"]),
    ],
)
def test_external_tokens_are_aligned_with_the_text(text, tokens, expected):
    assert get_original_tokens(Tokenizer()({"text": text, "tokens": tokens})) == expected
    assert get_original_tokens(Tokenizer(split=lambda _: tokens)(text)) == expected


@given(texts, st.lists(st.sampled_from(FRAGMENTS), max_size=8))
def test_aligned_offsets_are_sorted_and_in_bounds(text, tokens):
    offsets = Tokenizer()({"text": text, "tokens": tokens}).offsets
    assert len(offsets) == len(tokens)
    assert all(0 <= start <= end <= len(text) for start, end in offsets)
    assert (np.diff(offsets, axis=0) >= 0).all()


@pytest.mark.parametrize(
    "invalid",
    [
        3,
        b"a",
        ["a"],
        {"body": "a"},
        {"tokens": "a b"},
        {"sentences": [1]},
    ],
)
def test_invalid_record_error_includes_the_row(invalid):
    with pytest.raises(InputError, match="Row 1 "):
        Tokenizer().encode(["fine", invalid])


def test_missing_value_is_an_empty_text():
    assert Tokenizer().encode([None, float("nan"), pd.NA, {"text": None}, "nan"]).lengths.tolist() == [
        0,
        0,
        0,
        0,
        1,
    ]


@pytest.mark.parametrize("invalid", ["one text", {"text": ["a"]}, pd.DataFrame({"text": ["a"]}), None])
def test_non_sequence_input_is_rejected(invalid):
    with pytest.raises(InputError, match="list of texts"):
        Tokenizer().encode(invalid)


@pytest.mark.parametrize(
    "settings", [{"max_tokens": 0}, {"max_tokens": 1.5}, {"keep": "middle"}, {"split": "x"}]
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(InputError):
        Tokenizer(**settings)


def test_saved_patterns_override_the_defaults():
    state = json.loads(json.dumps(Tokenizer(5).get_state()))
    assert Tokenizer.from_state(state)("A-b c d e").tokens == ["a", "-", "b", "c", "d"]
    state["patterns"][1], state["abbreviations"] = r"(\S+)", ["xyz"]
    assert get_sentences(Tokenizer.from_state(state)("A-b xyz. Mr. Lee")) == ["a-b xyz. mr.", "lee"]


def test_custom_tokenizer_is_required_on_load():
    state = Tokenizer(split=str.split).get_state()
    assert Tokenizer.from_state(state, str.split)("A-b c").tokens == ["a-b", "c"]
    with pytest.raises(InputError, match="tokenizer="):
        Tokenizer.from_state(state)


def test_tokenizing_english_imports_no_slow_module():
    code = "import sys, pyg_textgnn.text as t; t.Tokenizer().encode(['Hi. Ho.']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "nltk", "rjieba"} & set(modules)


def test_dotted_capital_i_lowercases_to_i_except_in_stored_models():
    text = "İyi I\u0307yi iyi"
    corpus = Tokenizer().encode([text])
    assert corpus.words == ["iyi"]
    assert corpus.get_document(0).offsets.tolist() == [[0, 3], [4, 8], [9, 12]]
    state = Tokenizer().get_state()
    assert Tokenizer.from_state(state)(text).tokens == ["iyi"] * 3
    del state["legacy"]
    assert Tokenizer.from_state(state)(text).tokens == ["i\u0307yi", "i\u0307yi", "iyi"]


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
def test_dataframe_columns_are_accepted_and_tables_rejected(library):
    module = pytest.importorskip(library)
    table = (module.table if library == "pyarrow" else module.DataFrame)({"text": ["a b", None, "c"]})
    corpus = Tokenizer().encode(table["text"])
    assert (corpus.words, corpus.lengths.tolist()) == (["a", "b", "c"], [2, 0, 1])
    with pytest.raises(InputError, match="one column of a table"):
        Tokenizer().encode(table)


def test_pad_empty_gives_an_empty_record_one_token_for_its_fields():
    tokenizer = Tokenizer.from_state(Tokenizer(pad_empty=True).get_state())
    corpus = tokenizer.encode([{"text": " ", "year": 1}, {"text": None, "year": 2}, "", {"text": "a b"}])
    assert corpus.lengths.tolist() == [1, 1, 0, 2]
    document = corpus.get_document(1)
    assert (document.tokens, document.fields["year"]) == ([""], 2)
    assert (document.offsets.tolist(), document.sentence_ptr.tolist()) == ([[0, 0]], [0, 1])
