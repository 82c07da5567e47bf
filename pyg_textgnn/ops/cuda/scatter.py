"""Weighted gather and scatter-add over COO edges in any order. The backward pass is the same kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_textgnn.ops.cuda.launch import launch

BLOCK_EDGES = 32


@triton.jit(do_not_specialize=["num_edges"])
def _scatter_rows_kernel(
    values_ptr: tl.tensor, source_ptr: tl.tensor, target_ptr: tl.tensor, weight_ptr: tl.tensor,
    output_ptr: tl.tensor, num_edges: tl.tensor,
    CHANNELS: tl.constexpr, BLOCK_EDGES: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    edge = tl.program_id(0).to(tl.int64) * BLOCK_EDGES + tl.arange(0, BLOCK_EDGES)
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    source = tl.load(source_ptr + edge, edge < num_edges, other=-1)
    target = tl.load(target_ptr + edge, edge < num_edges, other=-1)
    is_active = (source >= 0) & (target >= 0)
    weight = tl.load(weight_ptr + edge, is_active, other=0.0)
    mask = is_active[:, None] & (channel < CHANNELS)[None, :]
    rows = tl.load(values_ptr + source[:, None] * CHANNELS + channel[None, :], mask, other=0.0)
    rows = rows.to(tl.float32) * weight[:, None]

    max_target = tl.max(tl.where(is_active, target, -1))
    if tl.min(tl.where(is_active, target, max_target)) != max_target:
        tl.atomic_add(output_ptr + target[:, None] * CHANNELS + channel[None, :], rows, mask, sem="relaxed")
    elif max_target >= 0:
        # All edges share one target, as at a hub node: reduce first, to avoid contended atomics.
        output_row = output_ptr + max_target * CHANNELS + channel
        tl.atomic_add(output_row, tl.sum(rows, 0), channel < CHANNELS, sem="relaxed")


class _ScatterRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, source: Tensor, target: Tensor, weight: Tensor, num_rows: int
    ) -> Tensor:
        ctx.save_for_backward(source, target, weight)
        ctx.num_source_rows, channels = values.shape
        output = values.new_zeros(num_rows, channels, dtype=torch.float32)
        block_channels = min(128, triton.next_power_of_2(channels))
        grid = triton.cdiv(len(source), BLOCK_EDGES), triton.cdiv(channels, block_channels)
        arguments = values.contiguous(), source, target, weight, output, len(source)
        launch(_scatter_rows_kernel, grid, *arguments, channels, BLOCK_EDGES, block_channels)
        return output.to(values.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        source, target, weight = ctx.saved_tensors
        return _ScatterRows.apply(grad_output, target, source, weight, ctx.num_source_rows), *[None] * 4


def scatter_rows(values: Tensor, source: Tensor, target: Tensor, weight: Tensor, num_rows: int) -> Tensor:
    return _ScatterRows.apply(
        values, source.contiguous(), target.contiguous(), weight.float().contiguous(), num_rows
    )
