"""fastText (Joulin et al. 2017) with word bigrams, for 50 epochs at learning rate 1, untuned."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator

from benchmarks.corpora import Split
from pyg_textgnn.text import Record, Tokenizer

THREAD_COUNT = 11  # Each thread initialises a tenth of the embeddings. With fewer, some stay uninitialized.
LABEL_PREFIX = "__label__"


class FastText(BaseEstimator):
    """A fastText classifier. Labels are class ids or a binary indicator matrix."""

    def __init__(self, random_state: int = 0) -> None:
        self.random_state = random_state

    def fit(self, texts: list[Record], labels: np.ndarray) -> Self:
        import fasttext

        train = Split(texts, np.asarray(labels)).sample(len(texts), self.random_state)
        lines = _tokenize_lines(train.texts)
        self.is_multilabel_ = train.y.ndim == 2
        self.num_classes_ = train.y.shape[1] if self.is_multilabel_ else train.y.max() + 1
        with TemporaryDirectory() as directory:
            path = Path(directory, "train.txt")
            with path.open("w", encoding="utf-8") as file:
                for line, y in zip(lines, train.y, strict=True):
                    classes = np.flatnonzero(y) if self.is_multilabel_ else [y]
                    print(*(f"{LABEL_PREFIX}{i}" for i in classes), line, file=file)
            self.model_ = fasttext.train_supervised(
                str(path),
                epoch=50,
                lr=1.0,
                wordNgrams=2,
                bucket=min(2_000_000, sum(map(len, lines))),  # At least several buckets per bigram.
                loss="ova" if self.is_multilabel_ else "softmax",
                thread=THREAD_COUNT,
                seed=self.random_state,
                verbose=0,
            )
        return self

    def predict(self, texts: list[Record]) -> np.ndarray:
        """Return the most probable class, and for multilabel data also those with probability above 0.5."""
        probabilities = np.zeros((len(texts), self.num_classes_))
        for row, line in zip(probabilities, _tokenize_lines(texts), strict=True):
            # Under NumPy 2, `model.predict` fails on a string, and gives wrong probabilities for a list.
            for value, label in self.model_.f.predict(line + "\n", -1, 0.0, "strict"):
                row[int(label.removeprefix(LABEL_PREFIX))] = value
        top_classes = probabilities.argmax(axis=1)
        if not self.is_multilabel_:
            return top_classes
        return (probabilities > 0.5) | (top_classes[:, None] == np.arange(self.num_classes_))


def _tokenize_lines(texts: list[Record]) -> list[str]:
    tokenizer = Tokenizer()
    return [" ".join(tokenizer(text).tokens) for text in texts]
