"""Train each variant, in one configuration, on each corpus's training split, and score it on the test split.

Models validate on a corpus's `val` file, or else on a fraction of the training split. The score is accuracy,
or micro-F1 for multilabel corpora. The networks get a corpus's annotated spans as node features.
Completed runs are cached, and several processes can run concurrently. `--report` needs the same vectors and
encoder options.

    python -m benchmarks.accuracy CORPORA --vectors GLOVE --chinese-vectors FILE --encoder NAME
"""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.corpora import list_corpora, read_corpus
from benchmarks.machine import describe_machine, format_machine
from benchmarks.tables import format_difference_table, format_percent, format_variant_table
from benchmarks.variants import (
    ENCODER_VARIANTS,
    VARIANT_NAMES,
    load_completed_runs,
    make_variant,
    make_variant_parser,
    train_variants,
)
from pyg_textgnn.experiments import Comparison, Metric
from pyg_textgnn.labels.metrics import ClassCounts

DEFAULT_VARIANTS = ["svm", "default", "default+vectors", "no-steps+vectors", "arcs+vectors"]
# The table title, the two variants, and the ensemble component that is scored.
VARIANT_PAIRS = [
    ("No steps against the default's graph", "no-steps+vectors", "default+vectors", "graph"),
    ("No steps against the default's graph, with no download", "no-steps", "default", "graph"),
    (
        "Neither steps nor pairs against the default's graph",
        "single-words+vectors",
        "default+vectors",
        "graph",
    ),
    ("No arcs against labelled arcs, graph alone", "default+vectors", "arcs+vectors", "graph"),
    ("The SVM against the default", "svm", "default+vectors", "whole"),
    *(("Encoders", first, second, "whole") for first, second in pairwise(ENCODER_VARIANTS)),
    ("Word vectors against a fine-tuned encoder", "default+vectors", "tuned-all", "whole"),
]


def compute_semeval_f1(names: Sequence[str], counts: ClassCounts, classes: Sequence[int]) -> float:
    """Compute SemEval-2010's macro-F1 over the relations except `Other`. A wrong direction is an error."""
    relations = np.array([names[label].partition("(")[0] for label in classes])
    membership = np.array([relations == relation for relation in sorted(set(relations) - {"Other"})])
    return float(ClassCounts(*(membership @ class_counts for class_counts in counts)).f1.mean())


def format_report(results: dict[str, Comparison]) -> str:
    def format_score(result: Comparison, variant: str) -> str:
        return format_percent(result.scores(variant))

    def format_component_score(name: str, result: Comparison, variant: str) -> str:
        is_shown = variant.startswith("default") and name in result.get_parts(variant)
        return format_percent(result.scores(variant, name)) if is_shown else ""

    def format_mean(measurement: str, spec: str, result: Comparison, variant: str) -> str:
        return (
            format(np.mean(values), spec) if (values := result.get_measurements(variant, measurement)) else ""
        )

    tables = [
        format_variant_table("Test score, %: mean ± deviation (seeds)", results, format_score),
        format_variant_table("The graph alone", results, partial(format_component_score, "graph")),
        format_variant_table("The linear part alone", results, partial(format_component_score, "lexical")),
        *(format_difference_table(title, results, *compared) for title, *compared in VARIANT_PAIRS),
        format_variant_table("Training, CPU seconds", results, partial(format_mean, "cpu_seconds", ",.0f")),
        format_variant_table(
            "Expected calibration error", results, partial(format_mean, "calibration_error", ".3f")
        ),
    ]
    return "\n\n".join([*filter(None, tables), f"Reported on {format_machine(describe_machine())}.\n"])


def main(argv: list[str] | None = None) -> None:
    args = make_variant_parser(__doc__).parse_args(argv)
    results = {}
    for name in args.corpora or [*list_corpora(args.directory), "sotu"]:
        if args.report and not (args.out / "corpora" / name).exists():
            continue
        corpus = read_corpus(args.directory, name)
        if not args.report:
            train_variants(
                name,
                corpus,
                {variant: make_variant(variant, corpus, args) for variant in args.rows or DEFAULT_VARIANTS},
                args,
            )
        variants = {variant: make_variant(variant, corpus, args) for variant in VARIANT_NAMES}
        results[name] = load_completed_runs(name, corpus, variants, args)
        if "e1" in corpus.span_fields:
            official = Metric("official F1", partial(compute_semeval_f1, corpus.classes))
            results[f"{name}, official F1"] = load_completed_runs(name, corpus, variants, args, official)
    print(format_report(results))


if __name__ == "__main__":
    main()
