"""Implementations of one workload, from a batch's document indices to logits or an optimizer step."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import torch
import torch._dynamo
import torch.fx.experimental._config
import torch_geometric.typing
from torch import Tensor
from torch_geometric.data import Batch, Data

from benchmarks.stock_pyg import StockGNN, get_stock_arguments
from benchmarks.workloads import Workload
from pyg_textgnn.nn import DenseTwin, TextGNN
from pyg_textgnn.training.optimizer import Optimizer
from pyg_textgnn.utils.device import enable_autocast

IMPLEMENTATIONS = (
    *("ours", "ours-scatter"),
    *("stock", "stock-scatter", "stock-compiled"),
    *("dense", "dense-compiled", "dense-sorted", "dense-sorted-compiled"),
)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def enable_dynamic_compilation() -> Iterator[None]:
    """Configure `torch.compile` to use one graph, without graph breaks, for all batch shapes."""
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, recompile_limit=256),
        torch.fx.experimental._config.patch(use_duck_shape=False),
    ):
        yield


class SparseImplementation:
    """`TextGNN` as the trainer runs it. The hyphenated suffixes of `name` select a variant."""

    def __init__(self, name: str, workload: Workload, device: torch.device, dtype: torch.dtype) -> None:
        self.variant, self.workload, self.device, self.dtype = name.split("-"), workload, device, dtype
        self.batches = workload.sorted_batches if "sorted" in self.variant else workload.shuffled_batches
        self.network = self.build_network().to(device)
        self.optimizer = Optimizer(self.network, workload.schedule, num_steps=1000)
        self.y = torch.arange(len(self.batches[0]), device=device) % workload.model.classify.out_features

    def build_network(self) -> torch.nn.Module:
        model = copy.deepcopy(self.workload.model)
        model.backend = "scatter" if "scatter" in self.variant else "torch"
        return model

    def collate(self, indices: np.ndarray) -> Data:
        return self.workload.datasets[self.network.training].collate(indices)

    def compute_logits(self, indices: np.ndarray) -> Tensor:
        return self.network(self.collate(indices))

    def make_training_context(self) -> AbstractContextManager:
        """Return the context manager that `run_training_step` requires."""
        return self.optimizer.use_sparse_embeddings()

    def set_training(self, mode: bool) -> None:
        self.network.train(mode)

    def run_training_step(self, batch_index: int) -> None:
        with enable_autocast(self.dtype, self.device):
            logits = self.compute_logits(self.batches[batch_index])
        smoothing = self.optimizer.schedule.label_smoothing
        torch.nn.functional.cross_entropy(logits.float(), self.y, label_smoothing=smoothing).backward()
        self.optimizer.step(100)
        synchronize(self.device)

    @torch.no_grad()
    def run_inference(self, batch_index: int) -> Tensor:
        with enable_autocast(self.dtype, self.device):
            return self.compute_logits(self.batches[batch_index]).float().cpu()


class StockImplementation(SparseImplementation):
    """Stock PyG layers on prebuilt graphs, collated as by PyG's `DataLoader`, with the same optimizer."""

    def build_network(self) -> torch.nn.Module:
        workload = self.workload
        self.graphs = {i: workload.datasets[True][i] for i in np.concatenate(self.batches).tolist()}
        network = StockGNN(workload.model, weighted="edge_weight" in workload.datasets[True][0])
        if "compiled" in self.variant:
            network.compile_submodules()
        return network

    def compute_logits(self, indices: np.ndarray) -> Tensor:
        data = Batch.from_data_list([self.graphs[i] for i in indices.tolist()]).to(self.device)
        disable_torch_scatter = torch_geometric.typing.WITH_TORCH_SCATTER and "scatter" not in self.variant
        with (
            patch("torch_geometric.typing.WITH_TORCH_SCATTER", False)
            if disable_torch_scatter
            else nullcontext()
        ):
            return self.network(*get_stock_arguments(data))

    def make_training_context(self) -> AbstractContextManager:
        return nullcontext()


class CompiledDenseTwin(DenseTwin):
    """`DenseTwin` with a compiled step. Padding and readout use boolean indexing and stay eager."""

    def __init__(self, model: TextGNN) -> None:
        super().__init__(model)
        self.step = torch.compile(self.step, dynamic=True)


class DenseImplementation(SparseImplementation):
    """`DenseTwin` with the library's collation, embedding, readout and optimizer: only the steps differ."""

    def build_network(self) -> torch.nn.Module:
        model = super().build_network()
        self.twin = (CompiledDenseTwin if "compiled" in self.variant else DenseTwin)(model)
        return model

    def set_training(self, mode: bool) -> None:
        self.twin.train(mode)

    def compute_logits(self, indices: np.ndarray) -> Tensor:
        return self.twin(self.twin.prepare(self.collate(indices), self.dtype))

    def estimate_memory_bytes(self) -> int:
        """Estimate the largest batch's memory: its adjacency, and 16 floats per channel, node and step."""
        padded_length = int(self.workload.lengths[np.concatenate(self.batches)].max()) + 1
        conv, node_count = self.twin.convs[0], len(self.batches[0]) * padded_length
        adjacency_bytes = conv.num_edge_types * node_count * padded_length * self.dtype.itemsize
        return adjacency_bytes + node_count * conv.channels * self.network.num_steps * 16 * 4


def make_implementation(
    name: str, workload: Workload, device: torch.device, dtype: torch.dtype
) -> SparseImplementation:
    implementation_class = {
        "ours": SparseImplementation,
        "stock": StockImplementation,
        "dense": DenseImplementation,
    }[name.split("-")[0]]
    return implementation_class(name, workload, device, dtype)
