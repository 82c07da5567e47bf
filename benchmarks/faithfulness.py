"""Measure explanation faithfulness: delete the top-ranked 10% of each document's tokens, or a random 10%.

The table has the mean drop in the probability of the explained label. The text is classified again without
the deleted tokens.

    python -m benchmarks.faithfulness CORPORA [--corpus r8_raw] [--vectors FILE] [--models default,han]
"""

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.corpora import read_corpus
from benchmarks.machine import describe_machine, format_machine
from benchmarks.tables import format_table
from benchmarks.timing import time_call
from pyg_textgnn import HANClassifier, TextGNNClassifier
from pyg_textgnn.estimators import TextClassifier
from pyg_textgnn.explain import Explanation, Explanations

DELETED_FRACTION = 0.1
MODELS = {
    "default": TextGNNClassifier,
    "passage": partial(TextGNNClassifier, preset="passage"),
    "han": HANClassifier,
}


def delete_top_tokens(explanation: Explanation, ranking: np.ndarray) -> str:
    """Replace the `DELETED_FRACTION` of tokens with the highest `ranking` by spaces."""
    characters = list(explanation.text)
    for start, end in explanation.offsets[np.argsort(-ranking)[: math.ceil(DELETED_FRACTION * len(ranking))]]:
        characters[start:end] = " " * (end - start)
    return "".join(characters)


def compute_probability_drops(
    classifier: TextClassifier, explanations: Explanations, seed: int = 0
) -> dict[str, float]:
    """Return the mean probability drop after deleting the `"top"` tokens, and as many `"random"` ones."""
    rng, classes = np.random.default_rng(seed), classifier.classes_.tolist()
    columns = [classes.index(explanation.label) for explanation in explanations]
    original_probability = np.array([explanation.probability for explanation in explanations])
    ablated_texts = {
        "top": [delete_top_tokens(explanation, explanation.contributions) for explanation in explanations],
        "random": [
            delete_top_tokens(explanation, rng.random(len(explanation.tokens)))
            for explanation in explanations
        ],
    }
    return {
        name: float(
            np.mean(original_probability - classifier.predict_proba(texts)[np.arange(len(texts)), columns])
        )
        for name, texts in ablated_texts.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "corpora", type=Path, help="a directory of NAME/train.jsonl.gz and NAME/test.jsonl.gz"
    )
    parser.add_argument("--corpus", default="r8_raw")
    parser.add_argument("--vectors", help="a GloVe or word2vec file")
    parser.add_argument("--models", default=",".join(MODELS), help="default: %(default)s")
    parser.add_argument("--train", type=int, help="train on only this many documents")
    parser.add_argument("--test", type=int, default=500, help="explain this many documents (%(default)s)")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    names = args.models.split(",")
    if unknown := set(names) - set(MODELS):
        parser.error(f"--models takes {', '.join(MODELS)}, not {min(unknown)!r}")

    corpus, rows = read_corpus(args.corpora, args.corpus), []
    train = corpus.train if args.train is None else corpus.train.sample(args.train, args.seed)
    test = corpus.test.sample(args.test, args.seed)
    for name in names:
        classifier = MODELS[name](vectors=args.vectors, epochs=args.epochs, random_state=args.seed)
        classifier.fit(train.texts, train.y)
        classifier.explain(test.texts[:1])  # Imports are not timed.
        explanations, seconds = time_call(classifier.explain, test.texts)
        drops = compute_probability_drops(classifier, explanations, args.seed)
        original_probability = np.mean([explanation.probability for explanation in explanations])
        metrics = [
            f"{value:.3f}"
            for value in (classifier.score(*test), original_probability, drops["top"], drops["random"])
        ]
        rows.append([name, *metrics, f"{1000 * seconds / len(explanations):.1f}"])

    length = np.mean([len(explanation.tokens) for explanation in explanations])
    title = f"Faithfulness on {len(explanations)} documents of {args.corpus}, {length:.0f} tokens on average"
    header = ["model", "accuracy", "probability", "drop, top 10%", "drop, random 10%", "ms per document"]
    print(format_table(title, header, rows), format_machine(describe_machine()), sep="\n\n")


if __name__ == "__main__":
    main()
