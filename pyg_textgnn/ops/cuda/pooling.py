"""Softmax pooling over each graph's nodes, as an online softmax.

Several programs share a graph, and each writes a log-sum-exp and a pooled value. Merging those is softmax
pooling again, so the same kernel does it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_textgnn.ops import reference
from pyg_textgnn.ops.cuda.launch import differentiate_reference, launch

BLOCK_ROWS = 32
MAX_SPLITS = 128
MIN_SCORE = tl.constexpr(reference.MIN_SCORE)


@triton.jit(do_not_specialize=["num_splits", "rows_per_graph"])
def _pool_kernel(
    inputs_ptr: tl.tensor, mask_ptr: tl.tensor, last_nodes_ptr: tl.tensor, output_ptr: tl.tensor,
    num_splits: tl.tensor, rows_per_graph: tl.tensor,
    SCORES: tl.constexpr, VALUES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Write `VALUES` log-sum-exps and then `VALUES` pooled values for one split of one graph."""
    program = tl.program_id(0).to(tl.int64)
    graph = program // num_splits
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    if last_nodes_ptr is None:
        start = graph * rows_per_graph
        stop = start + rows_per_graph
    else:
        start = tl.load(last_nodes_ptr + graph - 1, graph > 0, other=-1) + 1
        stop = tl.load(last_nodes_ptr + graph) + 1
    start += program % num_splits * BLOCK_ROWS
    maximum = tl.full([BLOCK_CHANNELS], MIN_SCORE, tl.float32)
    total = tl.zeros([BLOCK_CHANNELS], tl.float32)
    weighted_sum = tl.zeros([BLOCK_CHANNELS], tl.float32)
    while start < stop:
        node = start + tl.arange(0, BLOCK_ROWS)
        is_included = node < stop
        if mask_ptr is not None:
            is_included = tl.load(mask_ptr + node, is_included, other=0) != 0
        mask = is_included[:, None] & (channel < VALUES)[None, :]
        inputs = inputs_ptr + node[:, None] * (SCORES + VALUES)
        score = tl.load(inputs + (channel % SCORES)[None, :], mask, other=0.0).to(tl.float32)
        score = tl.where(mask, score, MIN_SCORE)
        value = tl.load(inputs + SCORES + channel[None, :], mask, other=0.0).to(tl.float32)
        new_maximum = tl.maximum(maximum, tl.max(score, 0))
        rescale = tl.exp(maximum - new_maximum)
        weight = tl.where(mask, tl.exp(score - new_maximum[None, :]), 0.0)
        total = total * rescale + tl.sum(weight, 0)
        weighted_sum = weighted_sum * rescale + tl.sum(weight * value, 0)
        maximum = new_maximum
        start += num_splits * BLOCK_ROWS
    total = tl.maximum(total, 1.0)  # It is 0 without nodes, and otherwise at least 1.
    output = output_ptr + program * (2 * VALUES) + channel
    tl.store(output, maximum + tl.log(total), channel < VALUES)
    tl.store(output + VALUES, weighted_sum / total, channel < VALUES)


@triton.jit(do_not_specialize=["num_nodes"])
def _pool_backward_kernel(
    inputs_ptr: tl.tensor, mask_ptr: tl.tensor, graph_ptr: tl.tensor, pooled_ptr: tl.tensor,
    grad_output_ptr: tl.tensor, grad_inputs_ptr: tl.tensor, num_nodes: tl.tensor,
    SCORES: tl.constexpr, VALUES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    node = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channel = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    store_mask = (node < num_nodes)[:, None] & (channel < SCORES)
    mask = store_mask & (tl.load(mask_ptr + node, node < num_nodes, other=0) != 0)[:, None]
    graph = tl.load(graph_ptr + node, node < num_nodes, other=0)[:, None]
    offsets = node[:, None] * (SCORES + VALUES) + channel
    pooled = pooled_ptr + graph * (2 * VALUES) + channel
    score = tl.load(inputs_ptr + offsets, mask, other=0.0).to(tl.float32)
    weight = tl.exp(score - tl.load(pooled, mask, other=0.0))
    grad_score = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    for first in tl.static_range(0, VALUES, SCORES):
        grad_value = weight * tl.load(grad_output_ptr + graph * VALUES + first + channel, mask, other=0.0)
        value = tl.load(inputs_ptr + offsets + SCORES + first, mask, other=0.0).to(tl.float32)
        grad_score += grad_value * (value - tl.load(pooled + VALUES + first, mask, other=0.0))
        tl.store(grad_inputs_ptr + offsets + SCORES + first, grad_value, store_mask)
    tl.store(grad_inputs_ptr + offsets, grad_score, store_mask)


class _SoftmaxPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, num_scores: int, mask: Tensor, graph: Tensor, last_nodes: Tensor
    ) -> Tensor:
        num_graphs, num_values = len(last_nodes), inputs.size(1) - num_scores
        num_splits = min(MAX_SPLITS, triton.cdiv(len(inputs), num_graphs * BLOCK_ROWS))
        blocks = BLOCK_ROWS, min(64, triton.next_power_of_2(num_values))
        num_blocks = triton.cdiv(num_values, blocks[1])
        partials = inputs.new_empty(num_graphs * num_splits, 2 * num_values, dtype=torch.float32)
        pooled = partials.new_empty(num_graphs, 2 * num_values)
        arguments = inputs, mask, last_nodes, partials, num_splits, 0, num_scores, num_values
        launch(_pool_kernel, (len(partials), num_blocks), *arguments, *blocks)
        merge_arguments = partials, None, None, pooled, 1, num_splits, num_values, num_values
        launch(_pool_kernel, (num_graphs, num_blocks), *merge_arguments, *blocks)
        ctx.save_for_backward(inputs, mask, graph, pooled, last_nodes)
        return pooled[:, num_values:].clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, mask, graph, pooled, last_nodes = ctx.saved_tensors
        num_values = grad_output.size(1)
        num_scores = inputs.size(1) - num_values
        if torch.is_grad_enabled():
            constants = num_scores, mask, graph, last_nodes
            return differentiate_reference(reference.softmax_pool, [inputs], constants, grad_output)
        block_channels = min(64, triton.next_power_of_2(num_scores))
        grad_inputs = torch.empty_like(inputs)
        grid = triton.cdiv(len(inputs), BLOCK_ROWS), triton.cdiv(num_scores, block_channels)
        pointers = inputs, mask, graph, pooled, grad_output.contiguous(), grad_inputs
        launch(
            _pool_backward_kernel,
            grid,
            *pointers,
            len(inputs),
            num_scores,
            num_values,
            BLOCK_ROWS,
            block_channels,
        )
        return grad_inputs, *[None] * 4


def softmax_pool(inputs: Tensor, num_scores: int, mask: Tensor, graph: Tensor, last_nodes: Tensor) -> Tensor:
    indices = (index.contiguous() for index in (mask, graph, last_nodes))
    return _SoftmaxPool.apply(inputs.contiguous(), num_scores, *indices)
