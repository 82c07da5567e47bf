"""CSR matrices, and the matrices and predecessor arrays that the kernels derive from a `TypedAdjacency`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_textgnn.ops.adjacency import TypedAdjacency
from pyg_textgnn.ops.cpu.lanes import LANES, load, prefetch, store, vector_kernel
from pyg_textgnn.utils.device import to_numpy
from pyg_textgnn.utils.errors import SweepError
from pyg_textgnn.utils.jit import jit_kernel

# Long rows are summed in blocks of this many entries, to limit the rounding error.
_BLOCK_SIZE = 64
_PREFETCH_ENTRIES = 4
_LINE_FLOATS = 16


@dataclass(eq=False)
class SparseMatrix:
    """A constant matrix. Row `i` has the entries `ptr[i]:ptr[i + 1]` of `col` and `value`; duplicates add."""

    ptr: np.ndarray
    col: np.ndarray
    value: np.ndarray
    num_cols: int

    @classmethod
    def from_coo(cls, row: np.ndarray, col: np.ndarray, value: np.ndarray, shape: tuple[int, int]) -> Self:
        """Build a matrix from entries in any order, with fp32 values."""
        matrix = cls(np.zeros(shape[0] + 1, np.int64), np.empty_like(col), np.empty_like(value), shape[1])
        _sort_by_row(row, col, value, matrix.ptr, matrix.col, matrix.value)
        return matrix

    @classmethod
    def from_index(cls, index: np.ndarray, num_cols: int) -> Self:
        """Build the matrix for which `matrix @ x` is `x[index]`."""
        return cls(np.arange(len(index) + 1), index, np.ones(len(index), np.float32), num_cols)

    def remap_columns(self, index: np.ndarray, num_cols: int) -> Self:
        """Return the matrix whose product with `x` is this one's product with `x[index]`."""
        return replace(self, col=index[self.col], num_cols=num_cols)

    def __len__(self) -> int:
        return len(self.ptr) - 1

    def gather(self, rows: slice, x: np.ndarray, addend: np.ndarray, out: np.ndarray) -> None:
        """`out = self[rows] @ x + addend`. `addend` may be `out`, or one row to add to every row."""
        _gather(self.ptr[rows.start : rows.stop + 1], self.col, self.value, x, addend, out)

    def scatter(self, rows: slice, grad: np.ndarray, out: np.ndarray, first_col: int) -> None:
        """`out += self[rows].T @ grad`, where `out` lacks the rows before `first_col`."""
        _scatter(self.ptr[rows.start : rows.stop + 1], self.col, self.value, grad, out, first_col)

    def get_column_range(self, rows: slice) -> slice:
        """Return the range of columns in which `rows` have entries."""
        col = self.col[self.ptr[rows.start] : self.ptr[rows.stop]]
        return slice(col.min(), col.max() + 1) if len(col) else slice(0, 0)

    def reduce_max(self, x: Tensor) -> Tensor:
        """Return the product with `x`, with a maximum in place of the sum. An empty row gives 0."""
        ptr, col = torch.from_numpy(self.ptr), torch.from_numpy(self.col)
        if (self.value != 1).any():  # `embedding_bag` weights entries only in a sum.
            x, col = x.index_select(0, col) * torch.from_numpy(self.value)[:, None], torch.arange(len(col))
        return F.embedding_bag(col, x, ptr, mode="max", include_last_offset=True)


@jit_kernel
def _sort_by_row(
    row: np.ndarray, col: np.ndarray, value: np.ndarray, ptr: np.ndarray, cols: np.ndarray, values: np.ndarray
) -> None:
    for entry in range(len(row)):
        ptr[row[entry]] += 1
    for i in range(1, len(ptr)):
        ptr[i] += ptr[i - 1]
    for entry in range(len(row) - 1, -1, -1):  # Each row fills from its end, which leaves `ptr` at its start.
        slot = ptr[row[entry]] - 1
        ptr[row[entry]] = slot
        cols[slot] = col[entry]
        values[slot] = value[entry]


@jit_kernel(inline="always")
def _prefetch_rows(x: np.ndarray, col: np.ndarray, start: int, stop: int, first_col: int) -> None:
    """Prefetch the rows of `x` for the entries after a short row.

    Those of a word table are in random order.
    """
    if stop - start <= _PREFETCH_ENTRIES:
        for entry in range(start + _PREFETCH_ENTRIES, min(stop + _PREFETCH_ENTRIES, len(col))):
            for k in range(0, x.shape[1], _LINE_FLOATS):
                prefetch(x, (col[entry] - first_col, k))


@vector_kernel
def _gather(
    ptr: np.ndarray, col: np.ndarray, value: np.ndarray, x: np.ndarray, addend: np.ndarray, out: np.ndarray
) -> None:
    width = out.shape[1]
    for i in range(len(out)):
        start, stop = ptr[i], ptr[i + 1]
        row = min(i, len(addend) - 1)
        _prefetch_rows(x, col, start, stop, 0)
        if stop - start == 1:
            source, factor = col[start], value[start]
            for k in range(0, width, LANES):
                store(out, (i, k), load(addend, (row, k)) + factor * load(x, (source, k)))
            continue
        for k in range(0, width, LANES):
            store(out, (i, k), load(addend, (row, k)))
        if stop - start <= _BLOCK_SIZE:
            for entry in range(start, stop):
                source, factor = col[entry], value[entry]
                for k in range(0, width, LANES):
                    store(out, (i, k), load(out, (i, k)) + factor * load(x, (source, k)))
            continue
        for first in range(start, stop, _BLOCK_SIZE):
            for k in range(0, width, LANES):
                subtotal = value[first] * load(x, (col[first], k))
                for entry in range(first + 1, min(first + _BLOCK_SIZE, stop)):
                    subtotal = subtotal + value[entry] * load(x, (col[entry], k))
                store(out, (i, k), load(out, (i, k)) + subtotal)


@vector_kernel
def _scatter(
    ptr: np.ndarray, col: np.ndarray, value: np.ndarray, grad: np.ndarray, out: np.ndarray, first_col: int
) -> None:
    for i in range(len(grad)):
        _prefetch_rows(out, col, ptr[i], ptr[i + 1], first_col)
        for entry in range(ptr[i], ptr[i + 1]):
            target, factor = col[entry] - first_col, value[entry]
            for k in range(0, grad.shape[1], LANES):
                store(out, (target, k), load(out, (target, k)) + factor * load(grad, (i, k)))


_MAX_HUB_FRACTION = 0.6  # A type is factorized if it has at most this many hubs for each updated node.


class FactorizedAdjacency(NamedTuple):
    """One type's adjacency matrix as `scatter @ gather`, so that `W_t` multiplies as few rows as possible.

    If all the type's edges touch one of a few hubs, `gather` has a row for each hub: its own state if it is a
    source, or the sum that it receives. Otherwise `gather` is None, and `scatter` is the whole matrix.
    """

    gather: SparseMatrix | None
    scatter: SparseMatrix


class ScanIndex(NamedTuple):
    """The edges of a swept type. Column 0 is the forward direction, and column 1 the backward direction.

    Attributes:
        predecessor: `(nodes, 2)` the edge's source, or -1 if there is none.
        weight: `(nodes, 2)` the edge's weight, or 0 if there is none.
        crossing_changes: Its cumulative sum counts the edges that cross the boundary before each node.
    """

    predecessor: np.ndarray
    weight: np.ndarray
    crossing_changes: np.ndarray


def get_scan_index(adjacency: TypedAdjacency, type_id: int) -> ScanIndex:
    def build_index() -> ScanIndex:
        size = adjacency.num_nodes
        index = ScanIndex(
            np.full((size, 2), -1), np.zeros((size, 2), np.float32), np.zeros(size + 1, np.int64)
        )
        if not _link_predecessors(*_get_typed_edges(adjacency, type_id), *index):
            raise SweepError.for_edge_type(type_id)
        return index

    return adjacency.edge_cache.get_or_build(("numba scan", type_id), build_index)


def get_selectors(adjacency: TypedAdjacency) -> tuple[SparseMatrix | None, ...]:
    """Return the matrices that select nodes from states, rows from nodes, and rows from states.

    Nodes are all nodes, and rows are those that the step updates. None is the identity.
    """

    def build_selectors() -> tuple[SparseMatrix | None, ...]:
        nodes = rows = None
        if adjacency.columns is not None:
            nodes = SparseMatrix.from_index(to_numpy(adjacency.columns), adjacency.num_columns)
        if adjacency.rows is not None:
            rows = SparseMatrix.from_index(to_numpy(adjacency.rows), adjacency.num_nodes)
        return nodes, rows, nodes if rows is None else _remap_columns(rows, adjacency)

    return adjacency.cache.get_or_build("numba selectors", build_selectors)


def get_factorization(adjacency: TypedAdjacency, type_id: int, aggr: str) -> FactorizedAdjacency | None:
    """Return one type's adjacency matrix, or None if none of its edges reaches an updated node."""
    key = "numba factors", type_id, aggr

    def remap_factors() -> FactorizedAdjacency | None:
        factors = adjacency.row_cache.get_or_build(key, partial(_factorize_edges, adjacency, type_id, aggr))
        if factors is None:
            return None
        if factors.gather is None:
            return factors._replace(scatter=_remap_columns(factors.scatter, adjacency))
        return factors._replace(gather=_remap_columns(factors.gather, adjacency))

    return adjacency.cache.get_or_build(key, remap_factors)


def _remap_columns(matrix: SparseMatrix, adjacency: TypedAdjacency) -> SparseMatrix:
    if adjacency.columns is None:
        return matrix
    return matrix.remap_columns(to_numpy(adjacency.columns), adjacency.num_columns)


def _get_typed_edges(adjacency: TypedAdjacency, type_id: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the targets, sources and weights of one type's edges."""

    def sort_edges() -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        edge_index = np.ascontiguousarray(to_numpy(adjacency.edge_index), np.int64)
        types, weight = to_numpy(adjacency.edge_type), adjacency.edge_weight
        weights = None if weight is None else np.ascontiguousarray(to_numpy(weight.float()))
        if not (types[1:] < types[:-1]).any():
            return edge_index, types, weights
        order = np.argsort(types.astype(np.min_scalar_type(types.max())), kind="stable")  # A radix sort.
        return edge_index.take(order, axis=1), types[order], None if weights is None else weights[order]

    edge_index, types, weights = adjacency.edge_cache.get_or_build("numba edges", sort_edges)
    start, stop = types.searchsorted(np.array([type_id, type_id + 1], types.dtype))
    weights = np.ones(stop - start, np.float32) if weights is None else weights[start:stop]
    return edge_index[1, start:stop], edge_index[0, start:stop], weights


def _factorize_edges(adjacency: TypedAdjacency, type_id: int, aggr: str) -> FactorizedAdjacency | None:
    num_nodes, num_rows = adjacency.num_nodes, adjacency.num_rows
    row, col, value = _get_typed_edges(adjacency, type_id)
    if adjacency.rows is not None:
        row_of_node = np.full(num_nodes, -1)
        row_of_node[to_numpy(adjacency.rows)] = np.arange(num_rows)
        row = row_of_node[row]
        valid_entries = np.flatnonzero(row >= 0)
        row, col, value = row[valid_entries], col[valid_entries], value[valid_entries]
    if len(row) == 0:
        return None

    # Each edge gives an entry of `gather` or of `scatter`, and each hub gives one of the other.
    max_hubs = 0 if aggr == "max" else int(_MAX_HUB_FRACTION * num_rows)  # A maximum does not factorize.
    entries = np.empty((2, len(row) + max_hubs), np.int64)
    values = np.empty(len(row) + max_hubs, np.float32)
    value = value.copy()
    counts = np.zeros((2, num_nodes), np.int64)
    hubs = np.full((2, num_nodes), -1)
    num_hubs, split = _factorize_through_hubs(row, col, value, aggr == "mean", counts, hubs, entries, values)
    if num_hubs < 0:
        return FactorizedAdjacency(None, SparseMatrix.from_coo(row, col, value, (num_rows, num_nodes)))

    def build_matrix(part: slice, shape: tuple[int, int]) -> SparseMatrix:
        return SparseMatrix.from_coo(entries[0, part], entries[1, part], values[part], shape)

    gather = build_matrix(slice(split), (num_hubs, num_nodes))
    return FactorizedAdjacency(
        gather, build_matrix(slice(split + max_hubs - num_hubs, None), (num_rows, num_hubs))
    )


@jit_kernel
def _link_predecessors(
    target: np.ndarray,
    source: np.ndarray,
    edge_weight: np.ndarray,
    predecessor: np.ndarray,
    weight: np.ndarray,
    crossing_changes: np.ndarray,
) -> bool:
    """Fill the last three arrays, and return whether the edges are chains.

    `crossing_changes` is the difference array of the number of edges that cross each node boundary.
    """
    for edge in range(len(target)):
        node = target[edge]
        direction = 1 if source[edge] > node else 0
        if predecessor[node, direction] >= 0 or source[edge] == node:
            return False
        predecessor[node, direction] = source[edge]
        weight[node, direction] = edge_weight[edge]
        crossing_changes[min(node, source[edge]) + 1] += 1
        crossing_changes[max(node, source[edge]) + 1] -= 1
    return True


@jit_kernel
def _factorize_through_hubs(
    row: np.ndarray,
    col: np.ndarray,
    value: np.ndarray,
    is_mean: bool,
    counts: np.ndarray,
    hubs: np.ndarray,
    entries: np.ndarray,
    values: np.ndarray,
) -> tuple[int, int]:
    """Write `gather`'s entries from the front of `entries` and `values`, and `scatter`'s from the back.

    Returns the number of hubs, or -1 if they exceed the capacity, and the number of `gather`'s entries.
    For a mean, it also divides `value`. `counts` and `hubs` are scratch arrays for targets and sources.
    """
    for edge in range(len(row)):
        counts[0, row[edge]] += 1
        counts[1, col[edge]] += 1
    for edge in range(len(row) if is_mean else 0):
        value[edge] /= np.float32(counts[0, row[edge]])
    num_hubs, front, back = 0, 0, len(values)
    for edge in range(len(row)):
        # An edge is assigned to its endpoint of higher degree.
        is_source = 1 if counts[1, col[edge]] > counts[0, row[edge]] else 0
        node = col[edge] if is_source else row[edge]
        is_new = hubs[is_source, node] < 0
        if is_new:
            if num_hubs == len(values) - len(row):
                return -1, 0
            hubs[is_source, node] = num_hubs
            num_hubs += 1
        if is_new or not is_source:
            entries[0, front] = hubs[is_source, node]
            entries[1, front] = col[edge]
            values[front] = np.float32(1) if is_source else value[edge]
            front += 1
        if is_new or is_source:
            back -= 1
            entries[0, back] = row[edge]
            entries[1, back] = hubs[is_source, node]
            values[back] = value[edge] if is_source else np.float32(1)
    return num_hubs, front
