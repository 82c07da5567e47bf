"""Time the default model, without word vectors, against a TF-IDF SVM and on one and two threads."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from benchmarks.corpora import Split
from benchmarks.results import Record
from benchmarks.tables import format_table
from benchmarks.timing import time_interleaved
from pyg_textgnn import TextGNNClassifier
from pyg_textgnn.ops import run_in_parallel
from pyg_textgnn.text import Tokenizer

DOCUMENT_TOKENS = 800


def concatenate_by_class(split: Split, count: int) -> Split:
    """Concatenate same-class texts into at most `count` documents of about `DOCUMENT_TOKENS` tokens."""
    lengths = Tokenizer().encode(split.texts).lengths
    texts = []
    labels = []
    for label in np.unique(split.y):
        rows = np.flatnonzero(split.y == label)
        for document_rows in np.split(
            rows, np.flatnonzero(np.diff(lengths[rows].cumsum() // DOCUMENT_TOKENS)) + 1
        ):
            texts.append(" ".join(split.texts[row] for row in document_rows))
            labels.append(label)
    return Split(texts, np.array(labels)).sample(count)


def time_against_svm(train: Split, test: list[str], document: str, repeats: int) -> Record:
    """Return the CPU seconds of the default model and of the SVM for each job. The former is fitted once."""
    classifier = TextGNNClassifier(device="cpu", verbose=False)
    svm = make_pipeline(TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), min_df=2), LinearSVC())

    def time_alternately(run: Callable[[], Any], baseline: Callable[[], Any], rounds: int) -> list[float]:
        return np.median(
            [(_measure_cpu_seconds(run), _measure_cpu_seconds(baseline)) for _ in range(rounds)], axis=0
        ).tolist()

    def predict_without_network() -> None:
        assert classifier.model_.lexical is not None
        classifier.model_.lexical.predict_scores(Tokenizer().encode(test))

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            # Warm-up: kernel compilation happens once per installation and is not timed.
            TextGNNClassifier(device="cpu", verbose=False, epochs=1).fit(*train.sample(40)).predict(
                [document]
            )
            # The SVM is fitted after each epoch, so that both are timed under the same load on the host.
            svm_seconds: list[float] = []
            total_seconds = _measure_cpu_seconds(
                lambda: classifier.fit(
                    *train,
                    on_epoch=lambda _: svm_seconds.append(_measure_cpu_seconds(partial(svm.fit, *train))),
                )
            )
            predict_svm = partial(svm.predict, test)
            return {
                f"fit {len(train.texts):,} documents": [
                    total_seconds - sum(svm_seconds),
                    median(svm_seconds),
                ],
                f"predict {len(test):,} others": time_alternately(
                    partial(classifier.predict, test), predict_svm, repeats
                ),
                "of that, the tokenizer and the linear part": time_alternately(
                    predict_without_network, predict_svm, repeats
                ),
                "predict one document of 200 tokens": time_alternately(
                    partial(classifier.predict, [document]), partial(svm.predict, [document]), 40 * repeats
                ),
            }
    finally:
        torch.set_num_threads(thread_count)


def time_thread_counts(train: Split, test: list[str], repeats: int) -> Record:
    """Return how many times as fast `fit` and `predict` are on two threads as on one, in wall time."""
    classifier = TextGNNClassifier(device="cpu", verbose=False)
    TextGNNClassifier(device="cpu", verbose=False, epochs=1).fit(*train.sample(40)).predict(test[:1])

    def run_with_threads(thread_count: int, run: Callable[[], Any], _: int) -> None:
        previous_count = torch.get_num_threads()
        torch.set_num_threads(thread_count)
        try:
            with threadpool_limits(thread_count):
                run()
        finally:
            torch.set_num_threads(previous_count)

    def multiply_matrices() -> None:
        matrix = torch.ones(512, 512)
        run_in_parallel(lambda _: matrix @ matrix, range(2 + len(test) // 8))

    speedups = {}
    for job, run, rounds in [
        ("fit", partial(classifier.fit, *train), repeats),
        ("predict", partial(classifier.predict, test), 3 * repeats),
        ("independent matrix products", multiply_matrices, 3 * repeats),  # What the host itself allows.
    ]:
        seconds = time_interleaved({str(n): partial(run_with_threads, n, run) for n in (1, 2)}, rounds)
        speedups[f"{job}: speedup with two threads, times"] = median(np.divide(seconds["1"], seconds["2"]))
    return speedups


def format_svm_table(record: Record) -> str:
    rows = [
        [
            job,
            _format_duration(default_seconds),
            _format_duration(svm_seconds),
            f"{default_seconds / svm_seconds:.2f}",
        ]
        for job, (default_seconds, svm_seconds) in record.items()
    ]
    title = f"Documents of about {DOCUMENT_TOKENS} tokens, on one thread"
    return format_table(title, ["job", "`default`", "TF-IDF SVM", "ratio"], rows)


def _measure_cpu_seconds(run: Callable[[], Any]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def _format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1e3 * seconds:.3g} ms"
