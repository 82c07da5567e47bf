"""Test metrics of TextGNNRegressor, of its components, and of TF-IDF ridge regression with log length."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from benchmarks.corpora import Corpus, Split, read_corpus
from benchmarks.results import Record, Results, make_parser
from pyg_textgnn import TextGNNRegressor
from pyg_textgnn.labels.regression import RegressionEvaluation, RegressionTarget

RIDGE_ALPHAS = (0.3, 1.0, 3.0, 10.0)


def get_scores(corpus: Corpus, split: Split) -> np.ndarray:
    return np.array(corpus.classes, float)[split.y]


def measure_regressor(corpus: Corpus, vectors: Path | None) -> Record:
    validation = corpus.validation and (corpus.validation.texts, get_scores(corpus, corpus.validation))
    start = time.process_time()
    model = TextGNNRegressor(vectors=vectors).fit(
        corpus.train.texts, get_scores(corpus, corpus.train), validation
    )
    seconds = time.process_time() - start
    parts = model.part_scores(corpus.test.texts)
    evaluate = partial(RegressionEvaluation, model.target_, get_scores(corpus, corpus.test))
    component_r2 = {f"{name} r2": evaluate(scores[:, 0]).metrics["r2"] for name, scores in parts.items()}
    return evaluate(model.mix(parts)).metrics | component_r2 | {"CPU seconds": seconds}


def measure_ridge(corpus: Corpus) -> Record:
    """Choose the penalty and the rounding on a tenth of the training data, and refit on all of it."""
    is_pair = "text_pair" in corpus.fields
    fields = ["text", "text_pair"][: 1 + is_pair]
    records = [{"text": r} if isinstance(r, str) else r for r in corpus.train.texts + corpus.test.texts]
    y = get_scores(corpus, corpus.train)
    vectorizer = TfidfVectorizer(
        ngram_range=(1, 2), min_df=2, sublinear_tf=True, token_pattern=r"\w+|[^\w\s]"
    )
    vectorizer.fit(record[field] for record in records[: len(y)] for field in fields)
    blocks: list[Any] = [vectorizer.transform(record[field] for record in records) for field in fields]
    if is_pair:
        blocks = [blocks[0].multiply(blocks[1]), abs(blocks[0] - blocks[1])]
        for options in ({}, {"analyzer": "char_wb", "ngram_range": (2, 4)}):  # Cosine similarities.
            other = TfidfVectorizer(**options).fit(r[field] for r in records[: len(y)] for field in fields)
            first, second = (other.transform(record[field] for record in records) for field in fields)
            blocks.append(np.asarray(first.multiply(second).sum(axis=1)).reshape(-1, 1))
    lengths = np.log1p([[len(record[field].split()) for field in fields] for record in records])
    features = hstack([*blocks, lengths], "csr")
    validation, train = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 10])
    predictions = {
        alpha: Ridge(alpha).fit(features[train], y[train]).predict(features[validation])
        for alpha in RIDGE_ALPHAS
    }
    alpha = min(predictions, key=lambda alpha: np.square(predictions[alpha] - y[validation]).sum())
    target = RegressionTarget.from_labels(y).tune_rounding(predictions[alpha], y[validation])
    test_predictions = Ridge(alpha).fit(features[: len(y)], y).predict(features[len(y) :])
    return RegressionEvaluation(target, get_scores(corpus, corpus.test), test_predictions).metrics | {
        "alpha": alpha
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--corpora", nargs="+", default=["asap2", "stsb"])
    parser.add_argument("--vectors", type=Path, help="a file of pretrained word vectors")
    args = parser.parse_args()
    results = Results("regression", args)
    for name in args.corpora:
        corpus = read_corpus(args.directory, name)
        results.measure(
            {"corpus": name, "model": "default"},
            partial(measure_regressor, corpus, args.vectors),
            args.vectors,
        )
        results.measure({"corpus": name, "model": "ridge"}, partial(measure_ridge, corpus))
    rows = (
        ", ".join(
            f"{key} {value:.4g}" if isinstance(value, float) else value for key, value in record.items()
        )
        for record in results.read_records()
    )
    results.publish("\n".join(f"- {row}" for row in rows))


if __name__ == "__main__":
    main()
