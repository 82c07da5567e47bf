"""Train and test each variant on the first N tokens of long documents.

`windowed` is the default model on overlapping windows, and runs only if the limit exceeds one window. The
SVM reads the same tokens as the others. The corpus `buried-N` inserts each of 2,000 training and 1,000 test
documents of r8_raw at a random position in N words of imdb text, and is not truncated unless `--tokens` is
given. Runs on untruncated documents are shared with the accuracy benchmark. `--report` needs the same vectors
and encoder options.

    python -m benchmarks.long_documents CORPORA --vectors GLOVE
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.corpora import Corpus, read_corpus
from benchmarks.needle_in_haystack import build_haystack_corpus
from benchmarks.plots import Panel, save_plot
from benchmarks.tables import format_difference_table, format_percent, format_table
from benchmarks.variants import WINDOW, load_completed_runs, make_variant, make_variant_parser, train_variants
from pyg_textgnn.experiments import Comparison

CORPORA = ["hyperpartisan_semeval", "sotu-addresses", "allsides_subset"]
CORPORA += ["buried-0", "buried-1000", "buried-8000"]
TOKEN_LIMITS = ["128", "512", "2048", "all"]
MODELS = ["default", "no-steps", "windowed", "han"]
RESOURCE_LABELS = {"cpu_seconds": "training, CPU seconds", "peak_mb": "peak memory, MB"}


def make_truncated_variants(
    corpus: Corpus, rows: Iterable[str], limits: Iterable[str], args: argparse.Namespace
) -> dict[str, Any]:
    """Return a variant named `ROW@TOKENS` for each combination of `rows` and `limits`."""
    variants = {}
    for tokens, row in product(limits, rows):
        limit = None if tokens == "all" else int(tokens)
        if not row.startswith("windowed") or limit is None or limit > WINDOW:
            settings = make_variant(row, corpus, args)
            variants[f"{row}@{tokens}"] = settings and settings | {"max_tokens": limit}
    return variants


def format_report(results: dict[str, Comparison], rows: list[str], limits: list[str]) -> str:
    lines = []
    for (name, result), row in product(results.items(), rows):
        names = [f"{row}@{tokens}" for tokens in limits]
        if not result.runs.keys() & names:
            continue
        has_untruncated_run = names[-1] in result.runs
        scores = [
            format_percent(result.scores(variant_name)) if variant_name in result.runs else ""
            for variant_name in names
        ]
        network_score = (
            format_percent(result.scores(names[-1], "graph"))
            if has_untruncated_run and row.startswith("default")
            else ""
        )
        costs = [
            f"{np.mean(result.get_measurements(names[-1], cost)):,.0f}" if has_untruncated_run else ""
            for cost in RESOURCE_LABELS
        ]
        lines.append([name, row, *scores, network_score, *costs])
    header = ["corpus", "row", *limits, "graph alone, all", "CPU seconds, all", "peak MB, all"]
    tables = [format_table("Test accuracy by tokens read, %: mean ± deviation (seeds)", header, lines)]
    tables += [
        format_difference_table("The text past 512 tokens", results, f"{row}@512", f"{row}@all")
        for row in rows
    ]
    return "\n\n".join(filter(None, tables))


def make_panels(name: str, result: Comparison) -> list[Panel]:
    """Return plots of accuracy, time and memory against the mean truncated document length."""
    labels = {"score": "test accuracy, %"} | RESOURCE_LABELS
    lines: dict[str, dict[str, dict[float, float]]] = {metric: defaultdict(dict) for metric in labels}
    for variant_name in result.runs:
        row, _, tokens = variant_name.partition("@")
        mean_length = result.data.lengths.clip(max=None if tokens == "all" else int(tokens)).mean()
        lines["score"][row][mean_length] = 100 * np.mean(result.scores(variant_name))
        for cost in RESOURCE_LABELS:
            lines[cost][row][mean_length] = np.mean(result.get_measurements(variant_name, cost))
    return [Panel(name, "mean tokens read", label, lines[metric]) for metric, label in labels.items()]


def main(argv: list[str] | None = None) -> None:
    parser = make_variant_parser(__doc__)
    parser.add_argument("--tokens", nargs="+", help=f"default: {' '.join(TOKEN_LIMITS)}")
    args = parser.parse_args(argv)
    if {"fasttext", "textgcn"} & set(args.rows or ()):
        parser.error("fasttext and textgcn run only in benchmarks.accuracy")
    default_variants = [*(model + "+vectors" * bool(args.vectors) for model in MODELS), "svm"]
    rows = list(dict.fromkeys(default_variants + (args.rows or [])))
    limits = sorted(
        {*TOKEN_LIMITS, *(args.tokens or ())}, key=lambda tokens: float(tokens.replace("all", "inf"))
    )

    results = {}
    for name in args.corpora or CORPORA:
        if args.report and not (args.out / "corpora" / name).exists():
            continue
        is_haystack = name.startswith("buried-")
        corpus = (
            build_haystack_corpus(args.directory, int(name[7:]))
            if is_haystack
            else read_corpus(args.directory, name)
        )
        if not args.report:
            token_limits = args.tokens or (["all"] if is_haystack else TOKEN_LIMITS)
            train_variants(
                name,
                corpus,
                make_truncated_variants(corpus, args.rows or default_variants, token_limits, args),
                args,
            )
        results[name] = load_completed_runs(
            name, corpus, make_truncated_variants(corpus, rows, limits, args), args
        )
    print(format_report(results, rows, limits))
    if args.report:
        panel_rows = [
            make_panels(name, result) for name, result in results.items() if not name.startswith("buried-")
        ]
        save_plot(args.out / "long_documents.png", panel_rows)


if __name__ == "__main__":
    main()
