"""The typed edges of a batch, with the indices that operators derive from them."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from pyg_textgnn.ops.backend import allow_reuse_in_training, check_range, is_on_host
from pyg_textgnn.utils.device import move_to_device

T = TypeVar("T")

BACKENDS = ("torch", "scatter")


class IndexCache(dict[Hashable, Any]):
    def get_or_build(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self:
            with allow_reuse_in_training():
                self[key] = build()
        return self[key]


class TypedAdjacency:
    """The edges for the fused step of :class:`TypedGGNNConv`. Build one per batch, and pass it to every step.

    Each back end derives its indices at first use, and caches them here.

    Args:
        edge_index: Sources and targets, of shape `(2, E)`.
        edge_type: Type ids, of shape `(E,)`.
        num_nodes: The number of nodes.
        edge_weight: Constant factors of the messages, of shape `(E,)`.
        device: A device to copy the edges to now. By default they are copied to that of the node states at
            first use.
        backend: `"torch"` selects the fastest back end. `"scatter"` aggregates with torch-scatter.
        edge_attr: Edge features of shape `(E, D)`, for a layer with `edge_channels`.

    Raises:
        ValueError: If shapes disagree, a node id is out of range, or `edge_weight` requires a gradient.
    """

    def __init__(
        self,
        edge_index: Tensor,
        edge_type: Tensor,
        num_nodes: int,
        edge_weight: Tensor | None = None,
        device: torch.device | str | None = None,
        backend: str = "torch",
        edge_attr: Tensor | None = None,
    ) -> None:
        if backend not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
        if edge_weight is not None and edge_weight.requires_grad:
            raise ValueError(
                "a TypedAdjacency is constant: to learn edge_weight, pass edge_index to the layer"
            )
        if edge_index.shape != (2, *edge_type.shape):
            raise ValueError("edge_type must hold one id for each column of edge_index")
        if edge_weight is not None and edge_weight.shape != edge_type.shape:
            raise ValueError("edge_weight must hold one number for each edge")
        error = ValueError(f"edge_index must hold node ids from 0 to {num_nodes - 1}")
        check_range(edge_index, 0, num_nodes, error)
        self.edge_index = edge_index
        self.edge_type = edge_type
        self.edge_weight = edge_weight
        self.edge_attr = edge_attr
        self.backend = backend
        self.num_nodes = self.num_rows = self.num_columns = num_nodes
        self.rows: Tensor | None = None  # The nodes to update, or None for all.
        self.columns: Tensor | None = None  # Each node's row of the input states, or None for the identity.
        # Caches of indices that depend on the edges, on the edges and `rows`, and also on `columns`.
        self.edge_cache, self.row_cache, self.cache = IndexCache(), IndexCache(), IndexCache()
        if device is not None:
            self.get_edges(torch.empty(0, device=device).device)

    def get_edges(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return `edge_index`, `edge_type` and `edge_weight` on `device`."""

        def move_edges() -> tuple[Tensor, Tensor, Tensor | None]:
            weight = None if self.edge_weight is None else move_to_device(self.edge_weight, device)
            index, types = (move_to_device(ids, device).long() for ids in (self.edge_index, self.edge_type))
            return index, types, weight

        return self.edge_cache.get_or_build(device, move_edges)

    def select_rows(self, rows: Tensor, validate: bool = True) -> Self:
        """Return the adjacency of a step that updates only `rows`, which are distinct node ids."""
        rows = torch.as_tensor(rows)
        if validate:
            error = ValueError(f"rows must hold distinct node ids from 0 to {self.num_nodes - 1}")
            check_range(rows, 0, self.num_nodes, error)
            if is_on_host(rows) and len(np.unique(rows.numpy())) < len(rows):
                raise error
        selection = copy.copy(self)
        selection.rows, selection.num_rows = rows.long(), len(rows)
        selection.row_cache, selection.cache = IndexCache(), IndexCache()
        return selection

    def select_columns(self, columns: Tensor, num_columns: int) -> Self:
        """Return the adjacency of a step that reads node `i` from input row `columns[i]`."""
        if is_on_host(columns):  # The CPU kernels check no index.
            check_range(columns, 0, num_columns, ValueError(f"columns must be below {num_columns}"))
        selection = copy.copy(self)
        selection.columns, selection.num_columns = columns, num_columns
        selection.cache = IndexCache()
        return selection

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_nodes={self.num_nodes}, num_edges={len(self.edge_type)})"
