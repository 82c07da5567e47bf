import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyg_textgnn import TextToGraph
from pyg_textgnn.graph import check_edge_type
from pyg_textgnn.pretrained.encoder import Encoder
from pyg_textgnn.pretrained.subword_limit import SubwordLimit
from pyg_textgnn.text import Tokenizer
from pyg_textgnn.text.deduplication import find_duplicates, find_split_groups
from pyg_textgnn.text.pairs import get_token_types
from pyg_textgnn.utils.errors import InputError


def make_pair(first, second):
    return {"text": first, "text_pair": second}


def get_edges(graph, edge_type):
    return sorted(map(tuple, graph.edge_index[:, graph.edge_type == edge_type].T.tolist()))


TEXTS = st.lists(st.sampled_from("abcde"), max_size=8).map(" ".join)
PAIRS = st.lists(st.builds(make_pair, TEXTS, TEXTS), min_size=1, max_size=4)


def test_document_has_sides_offsets_and_a_sentence_boundary():
    record = make_pair("Cats sleep", "Dogs bark. Cats")
    for document in (Tokenizer()(record), Tokenizer().encode([record]).get_document(0)):
        assert document.sides.tolist() == [0, 0, 1, 1, 1, 1]
        assert [document.text[a:b] for a, b in document.offsets] == [
            "Cats",
            "sleep",
            "Dogs",
            "bark",
            ".",
            "Cats",
        ]
        assert document.sentence_ptr.tolist() == [0, 2, 5, 6]
        assert document.slice_tokens(1, 4).sides.tolist() == [0, 1, 1]


@given(PAIRS)
def test_token_types_match_set_membership(records):
    expected = []
    for first, second in ((record["text"].split(), record["text_pair"].split()) for record in records):
        expected += [int(word in second) for word in first] + [2 + (word in first) for word in second]
    assert get_token_types(Tokenizer(pairs="require").encode(records)).tolist() == expected


@pytest.mark.parametrize(
    ("first", "second", "keep", "expected"),
    [
        ("abcdefghij", "xyz", "head", "abcdexyz"),
        ("abcdefghij", "xyz", "tail", "fghijxyz"),
        ("uvwxyz", "abcdefghij", "tail", "uvwxyzij"),
        ("abcdefghij", "stuvwxyz", "head", "abcdstuv"),
        ("abcdefg", "z", "head", "abcdefgz"),
    ],
)
def test_truncation_keeps_the_shorter_text(first, second, keep, expected):
    document = Tokenizer(8, keep)(make_pair(" ".join(first), " ".join(second)))
    assert "".join(document.tokens) == expected
    assert "".join(document.text[a:b] for a, b in document.offsets) == expected


@pytest.mark.parametrize("keep", ["head", "tail"])
def test_subword_limit_keeps_the_shorter_text(tiny_bert, keep):
    encoder = Encoder(tiny_bert)
    tokenizer = Tokenizer(keep=keep)
    tokenizer.limit = SubwordLimit(encoder, 12)
    document = tokenizer(make_pair("the cat " * 20, "dog soup"))
    assert document.tokens[document.pair_start :] == ["dog", "soup"]
    ((ids, _),) = encoder.tokenize_documents([document])
    assert len(ids) + encoder.special_count == 12


def test_encoder_input_matches_the_hugging_face_pair_encoding(tiny_bert):
    encoder = Encoder(tiny_bert)
    inputs = []
    encoder.model.register_forward_pre_hook(lambda _, args, kwargs: inputs.append(kwargs), with_kwargs=True)
    encoder.compute_states(Tokenizer().encode([make_pair("the cat", "dog soup")]))
    for name, values in encoder.tokenizer("the cat", "dog soup").items():
        assert inputs[0][name].tolist() == [values]


@pytest.mark.parametrize(
    ("mode", "record", "message"),
    [
        ("require", "text", 'has no "text_pair"'),
        ("reject", make_pair("a", "b"), "trained on single texts"),
        ("auto", make_pair("a", 3), '"text_pair" must be a str'),
        ("auto", ("a", "b"), "for a pair"),
    ],
)
def test_invalid_record_error_names_the_row(mode, record, message):
    with pytest.raises(InputError, match=f"Row 1 .*{message}"):
        Tokenizer(pairs=mode).encode([make_pair("a", None), record])


def test_tokenizer_of_an_earlier_release_ignores_the_second_text():
    state = Tokenizer().get_state()
    del state["pairs"]
    assert Tokenizer.from_state(state)(make_pair("a b", "c")).tokens == ["a", "b"]


def test_edges_cross_the_boundary_only_between_equal_words():
    record = make_pair("a b a a", "c a a")
    graph = TextToGraph(["sequential", "shared_word"]).fit([record])(record)
    assert [(a, b) for a, b in get_edges(graph, 0) if a < b] == [(0, 1), (1, 2), (2, 3), (4, 5), (5, 6)]
    assert get_edges(graph, 1) == [(0, 5), (2, 6), (3, 6), (5, 0), (6, 2), (6, 3)]
    assert get_edges(graph, 2) == [(1, 4), (4, 1)]


@pytest.mark.parametrize("spec", ["shared_word", "sequential", "window:2", "sentence"])
def test_edge_types_satisfy_the_contract_on_pairs(spec):
    check_edge_type(spec, [make_pair("a b. a c d", "c a"), make_pair("", "a"), make_pair("b", "")])


def test_shared_word_edge_count_is_linear():
    record = make_pair("a b " * 3000, "a c " * 2000)
    assert TextToGraph(["shared_word"]).fit([record])(record).num_edges == 2 * 3000


def test_duplicates_match_in_both_texts():
    records = [make_pair("a b", "c"), make_pair("a", "b c"), make_pair("A b", "C"), make_pair("a b", "d")]
    assert find_duplicates(Tokenizer().encode(records)).exact.tolist() == [0, 1, 0, 2]


@pytest.mark.parametrize("near_duplicates", [True, False])
@pytest.mark.parametrize("contract_count", [4, 30])
def test_split_groups_are_the_contracts(near_duplicates, contract_count):
    contracts = np.arange(contract_count).repeat(17)
    records = [make_pair(f"c{c} " * 9, f"h{row % 17}") for row, c in enumerate(contracts)]
    groups = find_split_groups(Tokenizer().encode(records), near_duplicates)
    assert np.array_equal(groups[:, None] == groups, contracts[:, None] == contracts)


def test_chain_or_common_text_does_not_form_one_group():
    chain = [make_pair(f"s{row}", f"s{row + 1}") for row in range(200)]
    assert 1 < np.bincount(find_split_groups(Tokenizer().encode(chain))).max() <= 4
    common = [make_pair("one long text for all rows", f"s{row}") for row in range(200)]
    assert len(set(find_split_groups(Tokenizer().encode(common)))) == 200
