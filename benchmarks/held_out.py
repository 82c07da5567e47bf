"""Score settings of the network on a held-out part of a training split, so that no choice sees test data.

Each seed trains on a random sample of `--documents`, and scores up to 3,000 of the others.

    python -m benchmarks.held_out CORPORA --corpus allsides_subset --documents 1200 \\
        --variants '{"batch_size": 5}' '{"batch_size": 16}'
"""

import argparse
import json
import time
from functools import partial
from itertools import product

import numpy as np
from sklearn.metrics import log_loss

from benchmarks.corpora import read_corpus
from benchmarks.default_vs_svm import concatenate_by_class
from benchmarks.results import Record, Results, make_parser
from benchmarks.tables import format_mean_table
from pyg_textgnn import TextGNNClassifier

HELD_OUT_COUNT = 3000
MAX_JOINED_COUNT = 4000
KEY_COLUMNS = ("corpus", "documents", "variant")
FORMATS = {"accuracy, %": ".1f", "cross-entropy": ".3f", "CPU seconds": ".0f"}


def measure_variant(args: argparse.Namespace, variant: str, seed: int) -> Record:
    split = read_corpus(args.directory, args.corpus).train
    split = concatenate_by_class(split, MAX_JOINED_COUNT) if args.join else split
    order = np.random.default_rng(seed).permutation(len(split.y))
    train, held_out = order[: args.documents], order[args.documents :][:HELD_OUT_COUNT]
    settings = {"lexical": False, "vectors": args.vectors} | json.loads(variant)
    classifier = TextGNNClassifier(random_state=seed, verbose=False, **settings)
    start = time.process_time()
    classifier.fit([split.texts[row] for row in train], split.y[train])
    seconds = time.process_time() - start
    probabilities = classifier.predict_proba([split.texts[row] for row in held_out])
    y = split.y[held_out]
    accuracy = 100 * float(np.mean(classifier.classes_[probabilities.argmax(axis=1)] == y))
    values = accuracy, log_loss(y, probabilities, labels=classifier.classes_), seconds
    return dict(zip(FORMATS, values, strict=True))


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--documents", type=int, required=True, help="the number to train on")
    parser.add_argument("--variants", nargs="+", required=True, help="settings, each as a JSON object")
    parser.add_argument("--join", action="store_true", help="join the texts of a class to about 800 tokens")
    parser.add_argument("--vectors", help="a file of pretrained word vectors")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    args = parser.parse_args(argv)
    results = Results("held_out", args)
    corpus = args.corpus + ", joined" * args.join + ", vectors" * bool(args.vectors)
    for seed, variant in product(args.seeds, args.variants):
        key = {"corpus": corpus, "documents": args.documents, "variant": variant, "seed": seed}
        results.measure(key, partial(measure_variant, args, variant, seed), args.vectors)
    results.publish(
        format_mean_table("Means on held-out documents", results.read_records(), KEY_COLUMNS, FORMATS)
    )


if __name__ == "__main__":
    main()
