"""Test scores on text pairs: the default model, its two components, and a TF-IDF baseline.

The score is accuracy, or Spearman's correlation if the labels are floats. The baseline is one model per
second text if there are few, and otherwise one model of the shared words and of the words of each text alone.
"""

import gzip
import json
import re
import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from benchmarks.results import Results, make_parser
from benchmarks.tables import format_table
from pyg_textgnn import TextGNNClassifier, TextGNNRegressor

MAX_HYPOTHESES = 100
COLUMNS = ("corpus", "model", "network", "linear component", "baseline", "fit seconds")

Pairs = tuple[list[dict[str, str]], np.ndarray]


def read_pairs(path: Path) -> Pairs:
    """Return the two texts of each row, without any other field, and the labels."""
    with gzip.open(path, "rt", encoding="utf-8") as file:
        rows = list(map(json.loads, file))
    records = [{"text": row["text"], "text_pair": row["text_pair"]} for row in rows]
    return records, np.array([row["label"] for row in rows])


def extract_overlap_terms(record: dict[str, str]) -> list[str]:
    first, second = (set(re.findall(r"\w+", text.lower())) for text in record.values())
    groups = {"both": first & second, "first": first - second, "second": second - first}
    return [term for name, words in groups.items() for word in words for term in (name, f"{name}:{word}")]


def predict_baseline(train: Pairs, records: list[dict[str, str]]) -> np.ndarray:
    train_records, y = train
    linear = Ridge() if y.dtype.kind == "f" else LinearSVC()
    hypotheses = np.array([record["text_pair"] for record in train_records])
    if len(set(hypotheses)) > MAX_HYPOTHESES:
        model = make_pipeline(TfidfVectorizer(analyzer=extract_overlap_terms), linear)
        return model.fit(train_records, y).predict(records)
    texts = {record["text"]: None for record in train_records}
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2).fit(texts)
    train_features = vectorizer.transform(record["text"] for record in train_records)
    features = vectorizer.transform(record["text"] for record in records)
    predictions = np.empty(len(records), y.dtype)
    for hypothesis in set(hypotheses):
        linear.fit(train_features[hypotheses == hypothesis], y[hypotheses == hypothesis])
        is_selected = np.array([record["text_pair"] == hypothesis for record in records])
        predictions[is_selected] = linear.predict(features[is_selected])
    return predictions


def measure_corpus(directory: Path, vectors: str | None) -> dict[str, float]:
    train, validation, (records, y) = (
        read_pairs(directory / f"{split}.jsonl.gz") for split in ("train", "val", "test")
    )
    is_regression = y.dtype.kind == "f"
    model = (TextGNNRegressor if is_regression else TextGNNClassifier)(vectors=vectors)
    start = time.process_time()
    model.fit(*train, validation_data=validation)
    seconds = time.process_time() - start
    predictions = {"model": model.predict(records), "baseline": predict_baseline(train, records)}
    for name, scores in zip(COLUMNS[2:], model.part_scores(records).values(), strict=False):
        predictions[name] = scores.ravel() if is_regression else model.classes_[scores.argmax(axis=1)]
    return {
        name: 100 * float(spearmanr(values, y).statistic if is_regression else np.mean(values == y))
        for name, values in predictions.items()
    } | {"fit seconds": seconds}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--corpora", nargs="+", default=["sick", "stsb", "contract_nli"])
    parser.add_argument("--vectors", help="a file of pretrained word vectors")
    args = parser.parse_args()
    results = Results("pairs", args)
    for name in args.corpora:
        measure = partial(measure_corpus, args.directory / name, args.vectors)
        results.measure({"corpus": name}, measure, args.vectors)
    rows = [[row["corpus"], *(f"{row[name]:.1f}" for name in COLUMNS[1:])] for row in results.read_records()]
    results.publish(format_table("Text pairs", COLUMNS, rows))


if __name__ == "__main__":
    main()
