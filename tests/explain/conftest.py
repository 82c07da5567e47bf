import random
from functools import cache

import pytest

from pyg_textgnn import HANClassifier, TextGNNClassifier

KEYWORDS = {"fruit": "apple", "metal": "copper", "tree": "birch"}
FILLERS = "the a of some near very old new small large house road river field we saw".split()  # noqa: SIM905


def generate_documents(count, seed):
    """Three sentences of filler, in which one keyword determines the label."""
    rng, texts, labels = random.Random(seed), [], []
    for label in rng.choices(list(KEYWORDS), k=count):
        sentences = [rng.choices(FILLERS, k=5) for _ in range(3)]
        rng.choice(sentences)[rng.randrange(5)] = KEYWORDS[label]
        texts.append(" ".join(" ".join(words).capitalize() + "." for words in sentences))
        labels.append(label)
    return texts, labels


@pytest.fixture(scope="session")
def train_set():
    return generate_documents(150, 0)


@pytest.fixture(scope="session")
def test_set():
    """Texts, their labels and their keywords."""
    texts, labels = generate_documents(12, 1)
    return texts, labels, [KEYWORDS[label] for label in labels]


@pytest.fixture(scope="session")
def get_classifier(train_set):
    """Return a function that fits and caches a small model: `"default"`, `"passage"` or `"han"`."""

    @cache
    def get_classifier(name):
        estimator_class, settings = (
            (HANClassifier, {}) if name == "han" else (TextGNNClassifier, {"preset": name})
        )
        return estimator_class(
            hidden_channels=16, epochs=6, batch_size=16, lr=0.02, device="cpu", **settings
        ).fit(*train_set)

    return get_classifier
