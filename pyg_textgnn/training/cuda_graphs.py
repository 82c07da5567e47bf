"""Training steps over a corpus on the device. On CUDA, the host only replays one graph for each step."""

import gc
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from pyg_textgnn import ops
from pyg_textgnn.nn import TextGNN
from pyg_textgnn.ops import backend
from pyg_textgnn.training.device_corpus import BatchShape, DeviceCorpus, FlatGraphs, flatten_batch
from pyg_textgnn.training.step_runner import StepRunner
from pyg_textgnn.utils import distributed
from pyg_textgnn.utils.batching import prefetch_batches, split_by_node_budget
from pyg_textgnn.utils.device import get_free_memory

logger = logging.getLogger("pyg_textgnn")

SHARD_MEMORY_FRACTION = 0.25  # Of the free memory of the device, and of the host, which assembles a shard.
MIN_SHARD_BYTES = 2**25
PART_NODES = 2**17  # The nodes that one thread collates at once while a shard is loaded.
# A larger step gains nothing from a CUDA graph, whose memory pool would double its footprint.
MAX_CAPTURED_NODES = 2**17


def can_keep_corpus_on_device(network: torch.nn.Module) -> bool:
    """Return whether :class:`DeviceStepRunner` can train `network`."""
    if not isinstance(network, TextGNN) or backend.is_on_host(network.virtual):
        return False
    return network.supports_padding() and network.backend == "torch" and distributed.get_world_size() == 1


class CudaGraphRecorder:
    """Captures functions as CUDA graphs that share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def run_and_capture(self, function: Callable[[], None]) -> Callable[[], None] | None:
        """Run `function` once, and return a function that replays it, or None if the capture fails.

        The eager run compiles kernels and creates optimizer state. The capture itself executes nothing.
        """
        caller_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller_stream)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                function()
                return None if backend.fallback_reason else self._capture(function)
        finally:
            caller_stream.wait_stream(self.stream)

    def _capture(self, function: Callable[[], None]) -> Callable[[], None] | None:
        generator = torch.cuda.default_generators[self.device.index]
        generator_state = generator.clone_state()
        try:
            return self._record_graph(function).replay
        except BaseException as error:
            generator.graphsafe_set_state(generator_state)  # A failed capture leaves it in capture mode.
            if not isinstance(error, Exception):
                raise
            reason = f"CUDA graph capture failed ({type(error).__name__}: {str(error)[:300]})"
            logger.debug(reason, exc_info=True)
            if isinstance(error, torch.OutOfMemoryError):  # The torch operators would need even more memory.
                logger.warning("%s. Continuing without CUDA graphs, which is slower.", reason)
            else:
                backend.fall_back(reason)
            return None

    def _record_graph(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # During a capture, the allocator cannot release its cached blocks.
        with ExitStack() as stack:
            if gc.isenabled():  # Destroying an unreferenced graph would invalidate the capture.
                gc.disable()
                stack.callback(gc.enable)
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                function()
            except BaseException:
                self._abort_capture(graph)
                raise
            graph.capture_end()
        return graph

    def _abort_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # It only repeats that an earlier error occurred.
            # Some torch versions then leave the allocator in capture mode, for which there is no public
            # reset.
            with suppress(RuntimeError, AttributeError):
                torch._C._cuda_endAllocateToPool(self.device.index, self.pool)


def make_recorder(device: torch.device) -> CudaGraphRecorder | None:
    """Return a recorder for `device`, or None if it has no CUDA graphs."""
    try:
        return CudaGraphRecorder(device) if device.type == "cuda" else None
    except RuntimeError as error:
        backend.fall_back(f"CUDA graphs are unavailable ({error})")
        return None


class DeviceStepRunner(StepRunner):
    """Collates padded batches on the device. Each step reads its documents and learning rate from there.

    A corpus that fits is copied once. A larger one is copied in shards, each of which holds the documents of
    consecutive steps, so the batches are the same as on any other device.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.corpus = DeviceCorpus(self.device, self.network.num_words)
        self.recorder = None if self.deterministic else make_recorder(self.device)
        self.replays: dict[BatchShape, Callable[[], None]] = {}
        # The next position in the buffer `order`, and the next one in `lr_factors`.
        self.cursors = torch.zeros(2, dtype=torch.long, device=self.device)

        sizes = self.data.source.sizes
        sample = np.random.default_rng(0).permutation(len(sizes))[:256]
        sample = split_by_node_budget(sample, sizes, PART_NODES)[0]
        bytes_per_node = self._load_part(sample).nbytes / (sizes[sample] + 1).sum()
        shard_bytes = float(MIN_SHARD_BYTES)
        if bytes_per_node * (sizes + 1).sum() > shard_bytes:
            free_bytes = min(get_free_memory(self.device), get_free_memory(torch.device("cpu")))
            shard_bytes = max(shard_bytes, SHARD_MEMORY_FRACTION * free_bytes)
        self.shard_nodes = int(shard_bytes / bytes_per_node)
        self.is_resident = (sizes + 1).sum() <= self.shard_nodes
        if self.is_resident:
            self._load_shard(np.arange(len(sizes)))

    def run_steps(self, batches: list[np.ndarray], first_step: int) -> Generator[None, None, None]:
        for optimizer in self.optimizer.tables:  # The run may have been resumed from one on a CPU.
            optimizer.apply_deferred_updates()
        for start, stop in self._split_into_shards(batches):
            shard = batches[start:stop]
            documents = order = np.concatenate(shard)
            if not self.is_resident:
                self._load_shard(documents)
                order = np.arange(len(documents))
            steps = range(first_step + start, first_step + stop)
            self._write_schedule(order, steps)
            rows = np.split(order, np.cumsum([len(batch) for batch in shard[:-1]], dtype=int))
            for step, batch, batch_rows in zip(steps, shard, rows, strict=True):
                with self._seed_step(step):
                    self._dispatch_step(batch, batch_rows)
                yield

    def close(self) -> None:
        self.replays.clear()
        self.corpus.buffers.clear()

    def _split_into_shards(self, batches: list[np.ndarray]) -> Iterator[tuple[int, int]]:
        sizes = np.array([self.data.source.sizes[batch].sum() + len(batch) - 1 for batch in batches])
        shards = split_by_node_budget(np.arange(len(batches)), sizes, self.shard_nodes)
        return pairwise([0, *(int(shard[-1]) + 1 for shard in shards)])

    def _load_part(self, documents: np.ndarray) -> FlatGraphs:
        """Collate `documents`, and make every check of their values, which the steps then skip."""
        data = self.data.source.collate(documents)
        self.network.validate_training_batch(data)
        return flatten_batch(data, *self._get_targets(documents), self.network.num_words)

    def _load_shard(self, documents: np.ndarray) -> None:
        chunks = split_by_node_budget(documents, self.data.source.sizes, PART_NODES)
        with closing(prefetch_batches(self._load_part, chunks, self.device)) as parts:
            if self.corpus.load(list(parts), headroom=1.0 if self.is_resident else 1.2):
                self._drop_graphs()

    def _write_schedule(self, order: np.ndarray, steps: range) -> None:
        """Copy the next steps' documents and learning rates to the device, into buffers for a whole epoch."""
        size = len(self.data.y)
        factors = np.array([self.optimizer.get_lr_factor(step) for step in steps], np.float32)
        for name, values in {"order": order, "lr_factors": factors}.items():
            self.corpus.write(name, [torch.from_numpy(np.pad(values, (0, size - len(values))))])
        self.cursors.zero_()

    def _drop_graphs(self) -> None:
        """Destroy all graphs together, because they share a memory pool and a cuBLAS workspace."""
        if self.replays and self.recorder is not None:
            self.replays.clear()
            self.recorder = make_recorder(self.device)

    def _dispatch_step(self, batch: np.ndarray, rows: np.ndarray) -> None:
        """Take the step on the documents `batch`, which are at `rows` in the current shard."""
        is_small = self.corpus.counts["nodes"][rows].sum() <= MAX_CAPTURED_NODES
        if not is_small:
            stops = np.cumsum([len(chunk.indices) for chunk in self._split_batch(batch)])
            self._run_step(
                [self.corpus.get_shape(chunk, round_up=False) for chunk in np.split(rows, stops[:-1])]
            )
            return
        shape = self.corpus.get_shape(rows, round_up=True)
        if self.recorder is None or backend.fallback_reason:
            self._run_step([shape])
        elif shape in self.replays:
            self.replays[shape]()
        elif replay := self.recorder.run_and_capture(partial(self._run_step, [shape])):
            self.replays[shape] = replay
        else:
            self.network.zero_grad()  # An interrupted capture leaves gradients that were never computed.
            self.replays.clear()
            self.recorder = None

    def _run_step(self, shapes: list[BatchShape]) -> None:
        """Take the next step of the schedule. This reads no host value that changes between steps."""
        buffers = self.corpus.buffers
        document_cursor, step_cursor = self.cursors.split(1)
        batch_size = sum(shape.documents for shape in shapes)
        for shape in shapes:
            positions = torch.arange(shape.documents, device=self.device) + document_cursor
            batch = self.corpus.collate(buffers["order"].index_select(0, positions), shape)
            with ops.skip_validation():
                self._accumulate_gradients(batch, batch.y, batch.weight / batch_size)
            document_cursor += shape.documents
        self.optimizer.apply_gradients(buffers["lr_factors"].index_select(0, step_cursor)[0])
        step_cursor += 1
