"""Compare the default ensemble with its better component on synthetic tasks of 100 to 2,400 documents.

    python -m benchmarks.ensemble_grid [--tasks NAME ...] [--sizes N ...] [--seeds N] [--first-seed N]

The signal of a task is visible to the network, the linear model, both or neither. The exit status is 1 if the
ensemble's mean test accuracy in a cell is more than `MAX_DEFICIT` below that of the better component.
"""

import argparse
import random
import string
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyg_textgnn import TextGNNClassifier

SIZES = (100, 300, 600, 1200, 2400)
TEST_SIZE = 5000
MAX_DEFICIT = 0.02
COMPONENTS = ("graph", "lexical")

FILLERS = [f"w{first}{second}" for first in "abcd" for second in "efgh"]
ADVERBS = ["really", "quite", "truly", "honestly", "always", "exactly"]
QUALITIES = (["funny", "moving", "clever", "fresh"], ["dull", "silly", "slow", "stale"])
SUFFIXES = ("ation", "ingly", "esque")


def generate_filler(rng: random.Random, min_words: int = 2, max_words: int = 4) -> str:
    return " ".join(rng.choices(FILLERS, k=rng.randint(min_words, max_words)))


def generate_field_record(label: int, rng: random.Random) -> dict[str, Any]:
    """The label is a range of the numeric field `year`. The text is noise."""
    return {"text": generate_filler(rng, 6, 6), "year": 1990 + 15 * label + rng.randrange(15)}


def generate_order_text(label: int, rng: random.Random) -> str:
    """The label says which of two non-adjacent names comes first."""
    first, second = ("ann", "bob") if label else ("bob", "ann")
    return f"{generate_filler(rng)} {first} {generate_filler(rng)} {second} {generate_filler(rng)}"


def generate_negation_text(label: int, rng: random.Random) -> str:
    """The label says which of two qualities is not negated, as in `examples/custom_edge_type.py`."""
    clauses = []
    for index, qualities in enumerate(QUALITIES):
        subject, opener = rng.choice(["plot", "cast", "ending"]), "indeed" if index == label else "not"
        adverbs = " ".join(rng.sample(ADVERBS, rng.randint(3, 6)))
        clauses.append(f"the {subject} is {opener} {adverbs} {rng.choice(qualities)}")
    rng.shuffle(clauses)
    return ", ".join(clauses) + "."


def generate_suffix_text(label: int, rng: random.Random) -> str:
    """The label is the suffix of a word that occurs once, so only character n-grams reveal it."""
    word = "".join(rng.choices(string.ascii_lowercase, k=6)) + SUFFIXES[label]
    return f"{generate_filler(rng)} {word} {generate_filler(rng)}"


def generate_topic_text(label: int, rng: random.Random) -> str:
    """Each of eight words comes from the label's vocabulary with probability 0.3, or else from any."""
    topics = [label if rng.random() < 0.3 else rng.randrange(4) for _ in range(8)]
    return " ".join("klmn"[topic] + rng.choice("aeiou") + rng.choice("prst") for topic in topics)


def generate_mixed_record(label: int, rng: random.Random) -> dict[str, Any]:
    """The field and the suffix are independently uninformative in 40% of the documents."""
    field_label, suffix_label = (rng.randrange(2) if rng.random() < 0.4 else label for _ in range(2))
    return generate_field_record(field_label, rng) | {"text": generate_suffix_text(suffix_label, rng)}


class Task(NamedTuple):
    """A document generator. `label_noise` is the fraction of labels that are redrawn at random."""

    informative: str
    generate_document: Callable[[int, random.Random], Any]
    num_classes: int = 2
    label_noise: float = 0.0
    features: Sequence[str] = ()

    def generate_dataset(self, size: int, seed: str) -> tuple[list[Any], np.ndarray]:
        rng = random.Random(seed)
        labels = [rng.randrange(self.num_classes) for _ in range(size)]
        documents = [self.generate_document(label, rng) for label in labels]
        noisy = [rng.randrange(self.num_classes) if rng.random() < self.label_noise else y for y in labels]
        return documents, np.array(noisy)


TASKS = {
    "field": Task("network", generate_field_record, features=["field:year"]),
    "noisy_field": Task("network", generate_field_record, 3, 0.3, ["field:year"]),
    "order": Task("network", generate_order_text),
    "negation": Task("network", generate_negation_text),
    "suffix": Task("linear", generate_suffix_text),
    "noisy_suffix": Task("linear", generate_suffix_text, 3, 0.3),
    "topic": Task("both", generate_topic_text, 4),
    "mixed": Task("both", generate_mixed_record, features=["field:year"]),
    "noise": Task("neither", generate_topic_text, label_noise=1.0),
}


def measure_accuracies(task: Task, size: int, seed: int, test_size: int = TEST_SIZE) -> np.ndarray:
    """Train one default model, and return the test accuracy of each of `COMPONENTS` and of the ensemble."""
    classifier = TextGNNClassifier(features=list(task.features), random_state=seed, verbose=False)
    classifier.fit(*task.generate_dataset(size, f"train {size} {seed}"))
    documents, labels = task.generate_dataset(test_size, f"test {seed}")
    scores = classifier.part_scores(documents)
    predictions = [classifier.classes_[scores[name].argmax(axis=1)] for name in COMPONENTS]
    return (np.stack([*predictions, classifier.predict(documents)]) == labels).mean(axis=1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--seeds", type=int, default=10, help="The number of seeds in each cell.")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)

    print("| task | informative | documents | network (%) | linear (%) | ensemble (%) | deficit (points) |")
    print("| --- " * 7 + "|")
    deficits = []
    for name in arguments.tasks:
        for size in arguments.sizes:
            accuracies = np.mean([measure_accuracies(TASKS[name], size, seed) for seed in seeds], axis=0)
            deficits.append(accuracies[:-1].max() - accuracies[-1])
            cells = " | ".join(f"{100 * value:.1f}" for value in [*accuracies, deficits[-1]])
            print(f"| {name} | {TASKS[name].informative} | {size} | {cells} |", flush=True)
    return int(max(deficits) > MAX_DEFICIT)


if __name__ == "__main__":
    sys.exit(main())
