"""A sweep as a gated linear recurrence over the whole batch.

    received[i] = link[i] * (z[p] * received[p] + (1 - z[p]) * value[p]),   z = sigmoid(gate)

`p` is the predecessor of node `i`: an earlier node for the first half of the channels, and a later one for
the rest. If all predecessors are adjacent nodes, a chunked parallel scan computes this, and its gradient is
the same recurrence in the opposite direction. Otherwise one program for each connected run of nodes visits
them in order. Both kernels are launched, and one returns at once, so the host never inspects the graph.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_textgnn.ops import reference
from pyg_textgnn.ops.cuda.launch import differentiate_reference, launch

CHUNK_SIZE = 64
LOOKBACK_CHUNKS = 16


@triton.jit
def _compose_affine(
    first_scale: tl.tensor, first_shift: tl.tensor, second_scale: tl.tensor, second_shift: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return first_scale * second_scale, first_shift * second_scale + second_shift


@triton.jit
def _get_last_row(block: tl.tensor, NUM_ROWS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, NUM_ROWS)[:, None] == NUM_ROWS - 1, block, 0.0), 0)


@triton.jit
def _store_gradients(
    inputs_ptr: tl.tensor, received_ptr: tl.tensor, grad_inputs_ptr: tl.tensor, grad_sent: tl.tensor,
    node: tl.tensor, channel: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store the gradients of a node's value and gate logit, given that of what it sends. Return the gate."""
    offsets = node * (2 * CHANNELS) + channel
    value = tl.load(inputs_ptr + offsets, mask, other=0.0).to(tl.float32)
    gate = tl.sigmoid(tl.load(inputs_ptr + offsets + CHANNELS, mask, other=0.0).to(tl.float32))
    received = tl.load(received_ptr + node * CHANNELS + channel, mask, other=0.0).to(tl.float32)
    grad_value = grad_sent * (1 - gate)
    tl.store(grad_inputs_ptr + offsets, grad_value, mask)
    tl.store(grad_inputs_ptr + offsets + CHANNELS, grad_value * gate * (received - value), mask)
    return gate


@triton.jit(do_not_specialize=["num_nodes"])
def _chunked_scan_kernel(
    inputs_ptr: tl.tensor, link_ptr: tl.tensor, max_hop_ptr: tl.tensor, received_ptr: tl.tensor,
    grad_received_ptr: tl.tensor, grad_inputs_ptr: tl.tensor, totals_ptr: tl.tensor, num_nodes: tl.tensor,
    CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, CHUNK_SIZE: tl.constexpr,
    LOOKBACK_CHUNKS: tl.constexpr, IS_BACKWARD: tl.constexpr, WRITE_TOTALS: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(max_hop_ptr) > 1:
        return
    chunk = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1)
    half: tl.constexpr = (CHANNELS + 1) // 2
    channel = direction * half + tl.program_id(2) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    channel_mask = channel < tl.minimum((direction + 1) * half, CHANNELS)
    position = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    is_descending = (direction == 1) != IS_BACKWARD
    node = tl.where(is_descending, num_nodes - 1 - position, position)
    previous = tl.where(is_descending, node + 1, node - 1)
    has_previous = (position > 0) & (position < num_nodes)
    mask = has_previous[:, None] & channel_mask[None, :]

    previous_inputs = inputs_ptr + previous[:, None] * (2 * CHANNELS) + channel[None, :]
    gate = tl.sigmoid(tl.load(previous_inputs + CHANNELS, mask, other=0.0).to(tl.float32))
    if IS_BACKWARD:
        link = tl.load(link_ptr + 2 * previous + direction, has_previous, other=0.0)
        grad_pointers = grad_received_ptr + previous[:, None] * CHANNELS + channel[None, :]
        shift = tl.load(grad_pointers, mask, other=0.0).to(tl.float32)
    else:
        link = tl.load(link_ptr + 2 * node + direction, has_previous, other=0.0)
        shift = (1 - gate) * tl.load(previous_inputs, mask, other=0.0).to(tl.float32)
    scale, shift = tl.associative_scan((link[:, None] * gate, link[:, None] * shift), 0, _compose_affine)

    if WRITE_TOTALS:
        totals = totals_ptr + chunk * (2 * CHANNELS) + channel
        tl.store(totals, _get_last_row(scale, CHUNK_SIZE), channel_mask)
        tl.store(totals + CHANNELS, _get_last_row(shift, CHUNK_SIZE), channel_mask)
    else:
        # Compose earlier chunks' totals until their scale is exactly 0: at a chain's start, or by underflow.
        carry = tl.zeros([BLOCK_CHANNELS], tl.float32)
        carry_scale = tl.full([BLOCK_CHANNELS], 1.0, tl.float32)
        stop = chunk
        while (stop > 0) & (tl.max(tl.abs(carry_scale)) > 0):
            earlier = stop - LOOKBACK_CHUNKS + tl.arange(0, LOOKBACK_CHUNKS)
            earlier_mask = (earlier >= 0)[:, None] & channel_mask[None, :]
            earlier_totals = totals_ptr + earlier[:, None] * (2 * CHANNELS) + channel[None, :]
            scales = tl.load(earlier_totals, earlier_mask, other=0.0)
            shifts = tl.load(earlier_totals + CHANNELS, earlier_mask, other=0.0)
            scales, shifts = tl.associative_scan((scales, shifts), 0, _compose_affine)
            carry += carry_scale * _get_last_row(shifts, LOOKBACK_CHUNKS)
            carry_scale *= _get_last_row(scales, LOOKBACK_CHUNKS)
            stop -= LOOKBACK_CHUNKS
        result = scale * carry[None, :] + shift

        node_mask = (position < num_nodes)[:, None] & channel_mask[None, :]
        if IS_BACKWARD:
            _store_gradients(
                inputs_ptr,
                received_ptr,
                grad_inputs_ptr,
                result,
                node[:, None],
                channel[None, :],
                node_mask,
                CHANNELS,
            )
        else:
            tl.store(received_ptr + node[:, None] * CHANNELS + channel[None, :], result, node_mask)


@triton.jit
def _find_split_point(
    crossings_ptr: tl.tensor, start: tl.tensor, num_nodes: tl.tensor, CHUNK_SIZE: tl.constexpr
) -> tl.tensor:
    """Return the first node of the chunk at `start` whose boundary no edge crosses, or the chunk's end."""
    node = start + tl.arange(0, CHUNK_SIZE)
    is_cut = tl.load(crossings_ptr + node, node < num_nodes, other=0) == 0
    return tl.min(tl.where(is_cut, node, start + CHUNK_SIZE))


@triton.jit(do_not_specialize=["num_nodes"])
def _sequential_scan_kernel(
    inputs_ptr: tl.tensor, link_ptr: tl.tensor, max_hop_ptr: tl.tensor, received_ptr: tl.tensor,
    grad_received_ptr: tl.tensor, grad_inputs_ptr: tl.tensor, predecessor_ptr: tl.tensor,
    crossings_ptr: tl.tensor, sent_ptr: tl.tensor, num_nodes: tl.tensor,
    CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, CHUNK_SIZE: tl.constexpr, IS_BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Process the runs of nodes that start in one chunk.

    `sent_ptr` holds each node's output or its gradient.
    """
    if tl.load(max_hop_ptr) <= 1:
        return
    end = (tl.program_id(0).to(tl.int64) + 1) * CHUNK_SIZE
    start = _find_split_point(crossings_ptr, end - CHUNK_SIZE, num_nodes, CHUNK_SIZE)
    stop = end
    while (start < stop) & (stop == end):
        stop = _find_split_point(crossings_ptr, end, num_nodes, CHUNK_SIZE)
        end += CHUNK_SIZE
    count = tl.minimum(stop, num_nodes) - start
    direction = tl.program_id(1)
    half: tl.constexpr = (CHANNELS + 1) // 2
    channel = direction * half + tl.program_id(2) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    mask = channel < tl.minimum((direction + 1) * half, CHANNELS)
    if IS_BACKWARD:
        cleared = start
        while cleared < start + count:
            tl.store(sent_ptr + cleared * CHANNELS + channel, 0.0, mask)
            cleared += 1
    step = count * 0
    while step < count:
        tl.debug_barrier()  # Makes the previous iteration's stores visible.
        node = start + tl.where((direction == 1) != IS_BACKWARD, count - 1 - step, step)
        link = tl.load(link_ptr + 2 * node + direction)
        predecessor = tl.load(predecessor_ptr + 2 * node + direction)
        previous = sent_ptr + predecessor * CHANNELS + channel
        if IS_BACKWARD:
            grad_sent = tl.load(sent_ptr + node * CHANNELS + channel, mask, other=0.0)
            gate = _store_gradients(
                inputs_ptr, received_ptr, grad_inputs_ptr, grad_sent, node, channel, mask, CHANNELS
            )
            grad = tl.load(grad_received_ptr + node * CHANNELS + channel, mask, other=0.0) + gate * grad_sent
            tl.store(previous, tl.load(previous, mask, other=0.0) + link * grad, mask)
        else:
            # A node without a predecessor reads its own row, which is not initialized yet.
            received = link * tl.where(predecessor != node, tl.load(previous, mask, other=0.0), 0.0)
            inputs = inputs_ptr + node * (2 * CHANNELS) + channel
            value = tl.load(inputs, mask, other=0.0).to(tl.float32)
            gate = tl.sigmoid(tl.load(inputs + CHANNELS, mask, other=0.0).to(tl.float32))
            tl.store(sent_ptr + node * CHANNELS + channel, value + gate * (received - value), mask)
            tl.store(received_ptr + node * CHANNELS + channel, received, mask)
        step += 1


def _launch_scan(saved: tuple[Tensor, ...], grad_received: Tensor | None, grad_inputs: Tensor | None) -> None:
    inputs, link, max_hop, received, predecessor, crossings = saved
    num_nodes, channels = received.shape
    half = (channels + 1) // 2
    block_channels = min(32, triton.next_power_of_2(half))
    grid = triton.cdiv(num_nodes, CHUNK_SIZE), 2, triton.cdiv(half, block_channels)
    pointers = inputs, link, max_hop, received, grad_received, grad_inputs
    sizes = num_nodes, channels, block_channels, CHUNK_SIZE
    is_backward = grad_inputs is not None
    scratch = inputs.new_empty(num_nodes + 1, channels, dtype=torch.float32)
    for write_totals in (True, False):
        launch(
            _chunked_scan_kernel, grid, *pointers, scratch, *sizes, LOOKBACK_CHUNKS, is_backward, write_totals
        )
    launch(
        _sequential_scan_kernel,
        grid,
        *pointers,
        predecessor,
        crossings,
        scratch,
        *sizes,
        is_backward,
        num_warps=1,
    )


class _GatedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, predecessor: Tensor, link: Tensor) -> Tensor:
        hop = predecessor - torch.arange(len(inputs), device=inputs.device)[:, None]
        # The number of edges that cross the boundary before each node, as the cumulative sum of a
        # difference array.
        sign = hop.sign()
        change = torch.nn.functional.pad(sign.sum(dim=1), (1, 0))
        change[1:].scatter_add_(0, predecessor.flatten(), -sign.flatten())
        received = inputs.new_empty(len(inputs), inputs.size(1) // 2)
        saved = inputs, link, hop.abs().amax(), received, predecessor, change.cumsum(0)
        _launch_scan(saved, None, None)
        ctx.save_for_backward(*saved)
        return received

    @staticmethod
    def backward(ctx: Any, grad_received: Tensor) -> tuple[Tensor | None, ...]:
        inputs, link, _, _, predecessor, _ = saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return differentiate_reference(reference.gated_scan, [inputs], [predecessor, link], grad_received)
        grad_inputs = torch.empty_like(inputs)
        _launch_scan(saved, grad_received.contiguous(), grad_inputs)
        return grad_inputs, None, None


def gated_scan(inputs: Tensor, predecessor: Tensor, link: Tensor) -> Tensor:
    return _GatedScan.apply(inputs.contiguous(), predecessor.contiguous(), link.float().contiguous())
