import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from pyg_textgnn.ops.backend import uses_numba
from pyg_textgnn.ops.cpu.matrix_product import newton_schulz
from pyg_textgnn.ops.cpu.tiles import run_in_parallel

# A Newton-Schulz step multiplies a tall matrix X by A + B G + C G G, where G is X^T X.
A = 3.4445
B = -4.775
C = 2.0315
_MIN_SQUARED_NORM = 1e-14


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made nearly orthogonal (Jordan et al. 2024).

    Unlike `torch.optim.Muon`, it takes stacks of matrices, such as one for each edge type, it batches the
    orthogonalization, and it computes in fp32, because bf16 is very slow on processors that emulate it.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.9
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self._blocks: dict[tuple[torch.Size, ...], _BlockedMatrices] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_min_dimension = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    weights_by_min_dimension[min(weight.shape[-2:])].append(weight)
            for weights in weights_by_min_dimension.values():
                with torch.autocast(weights[0].device.type, enabled=False):
                    updates = self._compute_updates(weights, group["momentum"])
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                if isinstance(group["lr"], Tensor):  # A device tensor, for CUDA graph capture.
                    torch._foreach_mul_(updates, group["lr"])
                    torch._foreach_sub_(weights, updates)
                else:
                    torch._foreach_sub_(weights, updates, alpha=group["lr"])

    def _compute_updates(self, weights: list[Tensor], momentum: float) -> list[Tensor]:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        grads = [weight.grad for weight in weights if weight.grad is not None]
        momentum_buffers = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momentum_buffers, grads, 1 - momentum)
        directions = torch._foreach_lerp(grads, momentum_buffers, momentum)
        if uses_numba(*directions):
            stacks = [direction.numpy() for direction in directions]
            matrices = [stack[index] for stack in stacks for index in np.ndindex(stack.shape[:-2])]
            run_in_parallel(_orthogonalize, matrices)
            return list(directions)

        shapes = tuple(weight.shape for weight in weights)
        if shapes not in self._blocks:
            self._blocks[shapes] = _BlockedMatrices(weights)
        blocks = self._blocks[shapes]
        x = blocks.to_blocks(directions)
        # The five Newton-Schulz steps run on the small Gram matrices. These are recomputed after two steps,
        # because TF32 rounding errors would otherwise diverge. The first factor also normalizes X.
        gram = blocks.compute_grams(x)
        squared_norm = gram.diagonal(dim1=1, dim2=2).sum(dim=1).clamp_(min=_MIN_SQUARED_NORM).view(-1, 1, 1)
        x = blocks.multiply(
            x, _compute_newton_schulz_factor(gram / squared_norm, 2, blocks.eye).mul_(squared_norm.rsqrt())
        )
        x = blocks.multiply(
            x, _compute_newton_schulz_factor(blocks.compute_grams(x), 3, blocks.eye).mul_(blocks.scale)
        )
        return blocks.from_blocks(x)


def _orthogonalize(matrix: np.ndarray) -> None:
    """Orthogonalize and scale `matrix` in place. On a CPU this takes half the time of torch's products."""
    rows, cols = matrix.shape
    tall = matrix if rows >= cols else matrix.T
    norm = max(float(np.einsum("ij,ij", matrix, matrix)), _MIN_SQUARED_NORM) ** 0.5
    x = newton_schulz(np.multiply(tall, 1 / norm, order="C"), 5, A, B, C)
    np.multiply(x, max(1, rows / cols) ** 0.5, out=tall)


def _compute_newton_schulz_factor(gram: Tensor, num_steps: int, eye: Tensor) -> Tensor:
    """The product of the factors by which the steps would multiply an `X` whose `X^T X` is `gram`."""
    polynomial = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)  # A step's factor is A plus this.
    product = polynomial.add(eye, alpha=A)
    for _ in range(num_steps - 1):
        partial_product = torch.baddbmm(gram, gram, polynomial, beta=A)
        gram = torch.baddbmm(partial_product, polynomial.mT, partial_product, beta=A)
        polynomial = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        product = torch.baddbmm(product, product, polynomial, beta=A)
    return product


class _BlockedMatrices:
    """Matrices with equal smaller dimension, transposed to be tall and split into zero-padded square blocks.

    One batched product then covers all shapes, which reduces GPU kernel launches.

    Attributes:
        scale: Each matrix's update factor, which equalizes the RMS update across aspect ratios.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        self.shapes = [weight.shape for weight in weights]
        self.block_size = min(self.shapes[0][-2:])
        matrices = [shape[-2:] for shape in self.shapes for _ in range(shape[:-2].numel())]
        counts = torch.tensor([math.ceil(max(shape) / self.block_size) for shape in matrices])
        matrix_index = torch.repeat_interleave(counts)
        reference_weight = weights[0].detach()
        self.matrix_index = matrix_index.to(reference_weight.device)
        self.sum_by_matrix_index = (torch.arange(len(counts))[:, None] == matrix_index).to(reference_weight)
        self.scale = torch.tensor([max(1, rows / cols) ** 0.5 for rows, cols in matrices]).to(
            reference_weight
        )
        self.scale = self.scale.view(-1, 1, 1)
        self.eye = torch.eye(self.block_size).to(reference_weight)
        self.zeros = torch.zeros_like(self.eye)

    def to_blocks(self, stacks: Iterable[Tensor]) -> Tensor:
        rows = []
        for stack in stacks:
            tall = stack if stack.size(-1) == self.block_size else stack.mT
            padding = self.zeros[: -tall.size(-2) % self.block_size]
            for matrix in tall.reshape(-1, *tall.shape[-2:]):
                rows += [matrix, padding]
        return torch.cat(rows).view(-1, self.block_size, self.block_size)

    def from_blocks(self, blocks: Tensor) -> list[Tensor]:
        stacks = []
        start = 0
        for shape in self.shapes:
            length = max(shape[-2:])
            stop = start + shape[:-2].numel() * math.ceil(length / self.block_size)
            tall = blocks[start:stop].view(*shape[:-2], -1, self.block_size)[..., :length, :]
            # The `_foreach` fast path requires each update to have the strides of its weight.
            stacks.append((tall if shape[-1] == self.block_size else tall.mT).contiguous())
            start = stop
        return stacks

    def compute_grams(self, blocks: Tensor) -> Tensor:
        """Return the Gram matrix `X^T X` of each matrix."""
        return (self.sum_by_matrix_index @ torch.bmm(blocks.mT, blocks).flatten(1)).view(
            -1, self.block_size, self.block_size
        )

    def multiply(self, blocks: Tensor, factors: Tensor) -> Tensor:
        """Right-multiply each matrix by its entry of `factors`."""
        return torch.bmm(blocks, factors.index_select(0, self.matrix_index))
