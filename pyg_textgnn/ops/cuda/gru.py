"""`torch.nn.GRUCell` as one kernel. The backward pass recomputes the gates, so only the inputs are saved."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_textgnn.ops import reference
from pyg_textgnn.ops.cuda.launch import differentiate_reference, launch

BLOCK_ROWS = 64
BLOCK_CHANNELS = 32


@triton.jit
def _load_gate_bias(
    bias_ptr: tl.tensor, gate_index: tl.constexpr, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    return tl.load(bias_ptr + gate_index * CHANNELS + channel, channel < CHANNELS, other=0.0)[None, :]


@triton.jit(do_not_specialize=["num_rows"])
def _gru_kernel(
    message_ptr: tl.tensor, state_ptr: tl.tensor, weight_ih_ptr: tl.tensor, weight_hh_ptr: tl.tensor,
    bias_ih_ptr: tl.tensor, bias_hh_ptr: tl.tensor, output_ptr: tl.tensor, grad_output_ptr: tl.tensor,
    grad_gates_ptr: tl.tensor, grad_bias_ptr: tl.tensor, num_rows: tl.tensor,
    CHANNELS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr, IS_BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    num_channel_blocks: tl.constexpr = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    row_block = (tl.program_id(0) // num_channel_blocks).to(tl.int64)
    row = row_block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channel = tl.program_id(0) % num_channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    reset = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    update = tl.zeros_like(reset)
    new_input = tl.zeros_like(reset)
    new_hidden = tl.zeros_like(reset)
    gate_stride: tl.constexpr = CHANNELS * CHANNELS
    for start in range(0, CHANNELS, BLOCK_DEPTH):
        depth = start + tl.arange(0, BLOCK_DEPTH)
        input_offsets = row[:, None] * CHANNELS + depth[None, :]
        input_mask = (row < num_rows)[:, None] & (depth < CHANNELS)[None, :]
        messages = tl.load(message_ptr + input_offsets, input_mask, other=0.0)
        states = tl.load(state_ptr + input_offsets, input_mask, other=0.0)
        weight_mask = (depth < CHANNELS)[:, None] & (channel < CHANNELS)[None, :]
        weight_ih = weight_ih_ptr + depth[:, None] + channel[None, :] * CHANNELS
        weight_hh = weight_hh_ptr + depth[:, None] + channel[None, :] * CHANNELS
        reset = tl.dot(messages, tl.load(weight_ih, weight_mask, 0.0), reset, PRECISION)
        reset = tl.dot(states, tl.load(weight_hh, weight_mask, 0.0), reset, PRECISION)
        update = tl.dot(messages, tl.load(weight_ih + gate_stride, weight_mask, 0.0), update, PRECISION)
        update = tl.dot(states, tl.load(weight_hh + gate_stride, weight_mask, 0.0), update, PRECISION)
        new_input = tl.dot(
            messages, tl.load(weight_ih + 2 * gate_stride, weight_mask, 0.0), new_input, PRECISION
        )
        new_hidden = tl.dot(
            states, tl.load(weight_hh + 2 * gate_stride, weight_mask, 0.0), new_hidden, PRECISION
        )

    reset += _load_gate_bias(bias_ih_ptr, 0, channel, CHANNELS) + _load_gate_bias(
        bias_hh_ptr, 0, channel, CHANNELS
    )
    update += _load_gate_bias(bias_ih_ptr, 1, channel, CHANNELS) + _load_gate_bias(
        bias_hh_ptr, 1, channel, CHANNELS
    )
    new_input += _load_gate_bias(bias_ih_ptr, 2, channel, CHANNELS)
    new_hidden += _load_gate_bias(bias_hh_ptr, 2, channel, CHANNELS)
    reset = tl.sigmoid(reset)
    update = tl.sigmoid(update)
    candidate = 2 * tl.sigmoid(2 * (new_input + reset * new_hidden)) - 1  # tanh

    offsets = row[:, None] * CHANNELS + channel[None, :]
    mask = (row < num_rows)[:, None] & (channel < CHANNELS)[None, :]
    state = tl.load(state_ptr + offsets, mask, other=0.0).to(tl.float32)
    if IS_BACKWARD:
        grad = tl.load(grad_output_ptr + offsets, mask, other=0.0).to(tl.float32)
        grad_new = grad * (1 - update) * (1 - candidate * candidate)
        grad_reset = grad_new * new_hidden * reset * (1 - reset)
        grad_update = grad * (state - candidate) * update * (1 - update)
        grad_new_hidden = grad_new * reset
        tl.store(output_ptr + offsets, grad * update, mask)
        # The column order (new input, reset, update, new hidden) makes each weight's gates one slice.
        grad_gates = grad_gates_ptr + row[:, None] * (4 * CHANNELS) + channel[None, :]
        tl.store(grad_gates, grad_new, mask)
        tl.store(grad_gates + CHANNELS, grad_reset, mask)
        tl.store(grad_gates + 2 * CHANNELS, grad_update, mask)
        tl.store(grad_gates + 3 * CHANNELS, grad_new_hidden, mask)
        grad_bias = grad_bias_ptr + row_block * (4 * CHANNELS) + channel
        tl.store(grad_bias, tl.sum(grad_new, 0), channel < CHANNELS)
        tl.store(grad_bias + CHANNELS, tl.sum(grad_reset, 0), channel < CHANNELS)
        tl.store(grad_bias + 2 * CHANNELS, tl.sum(grad_update, 0), channel < CHANNELS)
        tl.store(grad_bias + 3 * CHANNELS, tl.sum(grad_new_hidden, 0), channel < CHANNELS)
    else:
        tl.store(output_ptr + offsets, candidate + update * (state - candidate), mask)


def _launch_gru(inputs: tuple[Tensor, ...], *gradient_buffers: Tensor) -> Tensor:
    """Return the new state, or with `gradient_buffers` the state's gradient through the update gate."""
    num_rows, channels = inputs[0].shape
    output = torch.empty_like(inputs[0])
    is_fp32 = output.dtype == torch.float32
    launch(
        _gru_kernel, (triton.cdiv(num_rows, BLOCK_ROWS) * triton.cdiv(channels, BLOCK_CHANNELS),),
        *inputs, output, *(gradient_buffers or (None,) * 3), num_rows,
        channels, BLOCK_ROWS, BLOCK_CHANNELS, 16 if is_fp32 else 32, "tf32x3" if is_fp32 else "tf32",
        bool(gradient_buffers), num_stages=2,
    )  # fmt: skip
    return output


class _GRUCell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return _launch_gru(inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return differentiate_reference(reference.gru_cell, inputs, (), grad_output)
        message, state, weight_ih, weight_hh, bias_ih, _ = inputs
        num_rows, channels = state.shape
        grad_gates = state.new_empty(num_rows, 4 * channels)
        partial_bias = bias_ih.new_empty(triton.cdiv(num_rows, BLOCK_ROWS), 4 * channels)
        grad_state = _launch_gru(inputs, grad_output.contiguous(), grad_gates, partial_bias)
        grad_input_gates = grad_gates[:, : 3 * channels]
        grad_hidden_gates = grad_gates[:, channels:]
        grad_bias = partial_bias.sum(0)
        return (
            grad_input_gates @ weight_ih.roll(channels, 0),
            grad_state.addmm_(grad_hidden_gates, weight_hh),
            (grad_input_gates.T @ message).roll(-channels, 0),
            grad_hidden_gates.T @ state,
            grad_bias[: 3 * channels].roll(-channels),
            grad_bias[channels:],
        )


def gru_cell(message: Tensor, state: Tensor, *parameters: Tensor) -> Tensor:
    """Apply a GRU cell in the dtype of `state`, with fp32 accumulation and gates."""
    matrices = [matrix.to(state.dtype).contiguous() for matrix in (message, state, *parameters[:2])]
    return _GRUCell.apply(*matrices, *(bias.float() for bias in parameters[2:]))
