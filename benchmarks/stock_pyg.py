"""Stock PyG: the same network from `RGCNConv` and `GRUCell`, and a conventional training loop."""

import copy
from collections import Counter
from itertools import chain
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.backend
import torch_geometric.typing
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import RGCNConv, SimpleConv

from pyg_textgnn.nn import TextGNN
from pyg_textgnn.settings.presets import PASSAGE
from pyg_textgnn.text import Tokenizer
from pyg_textgnn.utils.device import enable_autocast


class WeightedRGCNConv(torch.nn.Module):
    """`RGCNConv`'s per-relation loop around `SimpleConv`, which unlike it accepts edge weights."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight)
        self.mean = SimpleConv("mean")

    def forward(self, h: Tensor, edge_index: Tensor, edge_type: Tensor, edge_weight: Tensor) -> Tensor:
        masks = (edge_type == t for t in range(len(self.weight)))
        means = (self.mean(h, edge_index[:, mask], edge_weight[mask]) for mask in masks)
        return sum(mean @ weight for mean, weight in zip(means, self.weight, strict=True))


class StockGNN(torch.nn.Module):
    """A copy of the function and the weights of `model`, a network of the preset `passage`."""

    def __init__(self, model: TextGNN, weighted: bool = False) -> None:
        super().__init__()
        if not torch_geometric.typing.WITH_SEGMM:
            # Otherwise `RGCNConv` runs its `segment_matmul` heuristic in every call, and cannot be compiled.
            torch_geometric.backend.use_segment_matmul = False
        model = copy.deepcopy(model)
        self.num_words = model.num_words
        self.dropout = model.dropout
        self.embedding = model.embedding
        self.project = model.project
        self.virtual = model.virtual
        self.convs = torch.nn.ModuleList()
        self.grus = torch.nn.ModuleList()
        for step in map(model.get_conv, range(model.num_steps)):
            size = step.channels
            conv = RGCNConv(size, size, step.num_edge_types, aggr=step.aggr, root_weight=False, bias=False)
            conv.weight.data = step.compute_type_matrices().detach()
            self.convs.append(WeightedRGCNConv(conv.weight.data) if weighted else conv)
            self.grus.append(step.gru)
        self.classify = model.classify

    def forward(self, x: Tensor, ptr: Tensor, *edges: Tensor) -> Tensor:
        h = self.embed(x)
        passages = []
        for conv, gru in zip(self.convs, self.grus, strict=True):
            h = self.run_step(conv, gru, h, *edges)
            passages.append(h[ptr[1:] - 1])
        return self.classify(F.dropout(torch.cat(passages, dim=1), self.dropout, self.training))

    def compile_submodules(self) -> None:
        """Compile the embedding and the step. Sharing one graph across steps cuts compile time to a third."""
        for name in ("embed", "run_step"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=True))

    def embed(self, x: Tensor) -> Tensor:
        h = self.project(self.embedding(x.clamp(max=self.num_words - 1)))
        virtual = self.virtual if len(self.virtual) == 1 else self.virtual[(x - self.num_words).clamp(min=0)]
        return torch.where((x < self.num_words)[:, None], h, virtual)

    @staticmethod
    def run_step(conv: torch.nn.Module, gru: torch.nn.GRUCell, h: Tensor, *edges: Tensor) -> Tensor:
        # On a GPU the cell returns bf16, in which the mean's neighbor count saturates at 256.
        return gru(conv(h.float(), *edges), h)


def get_stock_arguments(data: Batch) -> tuple[Tensor, ...]:
    weights = () if data.edge_weight is None else (data.edge_weight,)
    return data.x, data.ptr, data.edge_index, data.edge_type, *weights


class StockClassifier:
    """The `passage` preset in stock PyG, from strings. It uses `Tokenizer`, so that the tokens are equal."""

    def __init__(self, epochs: int, device: torch.device, dtype: torch.dtype) -> None:
        self.epochs, self.device, self.dtype, self.tokenizer = epochs, device, dtype, Tokenizer()

    def fit(self, texts: list[str], y: np.ndarray) -> Self:
        documents = [self.tokenizer(text).tokens for text in texts]
        validation_size = len(texts) // 10
        counts = Counter(chain.from_iterable(documents[validation_size:]))
        self.ids = {word: i for i, word in enumerate((w for w, count in counts.items() if count > 1), 1)}
        graphs = [
            self._build_graph(tokens, label) for tokens, label in zip(documents, y.tolist(), strict=True)
        ]
        loader = self._make_loader(graphs[validation_size:], shuffle=True)
        self.network = StockGNN(TextGNN(len(self.ids) + 1, int(y.max()) + 1)).to(self.device)
        optimizer = torch.optim.Adam(self.network.parameters(), PASSAGE["lr"], fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.epochs * len(loader))
        best_score = -1.0
        for _ in range(self.epochs):
            self.network.train()
            for data in loader:
                optimizer.zero_grad()
                F.cross_entropy(self._compute_logits(data).float(), data.y).backward()
                optimizer.step()
                schedule.step()
            if (
                score := (self._predict_classes(graphs[:validation_size]) == y[:validation_size]).mean()
            ) > best_score:
                best_score, best_state = score, copy.deepcopy(self.network.state_dict())
        self.network.load_state_dict(best_state)
        return self

    def predict(self, texts: list[str]) -> np.ndarray:
        return self._predict_classes([self._build_graph(self.tokenizer(text).tokens) for text in texts])

    def _build_graph(self, tokens: list[str], label: int = 0) -> Data:
        x = torch.tensor([*(self.ids.get(token, 0) for token in tokens), len(self.ids) + 1])
        words = torch.arange(len(tokens))
        sequential = torch.stack([words[:-1], words[1:]])
        passage = torch.stack([words, torch.full_like(words, len(tokens))])
        edge_index = torch.cat([sequential, sequential.flip(0), passage, passage.flip(0)], dim=1)
        edge_type = (torch.arange(edge_index.size(1)) >= 2 * sequential.size(1)).long()
        return Data(x, edge_index, edge_type=edge_type, y=label)

    def _make_loader(self, graphs: list[Data], shuffle: bool = False) -> DataLoader:
        return DataLoader(graphs, PASSAGE["batch_size"], shuffle, pin_memory=self.device.type == "cuda")

    def _compute_logits(self, data: Batch) -> Tensor:
        with enable_autocast(self.dtype, self.device):
            return self.network(*get_stock_arguments(data.to(self.device, non_blocking=True)))

    @torch.no_grad()
    def _predict_classes(self, graphs: list[Data]) -> np.ndarray:
        self.network.eval()
        return (
            torch.cat([self._compute_logits(data).argmax(dim=1) for data in self._make_loader(graphs)])
            .cpu()
            .numpy()
        )
