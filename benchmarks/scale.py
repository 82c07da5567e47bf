"""Run each job on generated text with default settings in a fresh process, for its time and peak memory.

Memory is the anonymous resident set, sampled every 5 ms: it includes the imports, and excludes mapped
files. `classify` times `predict` on one document with a loaded model. `train-long` times `fit` on
a few huge documents. `train-many` is one epoch of the `train` command on documents of 200 tokens, and
`predict-many` is the `predict` command with that model; their times include starting Python. A million
documents take 1 GB under `--out`.

    python -m benchmarks.scale [--jobs classify train-long] [--documents 1000000]
"""

import argparse
import sys
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.corpora import generate_split, write_generated_corpus
from benchmarks.processes import run_cli, run_in_subprocess
from benchmarks.results import Record, Results, make_parser
from benchmarks.tables import format_table
from benchmarks.timing import time_call
from pyg_textgnn.estimators import TextGNNClassifier
from pyg_textgnn.settings.presets import DEFAULT

JOBS = ("classify", "train-long", "train-many", "predict-many")
SHORT_DOCUMENT_TOKENS = 200


def time_fit(count: int, length: int, epochs: int | None, directory: Path | None = None) -> Record:
    classifier, seconds = time_call(TextGNNClassifier(epochs=epochs).fit, *generate_split(count, length))
    if directory is not None:
        classifier.save(directory)
    return {"seconds": seconds, "epochs": len(classifier.history_)}


def time_prediction(model: Path, document: Path) -> Record:
    classifier, text = TextGNNClassifier.load(model), document.read_text()
    classifier.predict([text[:1000]])  # Warm-up: excludes lazy imports from the timing.
    return {"seconds": time_call(classifier.predict, [text])[1]}


def run_jobs(results: Results, args: argparse.Namespace, temporary_directory: Path) -> None:
    # Persistent, so that a resumed run does not retrain.
    large_model_directory = args.out / f"scale_model_{args.documents}"

    @cache
    def train_small_model() -> Path:
        run_in_subprocess(
            time_fit, min(args.documents, 1000), SHORT_DOCUMENT_TOKENS, 1, temporary_directory / "model"
        )
        return temporary_directory / "model"

    @cache
    def write_documents(count: int) -> Path:
        return write_generated_corpus(temporary_directory / f"{count}.jsonl", count, SHORT_DOCUMENT_TOKENS)

    def measure_classification(length: int) -> Record:
        (temporary_directory / "document.txt").write_text(generate_split(1, length, seed=1).texts[0])
        return run_in_subprocess(time_prediction, train_small_model(), temporary_directory / "document.txt")

    def measure_training_command() -> Record:
        return run_cli(
            "train", write_documents(args.documents), "--out", large_model_directory, "--epochs", 1
        ) | {"epochs": 1}

    def measure_prediction_command(count: int) -> Record:
        if not (large_model_directory / "model.json").exists():
            measure_training_command()
        return run_cli("predict", large_model_directory, write_documents(count))

    long_shape = args.long_documents, args.long_tokens
    counts = args.predict_documents or [args.documents // 10, args.documents]
    for job, count, length, run in [
        *(("classify", 1, length, partial(measure_classification, length)) for length in args.lengths),
        ("train-long", *long_shape, partial(run_in_subprocess, time_fit, *long_shape, args.long_epochs)),
        ("train-many", args.documents, SHORT_DOCUMENT_TOKENS, measure_training_command),
        *(
            ("predict-many", count, SHORT_DOCUMENT_TOKENS, partial(measure_prediction_command, count))
            for count in counts
        ),
    ]:
        if job in args.jobs:
            setup = [DEFAULT, {"train-long": args.long_epochs, "predict-many": args.documents}.get(job)]
            results.measure({"job": job, "documents": count, "tokens": length}, run, setup)


def publish_report(results: Results) -> None:
    rows = []
    for record in sorted(
        results.read_records(), key=lambda r: (JOBS.index(r["job"]), r["documents"], r["tokens"])
    ):
        job, count, length, seconds = (record[name] for name in ("job", "documents", "tokens", "seconds"))
        rate = count * length * record.get("epochs", 1) / seconds
        sizes = [f"{count:,}", f"{length:,}", record.get("epochs", "")]
        rows.append([job, *sizes, f"{seconds:,.3f}", f"{rate:,.0f}", f"{record['peak_mb']:,.0f}"])
    header = ["job", "documents", "tokens each", "epochs", "seconds", "tokens/s", "peak MB"]
    results.publish(format_table("Time and memory", header, rows))


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, needs_corpora=False)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[1000, 10_000, 100_000, 1_000_000])
    parser.add_argument("--long-documents", type=int, default=40, help="should exceed the batch size")
    parser.add_argument("--long-tokens", type=int, default=100_000)
    parser.add_argument("--long-epochs", type=int, default=1, help="does not affect peak memory")
    parser.add_argument("--documents", type=int, default=1_000_000, help="for train-many")
    parser.add_argument(
        "--predict-documents", nargs="+", type=int, help="default: 10%% and 100%% of --documents"
    )
    args = parser.parse_args(argv)

    results = Results("scale", args)
    with TemporaryDirectory(dir=args.out) as temporary_directory:
        run_jobs(results, args, Path(temporary_directory))
    publish_report(results)


if __name__ == "__main__":
    main()
