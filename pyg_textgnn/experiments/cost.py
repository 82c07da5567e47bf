"""The memory use of a block of code, excluding what the process had allocated before it."""

import ctypes
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

SAMPLING_INTERVAL_SECONDS = 0.01


@contextmanager
def measure_peak_memory(device: torch.device) -> Iterator[dict[str, float]]:
    """Yield a dict that receives the block's `peak_mb`, and on a GPU its `peak_gpu_mb`.

    The block must free its allocations. Memory that outlives it is not counted: oneDNN's cache of generated
    code alone can grow by 200 MB, and would be attributed to the first block.
    """
    measurements: dict[str, float] = {}
    process = psutil.Process()
    start = peak = _measure_retained_bytes(process)
    stop_event = threading.Event()

    def sample_memory() -> None:
        nonlocal peak
        while not stop_event.wait(SAMPLING_INTERVAL_SECONDS):
            peak = max(peak, _get_resident_bytes(process))

    if device.type == "cuda":
        gpu_start = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
    sampler = threading.Thread(target=sample_memory, daemon=True)
    sampler.start()
    try:
        yield measurements
    finally:
        stop_event.set()
        sampler.join()
    peak = max(peak, _get_resident_bytes(process))
    measurements["peak_mb"] = max(0, peak - max(start, _measure_retained_bytes(process))) / 1e6
    if device.type == "cuda":
        measurements["peak_gpu_mb"] = (torch.cuda.max_memory_allocated(device) - gpu_start) / 1e6


def _measure_retained_bytes(process: psutil.Process) -> int:
    """Return the resident memory after releasing freed pages, whose reuse would hide later allocations."""
    gc.collect()
    with suppress(AttributeError, TypeError):  # Only glibc has `malloc_trim`.
        ctypes.CDLL(None).malloc_trim(0)
    return _get_resident_bytes(process)


def _get_resident_bytes(process: psutil.Process) -> int:
    """On Linux this excludes memory-mapped files, which the kernel can evict at any time."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)
