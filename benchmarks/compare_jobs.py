"""The speedup of `compare(n_jobs=N)` over sequential training. Run it on an idle machine.

    python -m benchmarks.compare_jobs CORPORA --corpus ohsumed --jobs 2 --seeds 6

Each timing is one `compare` call in a new process, and includes the start-up of its workers. There are two
sequential baselines: one with the thread count of a single job, and one with all threads.
"""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from joblib import cpu_count

from benchmarks.corpora import read_corpus


def time_comparison(args: argparse.Namespace, n_jobs: int) -> tuple[float, np.ndarray]:
    """Return the duration of one call in seconds, and its predictions for all seeds."""
    from joblib.externals.loky import get_reusable_executor

    from pyg_textgnn.experiments import compare

    corpus = read_corpus(args.directory, args.corpus)
    training, variants = corpus.train.sample(args.documents), {"default": {"device": args.device}}
    start = time.perf_counter()
    result = compare(*training, variants, test_data=corpus.test, seeds=args.seeds, n_jobs=n_jobs)
    seconds = time.perf_counter() - start
    get_reusable_executor(reuse=True).shutdown()  # Idle workers would delay this process's exit.
    return seconds, np.array([result.predictions("default", seed) for seed in range(args.seeds)])


def time_in_subprocess(args: argparse.Namespace, n_jobs: int, thread_count: int) -> tuple[float, np.ndarray]:
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"):
        os.environ[variable] = str(thread_count)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(time_comparison, args, n_jobs).result()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="the corpora: NAME/train.jsonl.gz and test.jsonl.gz")
    parser.add_argument("--corpus", default="ohsumed")
    parser.add_argument("--documents", type=int, default=10**9, help="the maximum training set size")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    job_threads = max(1, cpu_count() // args.jobs)
    # This untimed call fills Numba's disk cache, so that no timing includes compilation.
    time_in_subprocess(argparse.Namespace(**vars(args) | {"documents": 200, "seeds": 1}), 1, job_threads)
    parallel_seconds, parallel_predictions = time_in_subprocess(args, args.jobs, job_threads)
    print(f"{args.corpus}, {args.seeds} runs: {parallel_seconds:.1f} s with {args.jobs} jobs\n")
    print("| sequential threads | seconds | speedup of the jobs | differing predictions |\n|---|---|---|---|")
    for thread_count in sorted({job_threads, cpu_count()}):
        seconds, predictions = time_in_subprocess(args, 1, thread_count)
        differing = f"{np.count_nonzero(predictions != parallel_predictions):,} of {predictions.size:,}"
        print(
            f"| {thread_count} | {seconds:.1f} | {seconds / parallel_seconds:.2f} | {differing} |", flush=True
        )


if __name__ == "__main__":
    main()
