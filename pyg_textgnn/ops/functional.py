"""The operators. Each selects its back end from its inputs' device and dtype."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import GRUCell

from pyg_textgnn.ops import backend, cpu, reference
from pyg_textgnn.ops.adjacency import TypedAdjacency
from pyg_textgnn.ops.backend import check_chains, check_range
from pyg_textgnn.ops.packing import Packing
from pyg_textgnn.utils.device import get_autocast_dtype, move_to_device

_verified_kernels: set[tuple] = set()


def find_triton_kernel(name: str, tensor: Tensor, *widths: int) -> Any:
    """Return the Triton operator `name` for inputs like `tensor`, or None to use the torch operator.

    Triton compiles a kernel for each dtype and channel count (`widths`). At first use, each such variant is
    compared with the torch operator on a small input.
    """
    if not backend.uses_triton(tensor) or tensor.numel() == 0:
        return None
    key = name, tensor.device, tensor.dtype, widths, torch.is_grad_enabled()
    try:
        from pyg_textgnn.ops import cuda

        if key not in _verified_kernels:
            cuda.verify_kernel(*key)
            _verified_kernels.add(key)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton or its C compiler is missing, compilation fails, or results differ.
        backend.fall_back(
            f"The Triton kernel {name} is unusable ({type(error).__name__}: {str(error)[:300]})"
        )
        return None
    return getattr(cuda, name)


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """Apply `F.dropout`.

    On a CPU, torch's generator only seeds the mask, which is recomputed for backward.
    """
    if training and 0 < p < 1 and backend.uses_numba(x):
        return cpu.apply_dropout(x, p)
    return F.dropout(x, p, training)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `F.linear` to a matrix. The CPU kernel returns fp32, also where autocast rounds the factors."""
    return sum_projections([(x, weight)], bias)


def sum_projections(
    projections: Sequence[tuple[Tensor, Tensor]],
    bias: Tensor | None = None,
    lookup: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Sum `F.linear(x, weight)` over `projections`, `bias`, and `table[index]` from `lookup`."""
    if backend.uses_numba(*(lookup or ()), *(tensor for pair in projections for tensor in pair)):
        return cpu.sum_projections(projections, bias, lookup)
    output = None
    if projections:
        dtype = get_autocast_dtype(projections[0][1])
        inputs, weights = ([pair[i].to(dtype) for pair in projections] for i in (0, 1))
        if len(projections) > 1:
            # One product serves all inputs. Tensor cores need rows that are a multiple of 16 bytes.
            padding = -sum(weight.size(1) for weight in weights) % 8
            for parts in (inputs, weights):
                parts[:] = [torch.cat([*parts, parts[0].new_zeros(parts[0].size(0), padding)], dim=1)]
        output = F.linear(inputs[0], weights[0], bias)
    if lookup is not None:
        rows = reference.upcast(lookup[0]).index_select(0, lookup[1])
        output = rows if output is None else rows + output
    assert output is not None
    return output


def index_unique(keys: Tensor, mask: Tensor, num_keys: int, share_rows: bool) -> tuple[Tensor, Tensor]:
    """Return `values` and `inverse` such that `values[inverse]` equals `keys` wherever `mask` is true.

    On a CPU, `values` holds the distinct keys. On other devices it has a static size and may hold unused
    entries, and equal keys are certain to get the same row only with `share_rows`.

    Args:
        keys: Integers from 0 to `num_keys - 1`, of shape `(N,)`.
    """
    if backend.uses_numba(keys):
        return cpu.index_unique(keys, mask)
    if not backend.is_reference_mode() and num_keys <= len(keys):
        return torch.arange(num_keys, device=keys.device), keys
    rows = torch.arange(keys.size(0), device=keys.device)
    if share_rows:
        rows = rows.float() if keys.is_mps else rows  # MPS reduces no integers. fp32 is exact below 2**24.
        rows = rows.new_zeros(num_keys).scatter_reduce_(0, keys, rows, "amax").index_select(0, keys).long()
    return keys, rows


def compute_positions(mask: Tensor, graph: Tensor, last_nodes: Tensor) -> Tensor:
    """Return `(N, 3)`: each node's log position, its relative position, and its proximity to the start.

    Args:
        mask: The nodes that count, of shape `(N,)`. The others get zeros.
        graph: The sorted graph index of each node, of shape `(N,)`.
        last_nodes: The last node of each graph.
    """
    if backend.uses_numba(mask):
        return cpu.compute_positions(mask, last_nodes)
    return reference.compute_positions(mask, graph, last_nodes)


def scatter_rows(values: Tensor, source: Tensor, target: Tensor, weight: Tensor, num_rows: int) -> Tensor:
    """Return `num_rows` rows with `output[target[e]] += weight[e] * values[source[e]]`, summed in fp32.

    An entry whose `target` is -1 is skipped.
    """
    kernel = None
    if not weight.requires_grad:
        if backend.uses_numba(values, weight):
            kernel = cpu.scatter_rows
        elif not torch.are_deterministic_algorithms_enabled():  # This is the only kernel with atomics.
            kernel = find_triton_kernel("scatter_rows", values, values.size(1))
    return (kernel or reference.scatter_rows)(values, source, target, weight, num_rows)


def softmax_pool(
    x: Tensor, score_weight: Tensor, value_weight: Tensor, mask: Tensor, graph: Tensor, last_nodes: Tensor
) -> Tensor:
    """Sum `x @ value_weight.T` over each graph's nodes, weighted by a softmax of `x @ score_weight.T`.

    Value channel `k` uses score channel `k % len(score_weight)`. A graph with no unmasked node gives zeros.

    Args:
        x: Node states, of shape `(N, C)`.
        mask, graph, last_nodes: As for :func:`compute_positions`.

    Returns:
        A tensor of shape `(graphs, len(value_weight))`, in at least fp32.
    """
    weight = torch.cat([score_weight, value_weight])
    widths = len(score_weight), len(value_weight)
    if x.size(0) != graph.size(0):
        raise ValueError(f"the batch has {graph.size(0)} nodes, but there are {x.size(0)} states")
    if backend.uses_numba(x, weight):
        return cpu.softmax_pool(x, weight, widths[0], mask, graph, last_nodes)
    inputs = linear(x, weight)
    kernel = find_triton_kernel("softmax_pool", inputs, *widths) or reference.softmax_pool
    return kernel(inputs, widths[0], mask, graph, last_nodes)


def bidirectional_gru(x: Tensor, gru: torch.nn.GRU, packing: Packing, index: Tensor | None = None) -> Tensor:
    """Run the bidirectional `gru` over concatenated sequences. The recurrence is never in half precision.

    Args:
        x: Inputs of shape `(N, in_channels)`, or with `index` the rows that stand for `x[index]`.

    Returns:
        A tensor of shape `(N, 2 * hidden_channels)`.
    """
    x = x.to(next(gru.parameters()).dtype)
    if len(x if index is None else index) != len(packing.sequence):
        raise ValueError(f"the sequences have {len(packing.sequence)} items: give one input for each")
    if not packing.step_sizes:
        # Still a function of every weight, because distributed training fails on unused parameters.
        return x.new_zeros(0, 2 * gru.hidden_size) + sum(t.sum() for t in (x, *gru.parameters()))
    if backend.uses_numba(x):
        return cpu.bidirectional_gru(x, gru, packing, index)
    rows = packing.items if index is None else index[packing.items]
    return reference.bidirectional_gru(x, gru, packing, rows)


def prefers_fused_step(x: Tensor, edge_weight: Tensor | None) -> bool:
    """Return whether raw edges should take :func:`ggnn_step`, because its kernels read COO edges directly."""
    return backend.uses_triton(x) and (edge_weight is None or not edge_weight.requires_grad)


def count_saved_states(
    weight: Tensor, backend_name: str, num_types: int, num_sweeps: int, num_nodes: int
) -> int:
    """Estimate how many fp32 copies of the node states one step needs to train, on the device of `weight`."""
    if backend_name == "torch" and backend.uses_numba(weight):
        return 1 + num_sweeps
    if backend_name == "torch" and find_triton_kernel("gru_cell", weight, weight.size(1)):
        return 7 + 2 * (num_types - num_sweeps) + 4 * num_sweeps
    return 12 + 5 * num_types + 3 * num_sweeps * num_nodes.bit_length()


def check_edge_types(adjacency: TypedAdjacency, num_types: int, swept: Sequence[int]) -> None:
    """Reject type ids out of range, and `swept` types that are not chains.

    Host edges are checked on the host.
    """
    check_range(
        adjacency.edge_type, 0, num_types, ValueError(f"edge_type must hold ids from 0 to {num_types - 1}")
    )
    for type_id in swept:
        source, target = adjacency.edge_index.long()
        check_chains(source, target, adjacency.edge_type, type_id, adjacency.num_nodes)


def ggnn_step(
    x: Tensor,
    adjacency: TypedAdjacency,
    aggr: str,
    matrices: Tensor,
    gates: Sequence[tuple[int, Tensor, Tensor]],
    gru: GRUCell,
) -> Tensor:
    """Return the new states of the nodes that `adjacency` updates.

    Args:
        x: The states, of shape `(adjacency.num_columns, C)`.
        aggr: `"mean"`, `"sum"` or `"max"`.
        matrices: Each edge type's matrix, of shape `(types, C, C)`, to multiply row vectors.
        gates: For each swept type its id, its gate's matrix to multiply row vectors, and its gate's bias.
    """
    num_types, channels, _ = matrices.shape
    if x.shape != (adjacency.num_columns, channels):
        raise ValueError(f"x must have the shape {(adjacency.num_columns, channels)}, not {tuple(x.shape)}")
    swept = tuple(sorted(type_id for type_id, *_ in gates))
    uses_numba = adjacency.backend == "torch" and backend.uses_numba(matrices)
    # The CPU kernels check chains while they index them.
    check = partial(check_edge_types, adjacency, num_types, () if uses_numba else swept)
    adjacency.edge_cache.get_or_build(("checked", num_types, swept), check)
    if uses_numba:
        return cpu.ggnn_step(x.float(), adjacency, aggr, matrices, gates, gru)

    if adjacency.columns is not None:
        x = reference.upcast(x).index_select(0, adjacency.columns)
    dtype = get_autocast_dtype(matrices)
    x, matrices = x.to(dtype), matrices.to(dtype)
    rows = None if adjacency.rows is None else move_to_device(adjacency.rows, x.device)
    messages = []
    if len(swept) < num_types:
        build = partial(_build_aggregation_index, adjacency, aggr, num_types, swept, x.device)
        index = adjacency.row_cache.get_or_build((x.device, aggr, num_types, swept), build)
        unswept = [matrices[t] for t in range(num_types) if t not in swept] if swept else []
        weight = torch.cat(unswept) if swept else matrices.flatten(0, 1)
        num_slots = adjacency.num_rows * (num_types - len(swept))
        if aggr == "max" or adjacency.backend == "scatter":
            reduce = "max" if aggr == "max" else "sum"
            sums = reference.scatter_rows(x, *index, num_slots, reduce, adjacency.backend == "scatter")
        else:
            sums = scatter_rows(x, *index, num_slots)
        messages.append(sums.reshape(adjacency.num_rows, len(weight)) @ weight)
    for type_id, gate_weight, gate_bias in gates:
        build_scan = partial(_build_scan_index, adjacency, type_id, x.device)
        scan_index = adjacency.edge_cache.get_or_build((x.device, type_id), build_scan)
        weight = torch.cat([matrices[type_id], gate_weight.to(dtype)], dim=1)
        inputs = torch.addmm(F.pad(gate_bias, (channels, 0)).to(dtype), x, weight)
        scan = find_triton_kernel("gated_scan", inputs, channels) or reference.gated_scan
        received = scan(inputs, *scan_index)
        messages.append(received if rows is None else received.index_select(0, rows))
    state = x if rows is None else x.index_select(0, rows)
    update = find_triton_kernel("gru_cell", state, channels) or reference.gru_cell
    message = sum(messages[1:], messages[0])
    return update(message, state, gru.weight_ih, gru.weight_hh, gru.bias_ih, gru.bias_hh)


def _get_weighted_edges(adjacency: TypedAdjacency, device: torch.device) -> tuple[Tensor, ...]:
    edge_index, edge_type, weight = adjacency.get_edges(device)
    weight = torch.ones_like(edge_type, dtype=torch.float32) if weight is None else reference.upcast(weight)
    return *edge_index.contiguous(), edge_type, weight


def _build_aggregation_index(
    adjacency: TypedAdjacency, aggr: str, num_types: int, swept: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each edge's source, its slot among the updated rows' unswept types or -1, and its weight."""
    source, target, edge_type, weight = _get_weighted_edges(adjacency, device)
    is_skipped = edge_type < 0  # Padding.
    if adjacency.rows is not None:
        rows = move_to_device(adjacency.rows, device)
        row_of_node = target.new_full((adjacency.num_nodes,), -1)
        target = row_of_node.scatter_(0, rows, torch.arange(len(rows), device=device)).index_select(0, target)
        is_skipped |= target < 0
    num_unswept = num_types - len(swept)
    slot = torch.add(edge_type, target, alpha=num_unswept)
    for type_id in swept:
        is_skipped |= edge_type == type_id
        slot -= (edge_type > type_id).long()
    slot.masked_fill_(is_skipped, -1)
    if aggr == "mean":
        shifted = slot + 1
        # Integer counts are exact at any degree.
        degree = slot.new_zeros(adjacency.num_rows * num_unswept + 1, dtype=torch.int32)
        degree.scatter_add_(0, shifted, torch.ones_like(slot, dtype=torch.int32))
        weight = weight / degree.index_select(0, shifted)
    return source, slot, weight


def _build_scan_index(adjacency: TypedAdjacency, type_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    source, target, edge_type, weight = _get_weighted_edges(adjacency, device)
    return reference.build_scan_index(source, target, weight, edge_type == type_id, adjacency.num_nodes)
