"""Wall-clock timing."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")


def time_call(run: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    """Return the result of `run` and its duration in seconds."""
    start = time.perf_counter()
    return run(*args, **kwargs), time.perf_counter() - start


def time_interleaved(runs: Mapping[str, Callable[[int], Any]], round_count: int) -> dict[str, list[float]]:
    """Return the durations of each `run(round_index)`. The order rotates, so drift affects all equally."""
    names, seconds = list(runs), defaultdict(list)
    for i in range(round_count):
        first = i % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(time_call(runs[name], i)[1])
    return dict(seconds)


def measure_median_seconds(run: Callable[[], Any], repeats: int) -> float:
    return median(time_call(run)[1] for _ in range(repeats))
