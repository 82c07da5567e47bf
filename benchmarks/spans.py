"""Accuracy and weighted F1 of the span classifier and of its linear baseline.

Each corpus is a directory with train.jsonl.gz, test.jsonl.gz and optionally val.jsonl.gz. A row has `text`,
`spans` and `label`, a list with one label for each span.
"""

import argparse
import gzip
import json
import logging
import time
from itertools import chain
from pathlib import Path
from typing import Any

from sklearn.metrics import accuracy_score, f1_score

from pyg_textgnn import TextGNNSpanClassifier


def read_split(path: Path) -> tuple[list[dict[str, Any]], list[list[str]]]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        rows = list(map(json.loads, file))
    return [{"text": row["text"], "spans": row["spans"]} for row in rows], [row["label"] for row in rows]


def print_scores(name: str, labels: list[list[str]], predicted: Any) -> None:
    true, predicted = list(chain(*labels)), list(predicted)
    f1 = f1_score(true, predicted, average="weighted")
    print(f"  {name}: accuracy {accuracy_score(true, predicted):.2%}, weighted F1 {f1:.2%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--vectors", help="a file of pretrained word vectors")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--baseline", action="store_true", help="run the linear baseline instead")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for directory in args.corpora:
        train, (records, labels) = (read_split(directory / f"{name}.jsonl.gz") for name in ("train", "test"))
        validation = read_split(path) if (path := directory / "val.jsonl.gz").exists() else None
        start = time.process_time()
        if args.baseline:
            from pyg_textgnn.experiments.baselines.svm import SpanSVM

            model: Any = SpanSVM().fit(*train)
        else:
            model = TextGNNSpanClassifier(vectors=args.vectors, random_state=args.seed).fit(
                *train, validation
            )
        print(f"{directory.name}: fit in {time.process_time() - start:.0f} CPU seconds")
        if args.baseline:
            print_scores("baseline", labels, chain(*model.predict(records)))
            continue
        scores = model.part_scores(records)
        print_scores("network", labels, model.classes_[scores["graph"].argmax(axis=1)])
        print_scores("ensemble", labels, model.decide(model.mix(scores)))


if __name__ == "__main__":
    main()
