"""The operators in torch, for any device. Shapes are static and no value is read back from a device."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pyg_textgnn.ops import backend
from pyg_textgnn.ops.packing import Packing
from pyg_textgnn.utils.errors import import_extra

MIN_SCORE = -1e30  # Finite, so that the difference of two masked scores is not NaN.
CUDNN_MAX_LENGTH = 65_535  # It fails on a longer sequence: https://github.com/pytorch/pytorch/issues/133751
_cudnn_flags_lock = threading.Lock()


def upcast(x: Tensor) -> Tensor:
    """Return `x` in at least fp32. In bf16, a sum of ones stops growing at 256."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def scatter_rows(
    values: Tensor,
    source: Tensor,
    target: Tensor,
    weight: Tensor,
    num_rows: int,
    reduce: str = "sum",
    use_torch_scatter: bool = False,
) -> Tensor:
    messages = upcast(values).index_select(0, source)
    messages = messages * weight.to(messages.dtype)[:, None]
    index = (target + 1)[:, None].expand_as(messages)  # Row 0 collects the skipped entries.
    output = messages.new_zeros(num_rows + 1, values.size(1))
    if use_torch_scatter:
        torch_scatter = import_extra("torch_scatter", "scatter", "The back end 'scatter'")
        output = torch_scatter.scatter(messages, index, dim=0, dim_size=num_rows + 1, reduce=reduce)
    elif reduce == "max":
        output = output.scatter_reduce(0, index, messages, "amax", include_self=False)
    else:
        output = output.scatter_add(0, index, messages)
    return output[1:].to(values.dtype)


def build_scan_index(
    source: Tensor, target: Tensor, weight: Tensor, is_swept: Tensor, num_nodes: int
) -> tuple[Tensor, Tensor]:
    """Return each node's predecessors along the edges `is_swept`, and the weights of those edges.

    Both have the shape `(num_nodes, 2)`: column 0 is for the edge from an earlier node, and column 1 for the
    edge from a later node. Without such an edge, the predecessor is the node itself and the weight is 0.
    """
    slot = 2 * target + (source > target).long()
    offset = slot.new_zeros(2 * num_nodes).scatter_add(0, slot, torch.where(is_swept, source - target, 0))
    link = weight.new_zeros(2 * num_nodes).scatter_add(0, slot, torch.where(is_swept, weight, 0))
    return offset.view(-1, 2) + torch.arange(num_nodes, device=slot.device)[:, None], link.view(-1, 2)


def solve_recurrence(message: Tensor, gate: Tensor, predecessor: Tensor, link: Tensor) -> Tensor:
    """Solve `r[i] = gate[p] * link[i] * r[p] + (1 - gate[p]) * message[i]` for `p = predecessor[i]`.

    Args:
        message: What each node would receive over one hop, of shape `(N, C)`.
        gate: The fraction of its input that each node passes on, of shape `(N, C)`.
        predecessor, link: One column of each result of :func:`build_scan_index`.
    """
    gate = gate.index_select(0, predecessor)
    received = (1 - gate) * message
    scale = link[:, None] * gate
    # Pointer doubling: each round adds what the predecessor has received, and then jumps to its predecessor.
    for _ in range(32 if torch.compiler.is_compiling() else len(message).bit_length()):
        received = received + scale * received.index_select(0, predecessor)
        ancestor = predecessor.index_select(0, predecessor)
        if backend.is_on_host(ancestor) and torch.equal(ancestor, predecessor):
            break
        scale = scale * scale.index_select(0, predecessor)
        predecessor = ancestor
    return received


def gated_scan(inputs: Tensor, predecessor: Tensor, link: Tensor) -> Tensor:
    """Sweep `inputs`, `(N, 2 C)` values and gate logits.

    Each half of the `C` channels takes one direction.
    """
    value, gate = upcast(inputs).chunk(2, dim=1)
    halves = value.tensor_split(2, dim=1), gate.sigmoid().tensor_split(2, dim=1)
    directions = zip(*halves, predecessor.unbind(1), link.to(value.dtype).unbind(1), strict=True)
    received = [
        solve_recurrence(weight[:, None] * values.index_select(0, source), gates, source, weight)
        for values, gates, source, weight in directions
    ]
    return torch.cat(received, dim=1).to(inputs.dtype)


def gru_cell(message: Tensor, state: Tensor, *parameters: Tensor) -> Tensor:
    return torch.gru_cell(message, state, *(parameter.to(state.dtype) for parameter in parameters))


def softmax_pool(inputs: Tensor, num_scores: int, mask: Tensor, graph: Tensor, last_nodes: Tensor) -> Tensor:
    """Pool the columns of `inputs` after the first `num_scores` by a softmax of those over each graph."""
    score, value = upcast(inputs).tensor_split([num_scores], dim=1)
    score = score.masked_fill(~mask[:, None], MIN_SCORE)
    index = graph[:, None].expand_as(score)
    maximum = score.new_full((last_nodes.size(0), num_scores), MIN_SCORE)
    maximum = maximum.scatter_reduce(0, index, score.detach(), "amax")
    weight = (score - maximum.index_select(0, graph)).exp().masked_fill(~mask[:, None], 0)
    # The sum is 0 for a graph whose nodes are all masked, and otherwise at least 1.
    total = torch.zeros_like(maximum).scatter_add(0, index, weight).clamp(min=0.5)
    weighted = (weight / total.index_select(0, graph)).repeat(1, value.size(1) // num_scores) * value
    output = value.new_zeros(last_nodes.size(0), value.size(1))
    return output.scatter_add(0, graph[:, None].expand_as(value), weighted)


def compute_positions(mask: Tensor, graph: Tensor, last_nodes: Tensor) -> Tensor:
    first_nodes = F.pad(last_nodes + 1, (1, 0))
    index = (torch.arange(graph.size(0), device=graph.device) - first_nodes.index_select(0, graph)).float()
    lengths = index.new_zeros(last_nodes.size(0)).scatter_add(0, graph, mask.float()).clamp(min=1)
    log_position = index.clamp(max=8192).log1p() / 2 - 1.5
    relative_position = 2 * index / lengths.index_select(0, graph) - 1
    start_proximity = 2 * (index.clamp(max=512) / -16).exp()
    return torch.stack([log_position, relative_position, start_proximity], dim=1).masked_fill(
        ~mask[:, None], 0
    )


def bidirectional_gru(x: Tensor, gru: torch.nn.GRU, packing: Packing, rows: Tensor) -> Tensor:
    packed = PackedSequence(F.embedding(rows[:, 0], x), torch.tensor(packing.step_sizes, device="cpu"))
    needs_gradients = torch.is_grad_enabled() and x.requires_grad
    # In eval mode, cuDNN saves nothing for a backward pass.
    use_cudnn = len(packing.step_sizes) <= CUDNN_MAX_LENGTH and (gru.training or not needs_gradients)
    # In float16, as under any autocast, or in TF32, an output would depend on the rest of the batch.
    with torch.autocast(x.device.type, enabled=False), _configure_cudnn(use_cudnn):
        return gru(packed)[0].data[packing.slots[:, 0]]


@contextmanager
def _configure_cudnn(enabled: bool) -> Iterator[None]:
    """Unlike `cudnn.flags`, this does not read the legacy TF32 flag, which raises once the new one is set."""
    cudnn: Any = torch.backends.cudnn
    with _cudnn_flags_lock, ExitStack() as stack:
        if not enabled:
            stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        elif cudnn.rnn.fp32_precision == "tf32":
            stack.callback(setattr, cudnn.rnn, "fp32_precision", "tf32")
            cudnn.rnn.fp32_precision = "ieee"
        yield
