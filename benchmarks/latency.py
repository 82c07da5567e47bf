"""Measure the median latency of common operations with default settings. It takes about five minutes.

The texts are a sample of `--corpus`, or generated without a corpus directory. For the SVM comparison, texts
of one class are concatenated into longer ones. Commands run as new processes. `--jobs busy` adds a minute of
training with and without CPU contention.

    python -m benchmarks.latency [CORPORA] [--vectors GLOVE] [--generated-vectors 2000000]
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np

from benchmarks.corpora import Split, generate_split, read_corpus
from benchmarks.default_vs_svm import (
    concatenate_by_class,
    format_svm_table,
    time_against_svm,
    time_thread_counts,
)
from benchmarks.processes import run_cli, run_in_subprocess, run_python
from benchmarks.results import Record, Results, make_parser
from benchmarks.tables import format_table
from benchmarks.timing import measure_median_seconds, time_call, time_interleaved
from pyg_textgnn.estimators import HANClassifier, TextClassifier, TextGNNClassifier
from pyg_textgnn.features.word_vectors import EXTRA_WORD_COUNT
from pyg_textgnn.graph import TextGraphDataset, TextToGraph
from pyg_textgnn.pretrained.word_vectors import read_vectors
from pyg_textgnn.settings.presets import DEFAULT
from pyg_textgnn.text import Tokenizer

JOBS = ("svm", "threads", "tokenize", "save_and_load", "explain", "han", "commands", "vectors", "busy")
DEPENDENCIES = "import torch, torch_geometric, sklearn.base"


class LatencyBenchmark:
    """One `measure_*` method for each of `JOBS`. They share one sample and one model."""

    def __init__(self, args: argparse.Namespace, temporary_directory: Path) -> None:
        self.args, self.temporary_directory, self.repeats = args, temporary_directory, args.repeats

    @cached_property
    def sample(self) -> Split:
        return self._sample_texts(self.args.documents)

    @cached_property
    def document(self) -> str:
        text = " ".join(self.sample.texts[:200])
        return text[: Tokenizer(200)(text).offsets[-1, 1]]

    @cached_property
    def model_directory(self) -> Path:
        TextGNNClassifier(vectors=self.args.vectors, epochs=1).fit(*self.sample).save(
            self.temporary_directory / "model"
        )
        return self.temporary_directory / "model"

    @cached_property
    def long_documents(self) -> tuple[Split, list[str]]:
        count = self.args.long_documents
        texts, y = concatenate_by_class(self._sample_texts(8 * count), 2 * count)
        half = len(y) // 2
        return Split(texts[:half], y[:half]), texts[half:]

    def measure_svm(self) -> Record:
        return time_against_svm(*self.long_documents, self.document, self.repeats)

    def measure_threads(self) -> Record:
        return time_thread_counts(*self.long_documents, self.repeats)

    def measure_tokenize(self) -> Record:
        def measure_throughput(edges: Sequence[str] | None) -> float:
            start = time.process_time()
            corpus = Tokenizer().encode(self.sample.texts)
            if edges is not None:
                dataset = TextGraphDataset(corpus, TextToGraph(edges).fit(corpus))
                for batch in np.split(np.arange(len(corpus)), range(32, len(corpus), 32)):
                    dataset.collate(batch)
            return corpus.lengths.sum() / (time.process_time() - start) / 1e6

        jobs = {
            "tokenize": None,
            "tokenize and make batches of graphs": DEFAULT["edges"],
            "the same with `sentence` edges": [*DEFAULT["edges"], "sentence"],
        }
        return {
            f"{job}, million tokens/s": median(measure_throughput(edges) for _ in range(self.repeats))
            for job, edges in jobs.items()
        }

    def measure_save_and_load(self) -> Record:
        classifier = TextClassifier.load(self.model_directory)
        return {
            "save, s": measure_median_seconds(
                partial(classifier.save, self.temporary_directory / "copy"), self.repeats
            ),
            "load, s": measure_median_seconds(
                partial(TextClassifier.load, self.model_directory), self.repeats
            ),
            "model folder, MB": sum(path.stat().st_size for path in self.model_directory.iterdir()) / 1e6,
        }

    def measure_explain(self) -> Record:
        classifier = TextClassifier.load(self.model_directory)

        def write_page(repeat_count: int) -> None:
            classifier.explain([" ".join([self.document] * repeat_count)]).save(
                self.temporary_directory / "page.html"
            )

        return {
            f"explain {200 * repeat_count:,} tokens as a page, s": measure_median_seconds(
                partial(write_page, repeat_count), self.repeats
            )
            for repeat_count in (1, 25)
        }

    def measure_han(self) -> Record:
        classifier = HANClassifier(vectors=self.args.vectors, epochs=1).fit(*self.sample)
        seconds = measure_median_seconds(partial(classifier.predict, [self.document]), 40 * self.repeats)
        return {
            "HAN training, tokens/s": classifier.history_[0]["tokens_per_second"],
            "HAN predict 200 tokens, ms": 1e3 * seconds,
        }

    def measure_commands(self) -> Record:
        model, dataset_path = self.model_directory, self._write_dataset(10)
        runs = {
            "--help, s": lambda _: run_cli("--help"),
            "predict on 10 rows, s": lambda _: run_cli("predict", model, dataset_path),
            f"{DEPENDENCIES}, s": lambda _: run_python("-c", DEPENDENCIES),
        }
        return {name: median(seconds) for name, seconds in time_interleaved(runs, self.repeats).items()}

    def measure_busy(self) -> Record:
        train = partial(
            run_cli,
            "train",
            self._write_dataset(self.args.documents),
            "--out",
            self.temporary_directory / "trained",
        )
        idle_seconds = train()["seconds"]
        # The loop exits if its parent process is killed.
        busy_loop = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"
        with subprocess.Popen([sys.executable, "-c", busy_loop]) as busy_process:
            try:
                contended_seconds = train()["seconds"]
            finally:
                busy_process.kill()
        return {
            "train, s": idle_seconds,
            "train beside a busy process, s": contended_seconds,
            "slowdown beside it, times": contended_seconds / idle_seconds,
        }

    def measure_vectors(self) -> Record:
        sources, measurements = [self.args.vectors] if self.args.vectors else [], {}
        if self.args.generated_vectors:
            sources.append(write_vectors(self.temporary_directory, self.args.generated_vectors))
        words = Tokenizer().encode(self.sample.texts).words
        for source in sources:
            usage, name = run_in_subprocess(time_vectors, source, words), Path(source).name
            measurements[f"read {name}, s"] = usage["seconds"]
            measurements[f"read {name}, peak MB above the imports"] = usage["peak_mb"] - usage["start_mb"]
        return measurements

    def _sample_texts(self, count: int) -> Split:
        if self.args.directory is None:
            return generate_split(count, 200)
        return read_corpus(self.args.directory, self.args.corpus).train.sample(count)

    def _write_dataset(self, count: int) -> Path:
        rows = zip(self.sample.texts[:count], self.sample.y[:count].tolist(), strict=True)
        path = self.temporary_directory / f"{count}.jsonl"
        path.write_text("".join(json.dumps({"text": text, "label": y}) + "\n" for text, y in rows))
        return path


def write_vectors(directory: Path, count: int) -> Path:
    """Write a GloVe file of `count` words with 300 dimensions. Its rows repeat with period 1,000."""
    values = np.random.default_rng(0).normal(0, 0.4, (1000, 300))
    rows = [" ".join(f"{value:.5f}" for value in row) for row in values]
    path = directory / f"{count}-words.txt"
    with path.open("w") as file:
        file.writelines(f"word{i} {rows[i % len(rows)]}\n" for i in range(count))
    return path


def time_vectors(source: str | Path, words: list[str]) -> Record:
    return {"seconds": time_call(read_vectors, source, words, EXTRA_WORD_COUNT)[1]}


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, needs_corpora=False)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS[:-1])
    parser.add_argument("--corpus", default="imdb")
    parser.add_argument("--documents", type=int, default=2000)
    parser.add_argument("--long-documents", type=int, default=1400, help="for the SVM comparison")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--vectors", help="a word vector file to time and to train with")
    parser.add_argument(
        "--generated-vectors", type=int, metavar="WORDS", help="2.5 GB of disk for each million"
    )
    args = parser.parse_args(argv)

    results = Results("latency", args)
    setup = [
        DEFAULT,
        args.directory and args.corpus,
        args.documents,
        args.long_documents,
        args.vectors and Path(args.vectors).name,
    ]
    with TemporaryDirectory(dir=args.out) as temporary_directory:
        benchmark = LatencyBenchmark(args, Path(temporary_directory))
        for name in args.jobs:
            results.measure(
                {"wait": name},
                getattr(benchmark, f"measure_{name}"),
                [*setup, name == "vectors" and args.generated_vectors],
            )
    records = {record.pop("wait"): record for record in results.read_records()}
    svm_table = format_svm_table(records.pop("svm", {}))
    rows = []
    for record in records.values():
        for name, value in record.items():
            job, unit = name.rsplit(", ", 1)
            rows.append([job, f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"])
    results.publish(svm_table, format_table("Other latencies", ["job", "result"], rows))


if __name__ == "__main__":
    main()
