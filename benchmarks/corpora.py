"""Labeled corpora: read from a directory, built into the library, or generated."""

import gzip
import json
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.preprocessing import LabelEncoder, MultiLabelBinarizer

VOCABULARY_SIZE = 30_000


class Split(NamedTuple):
    texts: list[Any]  # Strings, or dicts where the corpus has more fields than a text and a label.
    y: np.ndarray  # Class ids, or a 0/1 matrix of labels.

    def sample(self, count: int, seed: int = 0) -> "Split":
        """Return a random sample of at most `count` documents."""
        rows = np.random.default_rng(seed).permutation(len(self.y))[:count]
        return Split([self.texts[row] for row in rows], self.y[rows])


class Corpus(NamedTuple):
    train: Split
    test: Split
    validation: Split | None = None
    groups: list[str] | None = None  # The group of each training document.
    test_groups: list[str] | None = None
    classes: Sequence[Any] = ()  # The label of each class id.

    @property
    def fields(self) -> list[str]:
        first = self.train.texts[0]
        return [] if isinstance(first, str) else list(first)

    @property
    def span_fields(self) -> list[str]:
        """The names of the fields that hold the classified spans."""
        return [field for field in ("e1", "e2", "aspect") if field in self.fields]

    @property
    def is_multilabel(self) -> bool:
        return self.train.y.ndim == 2

    @property
    def is_chinese(self) -> bool:
        letters = [
            letter for text in self.train.sample(200).texts for letter in str(text) if letter.isalpha()
        ]
        return 2 * sum("一" <= letter <= "鿿" for letter in letters) > len(letters)


def list_corpora(directory: Path) -> list[str]:
    """Return the names of the corpora in `directory`, by ascending size."""
    files = sorted(directory.glob("*/train.jsonl.gz"), key=lambda path: path.stat().st_size)
    return [path.parent.name for path in files]


@lru_cache(maxsize=1)
def read_corpus(directory: Path, name: str) -> Corpus:
    """Read `directory/name/{train,test,val}.jsonl.gz`, or the built-in `sotu` or `sotu-addresses`."""
    groups = test_groups = None
    if name.startswith("sotu") and not (directory / name).is_dir():
        from pyg_textgnn.io import read_labelled

        train, test = (read_labelled(name, split=split) for split in ("train", "test"))
        texts = [
            [r if isinstance(r, str) else r["text"] for r in dataset.records] for dataset in (train, test)
        ]
        labels = [train.labels, test.labels]
        groups = train.groups
        test_groups = test.groups
    else:
        paths = [directory / name / f"{split}.jsonl.gz" for split in ("train", "test", "val")]
        split_rows = [_read_rows(path) for path in (paths if paths[2].exists() else paths[:2])]
        labels = [[row.pop("label") for row in rows] for rows in split_rows]
        texts = [[row if len(row) > 1 else row["text"] for row in rows] for rows in split_rows]
    encoder = MultiLabelBinarizer() if isinstance(labels[0][0], list) else LabelEncoder()
    encoder.fit(list(chain(*labels)))
    splits = map(Split, texts, map(encoder.transform, labels))
    return Corpus(*splits, groups=groups, test_groups=test_groups, classes=encoder.classes_.tolist())


def _read_rows(path: Path) -> list[dict[str, Any]]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return list(map(json.loads, file))


@cache
def generate_vocabulary() -> np.ndarray:
    syllables = list(map("".join, product("bdfgklmnprstvz", "aeiou")))
    words = chain.from_iterable(product(syllables, repeat=size) for size in (1, 2, 3))
    return np.array(list(map("".join, words))[:VOCABULARY_SIZE], object)


def generate_documents(count: int, length: int, seed: int = 0) -> Iterator[tuple[str, int]]:
    """Yield texts of `length` Zipf-distributed words with binary labels. 5% of words depend on the label."""
    rng, words = np.random.default_rng([seed, length]), generate_vocabulary()
    for label in (i % 2 for i in range(count)):
        ranks = (len(words) ** rng.random(length)).astype(int) - 1
        is_informative = rng.random(length) < 0.05
        ranks[is_informative] = 1000 + 10 * label + ranks[is_informative] % 10
        yield " ".join(words[ranks].tolist()), label


def generate_split(count: int, length: int, seed: int = 0) -> Split:
    texts, labels = zip(*generate_documents(count, length, seed), strict=True)
    return Split(list(texts), np.array(labels))


def write_generated_corpus(path: Path, count: int, length: int, seed: int = 0) -> Path:
    """Write generated documents as JSON Lines, one at a time."""
    with path.open("w", encoding="utf-8") as file:
        for text, label in generate_documents(count, length, seed):
            file.write(json.dumps({"text": text, "label": "ab"[label]}) + "\n")
    return path
