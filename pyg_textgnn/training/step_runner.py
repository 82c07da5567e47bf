"""Runs training steps eagerly, on batches that the host collates."""

import math
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pyg_textgnn.labels.target import Target
from pyg_textgnn.training.optimizer import Optimizer
from pyg_textgnn.utils import distributed
from pyg_textgnn.utils.batching import BatchSource, prefetch_batches, split_by_node_budget
from pyg_textgnn.utils.device import enable_autocast, get_node_budget, move_to_device
from pyg_textgnn.utils.rng import isolate_rng


class LabeledBatchSource(NamedTuple):
    """Documents with a label and a loss weight for each of their output rows."""

    source: BatchSource
    y: np.ndarray
    weight: np.ndarray | None = None


class _Chunk(NamedTuple):
    """The documents of one forward pass. A step that exceeds the node budget accumulates several."""

    indices: np.ndarray
    loss_scale: float
    ends_step: bool


class StepRunner:
    """Computes the gradients of each batch, and applies them.

    Attributes:
        loss_sum: The sum of the steps' losses on this rank, on the device. The caller may reset it in place.
    """

    def __init__(
        self,
        network: Any,
        target: Target,
        data: LabeledBatchSource,
        optimizer: Optimizer,
        dtype: torch.dtype,
        seed: int,
        deterministic: bool,
    ) -> None:
        self.network = network
        self.target = target
        self.data = data
        self.optimizer = optimizer
        self.dtype = dtype
        self.seed = seed
        self.deterministic = deterministic
        self.device = next(network.parameters()).device
        self.loss_sum = torch.zeros((), device=self.device)
        self.parallel = None
        if distributed.get_world_size() > 1:
            self.parallel = DistributedDataParallel(network, find_unused_parameters=True)

    def run_steps(self, batches: list[np.ndarray], first_step: int) -> Generator[None, None, None]:
        """Take one step for each array of document indices in `batches`, and yield after each."""
        chunks = (chunk for batch in batches for chunk in self._split_batch(batch))
        with (
            self.optimizer.use_sparse_embeddings(self.parallel is None),
            closing(prefetch_batches(self._load_chunk, chunks, self.device)) as loaded,
        ):
            for step in range(first_step, first_step + len(batches)):
                with self._seed_step(step):
                    for *inputs, ends_step in loaded:
                        with nullcontext() if self.parallel is None or ends_step else self.parallel.no_sync():
                            self._accumulate_gradients(*inputs)
                        if ends_step:
                            break
                    self.optimizer.step(step)
                yield

    def close(self) -> None:
        """Release what only training needs."""

    def _seed_step(self, step: int) -> AbstractContextManager:
        seed = hash((self.seed, step, distributed.get_rank())) % 2**32
        return isolate_rng(seed, self.device, self.deterministic)

    def _accumulate_gradients(self, batch: Any, y: Tensor, weight: Tensor) -> None:
        with enable_autocast(self.dtype, self.device):
            logits = (self.parallel or self.network)(batch)
        # Any further rows belong to padding.
        losses = self.target.compute_losses(
            logits[: len(y)].float(), y, self.optimizer.schedule.label_smoothing
        )
        losses.backward(weight)
        self.loss_sum += losses.detach() @ weight

    def _split_batch(self, batch: np.ndarray) -> list[_Chunk]:
        """Return this rank's shard of a step's documents, in chunks."""
        sizes = self.data.source.sizes
        shard = distributed.get_local_shard(batch, sizes)
        if len(shard) == 0:  # The other ranks wait for this one's gradients, so it sends zeros.
            return [_Chunk(batch[[sizes[batch].argmin()]], 0.0, True)]
        # DDP averages gradients, and we need the sum.
        loss_scale = distributed.get_world_size() / len(self.data.source.get_rows(batch))
        # Smaller chunks spare an encoder from recomputing its activations. A token is about one subword.
        max_subwords = getattr(getattr(self.network, "encoder", None), "max_stored_subwords", math.inf)
        chunks = split_by_node_budget(
            shard, sizes, int(min(get_node_budget(self.device), 0.8 * max_subwords))
        )
        return [_Chunk(indices, loss_scale, indices is chunks[-1]) for indices in chunks]

    def _get_targets(self, indices: np.ndarray, loss_scale: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the documents' labels and loss weights, on the host."""
        rows = self.data.source.get_rows(indices)
        weight = np.ones(len(rows)) if self.data.weight is None else self.data.weight[rows]
        return torch.from_numpy(self.data.y[rows]), torch.from_numpy((loss_scale * weight).astype(np.float32))

    def _load_chunk(self, chunk: _Chunk) -> tuple[Any, Tensor, Tensor, bool]:
        y, weight = (
            move_to_device(x, self.device) for x in self._get_targets(chunk.indices, chunk.loss_scale)
        )
        return self.data.source.collate(chunk.indices), y, weight, chunk.ends_step
