"""Run a function or command in a subprocess and measure its peak memory."""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from typing import Any

import psutil
import torch

from benchmarks.results import Record
from benchmarks.timing import time_call

POLL_INTERVAL_SECONDS = 0.005


def run_in_subprocess(run: Callable[..., Record], *args: Any) -> Record:
    """Return the result of `run`, with the process's `peak_mb` and its post-import `start_mb`."""
    # Importing PyG queries the CUDA driver, after which a forked process cannot use a GPU.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(["pyg_textgnn.estimators"])  # Importing anew would take seconds each time.
    with ProcessPoolExecutor(1, context) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        start, future = _read_anonymous_memory(process), pool.submit(run, *args)
        peak = _poll_peak_memory(process, lambda: not wait([future], POLL_INTERVAL_SECONDS).not_done)
        return future.result() | {"peak_mb": peak, "start_mb": start}


def run_python(*arguments: Any) -> Record:
    """Run Python with standard output discarded, and return its `seconds` and `peak_mb`."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as child:

        def wait_for_exit() -> bool:
            with suppress(subprocess.TimeoutExpired):
                child.wait(POLL_INTERVAL_SECONDS)
            return child.returncode is not None

        peak, seconds = time_call(_poll_peak_memory, psutil.Process(child.pid), wait_for_exit)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return {"seconds": seconds, "peak_mb": peak}


def run_cli(*arguments: Any) -> Record:
    """Run `pyg-textgnn` through `run_python`."""
    return run_python("-m", "pyg_textgnn", *arguments)


def _poll_peak_memory(process: psutil.Process, wait_for_exit: Callable[[], bool]) -> float:
    peak = _read_anonymous_memory(process)
    while not wait_for_exit():
        peak = max(peak, _read_anonymous_memory(process))
    return peak


def _read_anonymous_memory(process: psutil.Process) -> float:
    """Return the resident set size in MB. On Linux it excludes file-backed pages, which are evictable."""
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6
    return 0.0
