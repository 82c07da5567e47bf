"""Score the default model on a frozen encoder, with its message passing step and without any.

All runs share a cache, so each corpus is encoded once. A corpus's `val` file, if any, is the
validation data. The score is accuracy, except for the official macro-F1 of semeval10_relations.

    python -m benchmarks.encoder_accuracy CORPORA --corpora mr sst2 --encoder FacebookAI/roberta-base
"""

import argparse
from functools import partial
from itertools import product

import numpy as np
import torch

from benchmarks.accuracy import compute_semeval_f1
from benchmarks.corpora import Corpus, read_corpus
from benchmarks.results import Record, Results, make_parser
from benchmarks.tables import format_mean_table
from pyg_textgnn import TextGNNClassifier, TextGraphDataset
from pyg_textgnn.labels.metrics import ClassCounts

VARIANTS = {"default": {}, "no steps": {"num_steps": 0}}
KEY_COLUMNS = ("corpus", "encoder", "subwords", "variant")


def compute_score(corpus: Corpus, predictions: np.ndarray) -> float:
    if "e1" not in corpus.span_fields:
        return 100 * float((predictions == corpus.test.y).mean())
    classes = range(len(corpus.classes))
    label_arrays = predictions[predictions == corpus.test.y], predictions, corpus.test.y
    counts = ClassCounts(*(np.bincount(labels, minlength=len(classes)) for labels in label_arrays))
    return 100 * compute_semeval_f1(corpus.classes, counts, classes)


def measure_variant(args: argparse.Namespace, name: str, variant: str, seed: int) -> Record:
    corpus = read_corpus(args.directory, name)
    cache = args.out / "cache"
    classifier = TextGNNClassifier(
        encoder=args.encoder,
        max_pieces=args.max_pieces,
        features=[f"mark:{field}" for field in corpus.span_fields] or None,
        cache=cache,
        random_state=seed,
        verbose=False,
        **VARIANTS[variant],
    ).fit(*corpus.train, validation_data=corpus.validation)
    # `predict` would encode the test documents again for each variant.
    dataset = TextGraphDataset(corpus.test.texts, classifier.to_graph_, cache=cache)
    with torch.no_grad():
        batches = np.array_split(np.arange(len(dataset)), len(dataset) // 32 + 1)
        scores = {
            "graph": torch.cat([classifier.network_(dataset.collate(rows)) for rows in batches]).cpu().numpy()
        }
    if classifier.model_.lexical is not None:
        scores["lexical"] = classifier.model_.lexical.predict_scores(dataset.corpus)
    return {
        "ensemble": compute_score(corpus, np.asarray(classifier.decide(classifier.mix(scores)))),
        "network": compute_score(corpus, classifier.classes_[scores["graph"].argmax(axis=1)]),
    }


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--corpora", nargs="+", required=True)
    parser.add_argument("--encoder", default="FacebookAI/roberta-base")
    parser.add_argument("--max-pieces", type=int, help="truncate each document to this many subwords")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args(argv)
    results = Results("encoder_accuracy", args)
    for name, variant, seed in product(args.corpora, args.variants, args.seeds):
        key = {"corpus": name, "encoder": args.encoder, "subwords": args.max_pieces or "all"}
        key |= {"variant": variant, "seed": seed}
        results.measure(key, partial(measure_variant, args, name, variant, seed))
    formats = {"ensemble": ".1f", "network": ".1f"}
    results.publish(format_mean_table("Mean test score, %", results.read_records(), KEY_COLUMNS, formats))


if __name__ == "__main__":
    main()
