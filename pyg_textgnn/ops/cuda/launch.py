"""What the Triton operators share: launching on a tensor's GPU, and second derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    """Launch `kernel` on the device of its first argument. Triton itself uses the current device."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **options)


def differentiate_reference(
    operator: Callable[..., Tensor], inputs: Sequence[Tensor], constants: Sequence[Any], grad_output: Tensor
) -> tuple[Tensor | None, ...]:
    """Return differentiable gradients of `operator(*inputs, *constants)`, for `create_graph=True`."""
    # Views keep autograd from following a dependency of one input on another.
    views = [x.view_as(x).requires_grad_() for x in inputs]
    grads = torch.autograd.grad(operator(*views, *constants), views, grad_output, create_graph=True)
    return *grads, *[None] * len(constants)
