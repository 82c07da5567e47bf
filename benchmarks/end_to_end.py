"""Time `fit` and `predict` of the default model from strings, twice in one process.

The first run includes compiling whatever is not in Triton's and Numba's caches.

    python -m benchmarks.end_to_end CORPORA --corpus imdb --device cuda
"""

import argparse
from functools import partial

from benchmarks.corpora import read_corpus
from benchmarks.results import Record, Results, make_parser
from benchmarks.tables import format_table
from benchmarks.timing import time_call
from pyg_textgnn import TextGNNClassifier


def measure_run(args: argparse.Namespace) -> Record:
    corpus = read_corpus(args.directory, args.corpus)
    classifier = TextGNNClassifier(device=args.device, verbose=False)
    _, fit_seconds = time_call(classifier.fit, *corpus.train)
    predictions, predict_seconds = time_call(classifier.predict, corpus.test.texts)
    return {
        "fit": fit_seconds,
        "training epochs": sum(entry["seconds"] for entry in classifier.history_),
        "predict": predict_seconds,
        "accuracy": 100 * float((predictions == corpus.test.y).mean()),
    }


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--corpus", default="imdb")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(argv)
    results = Results("end_to_end", args)
    for run in ("first", "second"):
        results.measure(
            {"corpus": args.corpus, "device": args.device, "run": run}, partial(measure_run, args)
        )
    rows = [
        [f"{x:.1f}" if isinstance(x, float) else x for x in record.values()]
        for record in results.read_records()
    ]
    header = ["corpus", "device", "run", "fit, s", "of which epochs, s", "predict, s", "accuracy, %"]
    results.publish(format_table("The default model from strings", header, rows))


if __name__ == "__main__":
    main()
