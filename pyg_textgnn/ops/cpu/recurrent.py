"""A bidirectional GRU over concatenated sequences, on a CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyg_textgnn.ops.cpu.lanes import LANES, load, sigmoid, store, vector_kernel
from pyg_textgnn.ops.cpu.tiles import project, run_in_parallel
from pyg_textgnn.ops.packing import Packing

_MAX_CACHED_CHANNELS = 64  # Up to here, a direction's recurrent weights stay in the L1 cache.


def bidirectional_gru(x: Tensor, gru: torch.nn.GRU, packing: Packing, index: Tensor | None) -> Tensor:
    size = gru.hidden_size
    weight_ih, bias_ih, weight_hh, bias_hh = (
        torch.stack([getattr(gru, f"{name}_l0"), getattr(gru, f"{name}_l0_reverse")])
        for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
    )
    inputs = project(x, weight_ih.flatten(0, 1).t()).add_(bias_ih.flatten())
    if torch.is_grad_enabled() or size > _MAX_CACHED_CHANNELS:
        rows = _interleave_directions(packing.items if index is None else index[packing.items])
        with torch.autocast("cpu", enabled=False):
            return _Recurrence.apply(inputs.view(2 * len(x), -1), weight_hh, bias_hh, rows, packing)

    # With nothing to save for a backward pass, a compiled loop reads each sequence in turn.
    index = torch.arange(len(x)) if index is None else index.contiguous()
    out = x.new_empty(len(index), 2, size)
    weight = weight_hh.view(2, 3, size, size).mT.contiguous()
    tensors = inputs.view(len(x), 2, 3, size), index, weight, bias_hh.view(2, 3, size), out
    arrays = [tensor.numpy() for tensor in tensors]
    stops = packing.lengths.numpy().cumsum()
    spans = np.stack([stops - packing.lengths.numpy(), stops], axis=1)
    shards = np.array_split(spans, min(len(spans), torch.get_num_threads()))
    run_in_parallel(lambda shard: _run_gru_inference(shard, *arrays), shards)
    return out.flatten(1)


@vector_kernel
def _run_gru_inference(
    spans: np.ndarray,
    inputs: np.ndarray,
    index: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` for the sequences whose starts and stops are in `spans`. `direction` 1 reads backwards."""
    size = out.shape[2]
    zeros = np.zeros(size, np.float32)
    for direction in range(2):
        for span in spans:
            state = zeros
            for step in range(span[1] - span[0]):
                i = span[1] - 1 - step if direction else span[0] + step
                for k in range(0, size, LANES):
                    reset = load(bias, (direction, 0, k)) + load(inputs, (index[i], direction, 0, k))
                    update = load(bias, (direction, 1, k)) + load(inputs, (index[i], direction, 1, k))
                    gated_hidden = load(bias, (direction, 2, k))
                    for j in range(size):
                        reset = reset + state[j] * load(weight, (direction, 0, j, k))
                        update = update + state[j] * load(weight, (direction, 1, j, k))
                        gated_hidden = gated_hidden + state[j] * load(weight, (direction, 2, j, k))
                    new = load(inputs, (index[i], direction, 2, k)) + sigmoid(reset) * gated_hidden
                    new = 2 * sigmoid(2 * new) - 1  # That is tanh.
                    store(out, (i, direction, k), new + sigmoid(update) * (load(state, (k,)) - new))
                state = out[i, direction]


def _interleave_directions(index: Tensor) -> Tensor:
    """Convert an `(N, 2)` index, one column per direction, to an index over interleaved rows."""
    return (2 * index + torch.arange(2)).flatten()


class _Recurrence(torch.autograd.Function):
    """Both directions of a GRU, from projected inputs to states in flat order.

        r, z = sigmoid(x_rz + W_rz h + b_rz)
        c    = tanh(x_c + r * (W_c h + b_c))
        h'   = (1 - z) * c + z * h

    Buffers are `(N, 2, channels)` in packed order, so a step is a run of rows that is updated in place.
    Autograd would instead allocate a gradient as large as the whole input for each step's slice of it.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, rows: Tensor, packing: Packing
    ) -> Tensor:
        size, sizes = weight.size(2), packing.step_sizes
        inputs = inputs.view(-1, 2, 3 * size)
        gates = inputs + bias
        gates[..., 2 * size :] = bias[:, 2 * size :]
        gates = _gather_rows(gates, rows)  # Becomes r, z and W_c h + b_c.
        # tanh(x) is 2 sigmoid(2 x) - 1, which is several times faster.
        candidate = _gather_rows(2 * inputs[..., 2 * size :], rows)
        states = torch.empty_like(candidate)
        minus_one, transposed = inputs.new_tensor(-1), weight.mT.contiguous()

        h = states.new_zeros(sizes[0], 2, size)
        views = (gates[..., : 2 * size], *gates.split(size, 2), candidate, states)
        for count, all_gates, rz, r, z, recurrent, c, out in zip(
            sizes, gates.transpose(0, 1).split(sizes, 1), *(view.split(sizes) for view in views), strict=True
        ):
            h = h[:count]
            all_gates.baddbmm_(h.transpose(0, 1), transposed)
            rz.sigmoid_()
            torch.add(minus_one, c.addcmul_(r, recurrent, value=2).sigmoid_(), alpha=2, out=c)
            h = torch.lerp(c, h, z, out=out)

        ctx.save_for_backward(gates, candidate, states, weight, rows)
        ctx.packing, ctx.num_inputs = packing, 2 * len(inputs)
        return _gather_rows(states, _interleave_directions(packing.slots)).flatten(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, c, states, weight, rows = ctx.saved_tensors
        packing, size, sizes = ctx.packing, weight.size(2), ctx.packing.step_sizes
        r, z, recurrent = gates.split(size, 2)

        # First the derivatives of a state by its own step's sums, which need no loop: by those of r and z,
        # by x_c, and by W_c h + b_c. The loop multiplies each by the gradient of the state.
        local = gates.new_empty(len(gates), 2, 4, size)
        d_c, d_r, d_z, d_recurrent = local.unbind(2)
        complement = 1 - z
        torch.sub(states, c, out=d_z).mul_(complement)
        torch.ops.aten.tanh_backward(complement, c, grad_input=d_c)
        torch.mul(d_c, r, out=d_recurrent)
        torch.addcmul(d_recurrent, d_recurrent, r, value=-1, out=d_r).mul_(recurrent)
        d_inputs, d_gates = local[:, :, :3].flatten(2), local[:, :, 1:].flatten(2).transpose(0, 1)

        grad = _gather_rows(grad.reshape(-1, 2, size), _interleave_directions(packing.items))
        grads = grad.split(sizes)
        steps = zip(grads, (None, *grads), local.split(sizes), d_gates.split(sizes, 1), z.split(sizes))  # noqa: B905
        for d_h, d_before, step_local, step_gates, step_z in reversed(list(steps)):
            step_local.mul_(d_h.unsqueeze(2))
            if d_before is not None:
                d_before[: d_h.size(0)].addcmul_(d_h, step_z).transpose(0, 1).baddbmm_(step_gates, weight)

        previous = states.index_select(0, packing.previous).transpose(0, 1)
        d_weight = d_gates[:, sizes[0] :].mT @ previous
        sums = local.new_zeros(ctx.num_inputs, 4 * size).index_add_(0, rows, local.view(-1, 4 * size))
        d_inputs = sums[:, : 3 * size].roll(-size, 1)
        d_bias = sums.view(-1, 2, 4 * size).sum(0)[:, size:]
        return d_inputs, d_weight, d_bias, None, None


def _gather_rows(source: Tensor, rows: Tensor) -> Tensor:
    """Select `rows` (see `_interleave_directions`) from a `source` of shape `(any, 2, channels)`."""
    return source.flatten(0, 1).index_select(0, rows).view(-1, 2, source.size(2))
