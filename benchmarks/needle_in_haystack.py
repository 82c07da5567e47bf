"""A needle-in-a-haystack task: the label depends on a short passage inside a long text."""

from pathlib import Path

import numpy as np

from benchmarks.corpora import Corpus, Split, read_corpus

EVIDENCE, FILLER = "r8_raw", "imdb"
TRAIN_DOCUMENTS, TEST_DOCUMENTS = 2000, 1000


def build_haystack_corpus(directory: Path, num_words: int) -> Corpus:
    """Insert fixed news documents into `num_words` words of reviews. The splits share no review."""
    evidence, filler = read_corpus(directory, EVIDENCE), read_corpus(directory, FILLER)
    return Corpus(
        insert_into_filler(evidence.train.sample(TRAIN_DOCUMENTS), filler.train, num_words),
        insert_into_filler(evidence.test.sample(TEST_DOCUMENTS), filler.test, num_words),
    )


def insert_into_filler(evidence: Split, filler: Split, num_words: int) -> Split:
    """Insert each `evidence` text at a random position in `num_words` words sampled from `filler`."""
    rng, texts = np.random.default_rng(0), []
    for text in evidence.texts:
        words: list[str] = []
        while len(words) < num_words:
            words += filler.texts[rng.integers(len(filler.texts))].split()
        position = rng.integers(num_words + 1)
        texts.append(" ".join([*words[:position], text, *words[position:num_words]]))
    return Split(texts, evidence.y)
