import math
import random
from collections import Counter
from itertools import combinations, pairwise, product

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from pyg_textgnn.text import Tokenizer, Vocabulary
from pyg_textgnn.text.deduplication import find_duplicates

WORDS = ["".join(letters) for letters in product("abcdefghijkl", repeat=3)]
FREQUENCIES = [1 / rank for rank in range(1, len(WORDS) + 1)]


@pytest.fixture
def rng():
    return random.Random(0)


def generate_sentence(rng, length):
    return " ".join(rng.choices(WORDS, FREQUENCIES, k=length))


def generate_name(rng):
    return "".join(rng.choices("mnopqrstuvwxyz", k=6))


def edit_words(text, rng):
    words = text.split()
    for index in rng.sample(range(len(words)), len(words) // 20):
        words[index] = generate_name(rng)
    return " ".join(words)


def find_clusters(texts):
    return find_duplicates(Tokenizer().encode(texts)).near


def test_ids_are_numbered_in_order_of_first_occurrence():
    texts = ["A b", "c", "a  B", "", "b a", "please send my parcel 17", "", "please send my parcel 99"]
    corpus = Tokenizer().encode(texts)
    found = find_duplicates(corpus)
    assert found.exact.tolist() == [0, 1, 0, 2, 3, 4, 2, 5]
    assert found.near.tolist() == [0, 1, 0, 2, 3, 4, 2, 4]
    assert find_duplicates(corpus.select([7, 1, 5])).near.tolist() == [0, 1, 0]
    assert find_duplicates(corpus.select([])).near.tolist() == []


@pytest.mark.parametrize("length", [20, 300])
@pytest.mark.parametrize(
    "perturb",
    [
        lambda text, rng: f"{text} ticket #{rng.randrange(10**5)}",
        lambda text, rng: f"[2024-{rng.randrange(12)}-{rng.randrange(28)}] {text}",
        lambda text, rng: (
            f"{rng.choice(['Hi', 'Dear', 'Good morning'])} {generate_name(rng)}, "
            f"{text} Yours, {generate_name(rng)}"
        ),
        edit_words,
    ],
    ids=["number", "date", "names", "edit"],
)
def test_only_near_duplicates_are_clustered(rng, perturb, length):
    originals = [generate_sentence(rng, length) for _ in range(100)]
    clusters = find_clusters([perturb(text, rng) for text in originals * 4])
    assert clusters.tolist() == list(range(100)) * 4


@pytest.mark.parametrize("disclaimers", [1, 5])
def test_boilerplate_does_not_link_texts(rng, disclaimers):
    endings = [generate_sentence(rng, 100) for _ in range(disclaimers)]
    assert (
        len(set(find_clusters([f"{generate_sentence(rng, 15)} {ending}" for ending in endings * 100])))
        == 100 * disclaimers
    )


def test_templates_do_not_link_texts(rng):
    texts = [f"what is the capital of {generate_name(rng)} ?" for _ in range(100)]
    texts += [f"my card number is {rng.randrange(10**16)}" for _ in range(100)]
    assert len(set(find_clusters(texts))) == 200


def test_chain_of_overlapping_texts_is_not_a_cluster(rng):
    words = [generate_name(rng) for _ in range(1100)]
    assert (
        len(set(find_clusters([" ".join(words[start : start + 40]) for start in range(0, 1000, 10)]))) == 100
    )


def test_search_matches_brute_force(rng):
    originals = [generate_sentence(rng, 30).split() for _ in range(75)]
    texts = [words[: rng.randrange(5, 30)] + generate_sentence(rng, 8).split() for words in originals * 2]
    pairs = [set(pairwise(words)) for words in texts]
    counts = Counter(pair for selected in pairs for pair in selected)
    weight = {pair: max(0, math.log(15 / max(count, 4))) for pair, count in counts.items()}
    totals = [sum(map(weight.get, selected)) for selected in pairs]
    links = np.zeros((150, 150), bool)
    for i, j in combinations(range(150), 2):
        shared = [weight[pair] for pair in pairs[i] & pairs[j] if weight[pair]]
        links[i, j] = 2 * sum(shared) / (totals[i] + totals[j]) >= max(0.5, 1 - len(shared) / 10)
    assert 20 < links.sum() < 55
    assert find_clusters(list(map(" ".join, texts))).tolist() == connected_components(links)[1].tolist()


def test_duplicate_groups_join_forwards_and_quotations_and_views_inherit_them():
    message = "Hello, my card 4111222233334444 was blocked yesterday at the station"
    replies = [
        " ".join(f"{prefix}{letter}" for letter in "abcdefghijklmnopqrstuvwxyz" * 3) for prefix in "xy"
    ]
    texts = [
        message,
        "a good film",
        f"Fwd: {message}",
        *(f"{reply} > {message} bye" for reply in replies),
        "",
    ]
    corpus = Tokenizer().encode(texts)
    assert corpus.duplicate_groups.tolist() == [0, 1, 0, 0, 0, 2]
    assert corpus.duplicate_groups.dtype == np.int64
    assert corpus.select([5, 3, 4]).duplicate_groups.tolist() == [2, 0, 0]
    assert find_duplicates(corpus.select(slice(6))) is find_duplicates(corpus)
    assert "4111222233334444" not in Vocabulary.build(corpus, private_numbers=True).words
    assert Tokenizer(legacy=True).encode(texts).duplicate_groups.tolist() == list(range(6))
    assert Tokenizer().encode([]).duplicate_groups.tolist() == []
