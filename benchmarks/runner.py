"""One case of the speed benchmark: verify each implementation's outputs, then time them interleaved."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import mean, median
from typing import Any

import psutil
import torch

from benchmarks.implementations import (
    DenseImplementation,
    SparseImplementation,
    enable_dynamic_compilation,
    make_implementation,
)
from benchmarks.step_cost import MatmulFlopCounter, measure_peak_bytes, measure_peak_flops
from benchmarks.timing import time_interleaved
from benchmarks.workloads import Workload

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}  # Relative to the largest fp32 reference logit.
WARM_UP_SECONDS = 0.5
STEP_METHODS = {"train": "run_training_step", "infer": "run_inference"}


class BenchmarkCase:
    """`measurements` maps each implementation to its results, or to the reason for its exclusion."""

    def __init__(
        self,
        workload: Workload,
        names: list[str],
        device: torch.device,
        dtype: torch.dtype,
        memory_limit: float,
    ) -> None:
        self.workload, self.device, self.dtype, self.memory_limit = workload, device, dtype, memory_limit
        self.batch_count = len(workload.shuffled_batches) // 2
        self.active = {name: make_implementation(name, workload, device, dtype) for name in names}
        self.measurements: dict[str, Any] = {name: {} for name in names}

    def run(self) -> dict[str, Any]:
        with enable_dynamic_compilation():
            self._apply_to_active(self._verify_outputs)
            self._measure_time("infer")
            self._measure_flop_utilization("infer")
            with ExitStack() as stack:
                for implementation in self.active.values():
                    implementation.set_training(True)
                    stack.enter_context(implementation.make_training_context())
                self._measure_time("train")
                self._apply_to_active(self._measure_memory)
                self._measure_flop_utilization("train")
        return {
            "tokens": self.workload.compute_mean_tokens(self.workload.shuffled_batches[: self.batch_count]),
            **self.measurements,
        }

    def _apply_to_active(self, action: Callable[[str], None]) -> None:
        for name in list(self.active):
            self._call_with_error_handling(name, action, name)

    def _call_with_error_handling(self, name: str, action: Callable[[Any], Any], argument: Any) -> None:
        try:
            if name in self.active:
                action(argument)
        except torch.OutOfMemoryError:
            self._exclude(name, "out of memory")
        except Exception as error:  # A compiler may be missing, and generated code can fail in any way.
            if "compiled" not in name:
                raise
            print(f"{name}: {error!r:.300}")
            self._exclude(name, "did not compile")

    def _exclude(self, name: str, reason: str) -> None:
        del self.active[name]
        self.measurements[name] = reason

    def _verify_outputs(self, name: str) -> None:
        implementation, is_cuda = self.active[name], self.device.type == "cuda"
        if is_cuda:
            torch.cuda.empty_cache()
        free_bytes = torch.cuda.mem_get_info(self.device)[0] if is_cuda else psutil.virtual_memory().available
        memory_limit = min(self.memory_limit, free_bytes / 2)
        if (
            isinstance(implementation, DenseImplementation)
            and (required_bytes := implementation.estimate_memory_bytes()) > memory_limit
        ):
            return self._exclude(
                name, f"out of memory ({required_bytes / 1e9:.1f} GB, limit {memory_limit / 1e9:.1f})"
            )
        reference = SparseImplementation("ours", self.workload, self.device, torch.float32)
        reference.batches = implementation.batches
        for model in (reference, implementation):
            model.set_training(False)
        expected = reference.run_inference(0)
        error = float((implementation.run_inference(0) - expected).abs().max() / expected.abs().max())
        if not error < TOLERANCE[self.dtype]:
            return self._exclude(name, f"outputs differ by {error:.0e}")
        self.measurements[name]["error"] = error

    def _measure_time(self, mode: str) -> None:
        def warm_up(name: str) -> None:
            start = time.perf_counter()
            for batch in range(self.batch_count, 2 * self.batch_count):
                getattr(self.active[name], STEP_METHODS[mode])(batch)
                if time.perf_counter() - start > WARM_UP_SECONDS and self.device.type == "cpu":
                    break

        self._apply_to_active(warm_up)
        runs = {
            name: partial(self._call_with_error_handling, name, getattr(implementation, STEP_METHODS[mode]))
            for name, implementation in self.active.items()
        }
        # A corpus's batches differ in size, so epoch time is proportional to their mean.
        average = median if self.workload.sorted_batches is None else mean
        tokens = self.workload.compute_mean_tokens(self.workload.shuffled_batches[: self.batch_count])
        for name, seconds in time_interleaved(runs, self.batch_count).items() if runs else ():
            if name in self.active:
                implementation_tokens = self.workload.compute_mean_tokens(
                    self.active[name].batches[: self.batch_count]
                )
                self.measurements[name][f"{mode}_ms"] = (
                    1e3 * average(seconds) * tokens / implementation_tokens
                )

    def _measure_memory(self, name: str) -> None:
        implementation, lengths = self.active[name], self.workload.lengths
        largest_batch = max(
            range(self.batch_count), key=lambda batch: lengths[implementation.batches[batch]].sum()
        )
        # Include the gradient buffers that persist between steps.
        gradient_bytes = sum(
            weight.grad.nbytes for weight in implementation.network.parameters() if weight.grad is not None
        )
        peak = measure_peak_bytes(partial(implementation.run_training_step, largest_batch), self.device)
        self.measurements[name]["train_mb"] = (gradient_bytes + peak) / 1e6

    def _measure_flop_utilization(self, mode: str) -> None:
        """Record the FLOP/s of the required matrix products as a fraction of this machine's peak."""
        if "ours" not in self.active:
            return
        run = getattr(self.active["ours"], STEP_METHODS[mode])
        flops = mean(
            MatmulFlopCounter().count_flops(partial(run, batch)) for batch in range(self.batch_count)
        )
        sparse_measurements = self.measurements["ours"]
        sparse_measurements["best_gflops"] = measure_peak_flops(self.device, self.dtype) / 1e9
        sparse_measurements[f"{mode}_share"] = (
            flops / sparse_measurements["best_gflops"] / 1e6 / sparse_measurements[f"{mode}_ms"]
        )
