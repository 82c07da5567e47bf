"""The peak memory and FLOP count of one step."""

import math
import os
import tracemalloc
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.implementations import synchronize
from benchmarks.timing import time_call
from pyg_textgnn.ops.cpu import matrix_product, tiles
from pyg_textgnn.ops.cpu.matrix_product import multiply
from pyg_textgnn.ops.cpu.tiles import run_in_parallel
from pyg_textgnn.pretrained.fast_transformer import HAS_ONEDNN
from pyg_textgnn.training import muon


def measure_peak_bytes(run: Callable[[], Any], device: torch.device) -> int:
    """Return the peak memory that `run` allocates above the initial allocation.

    On a GPU that is the allocator's own count. On a CPU it is the peak of torch's allocations, replayed from
    the profiler's events, plus the peak of NumPy's and Python's.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        baseline_bytes = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - baseline_bytes
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the profiler reports each start and stop.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tracemalloc.start()
        try:
            run()
            python_peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return python_peak + max(accumulate((event.nbytes() for event in events), initial=0))


class MatmulFlopCounter(TorchDispatchMode):
    """Counts the FLOPs of the executed matrix products, in torch and in the library's kernels.

    Skipped products are not counted, and recomputation for checkpointing is disabled.
    """

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.strip("_")
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            self.flops += 2 * out.numel() * args[1 if "add" in name else 0].size(-1)
        return out

    def count_flops(self, run: Callable[[], Any]) -> int:
        tile_flops = []

        def multiply_and_count(
            a: np.ndarray, b: np.ndarray, addend: np.ndarray, out: np.ndarray, *options: Any
        ) -> Any:
            tile_flops.append(2 * out.size * len(b))
            multiply(a, b, addend, out, *options)

        with (
            self,
            patch.multiple(tiles, multiply=multiply_and_count, MAX_SAVED_VALUES=math.inf),
            # Muon's products can be intercepted only in the uncompiled function.
            patch.object(muon, "newton_schulz", matrix_product.newton_schulz.py_func),
            patch.object(matrix_product, "multiply", multiply_and_count),
        ):
            run()
        return self.flops + sum(tile_flops)


@cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the highest matmul FLOP/s of `device`: on a CPU, over MKL, oneDNN and the library's kernel."""
    shapes = [(8192, 8192, 8192)] if device.type == "cuda" else [(2048, 128, 384), (2048, 1024, 1024)]
    rates = []
    for rows, inner, columns in shapes:
        a, b = (torch.randn(size, device=device, dtype=dtype) for size in ((rows, inner), (inner, columns)))
        for product in [torch.mm] * 5 + [_multiply_with_onednn] * (5 if HAS_ONEDNN and a.is_cpu else 0):
            synchronize(device)
            seconds = time_call(product, a, b)[1] + time_call(synchronize, device)[1]
            rates.append(2 * rows * inner * columns / seconds)
    if device.type == "cpu":
        rates += [_measure_tiled_flops(dtype == torch.bfloat16) for _ in range(9)]
    return max(rates)


def _multiply_with_onednn(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], "")


def _measure_tiled_flops(in_bf16: bool, repeats: int = 30) -> float:
    """Return the FLOP/s when each thread multiplies cache-resident matrices."""
    shapes = (192, 256), (256, 384), (1, 384), (192, 384)
    thread_operands = [
        [torch.randn(shape).numpy() for shape in shapes] for _ in range(torch.get_num_threads())
    ]

    def multiply_repeatedly(matrices: list[np.ndarray]) -> None:
        for _ in range(repeats):
            multiply(*matrices, in_bf16, False)

    return (
        len(thread_operands)
        * repeats
        * 2
        * 192
        * 256
        * 384
        / time_call(run_in_parallel, multiply_repeatedly, thread_operands)[1]
    )
