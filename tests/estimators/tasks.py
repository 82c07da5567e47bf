"""Synthetic classification tasks, and small model configurations for them."""

import random
from functools import partial

import torch

from pyg_textgnn import HANClassifier, TextGNNClassifier, TextGNNRegressor

FILLER = ["the", "a", "of", "it", "was", "and", "very", "some", "that", "then"]
TOPICS = {
    "food": ["bread", "soup", "cheese"],
    "sport": ["goal", "match", "team"],
    "tech": ["chip", "code", "wifi"],
}
EDGE_CASE_TEXTS = ["", " \n", "zzz qqq", "🦜🦜", "soup", "team . " * 100]

# With so few words, many texts would be near-duplicates by chance.
SMALL_SETTINGS = {"near_copies": False, "hidden_channels": 8, "epochs": 1, "batch_size": 8, "device": "cpu"}
CLASSIFIER_FACTORIES = {
    "default": partial(TextGNNClassifier, **SMALL_SETTINGS),
    "passage": partial(TextGNNClassifier, preset="passage", **SMALL_SETTINGS),
    "han": partial(HANClassifier, **SMALL_SETTINGS),
}
make_gnn_classifier = partial(CLASSIFIER_FACTORIES["default"], lexical=False)
make_regressor = partial(TextGNNRegressor, **SMALL_SETTINGS)
CONVERGENT_SETTINGS = {"epochs": 6, "lr": 0.02, "hidden_channels": 32}


def make_document(rng, *topics):
    words = rng.choices(FILLER, k=rng.randint(2, 6)) + [
        w for t in topics for w in rng.choices(TOPICS[t], k=3)
    ]
    rng.shuffle(words)
    return " ".join(words[:3]) + ". " + " ".join(words[3:]).capitalize() + "."


def make_task(size=24, seed=0, topics=tuple(TOPICS)):
    rng, labels = random.Random(seed), [topics[i % len(topics)] for i in range(size)]
    return [make_document(rng, label) for label in labels], labels


def make_multilabel_task(size=24, seed=0):
    rng = random.Random(seed)
    tags = [sorted(rng.sample(list(TOPICS), 1 + i % 2)) for i in range(size)]
    return [make_document(rng, *row) for row in tags], tags


def make_regression_task(size=24, seed=0):
    texts, labels = make_task(size, seed)
    return texts, [{"food": 10, "sport": 30, "tech": 20}[label] for label in labels]


def make_span_task(size=24, seed=0):
    """Each record has two spans, of which each is a document of `make_task`."""
    (first_texts, first_labels), (second_texts, second_labels) = (
        make_task(size, seed),
        make_task(size + 1, seed + 100),
    )
    records = [
        {
            "text": f"{first} {second}",
            "spans": [[0, len(first)], [len(first) + 1, len(first) + 1 + len(second)]],
        }
        for first, second in zip(first_texts, second_texts[1:], strict=True)
    ]
    return records, list(map(list, zip(first_labels, second_labels[1:], strict=True)))


def have_equal_weights(first, second):
    ours, theirs = first.network_.state_dict(), second.network_.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def save_and_load(model, directory, **code):
    model.save(directory)
    return type(model).load(directory, device="cpu", **code)
