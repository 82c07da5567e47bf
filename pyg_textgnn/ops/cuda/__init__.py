"""The Triton back end. Each operator has the signature of its counterpart in `ops.reference`."""

from typing import Any

import torch
from torch import Tensor

from pyg_textgnn.ops import reference
from pyg_textgnn.ops.cuda.gru import gru_cell
from pyg_textgnn.ops.cuda.pooling import softmax_pool
from pyg_textgnn.ops.cuda.scan import gated_scan
from pyg_textgnn.ops.cuda.scatter import scatter_rows

__all__ = ["gated_scan", "gru_cell", "scatter_rows", "softmax_pool", "verify_kernel"]

SAMPLE_ROWS = 75  # More than one block of each kernel, and a multiple of none.


def verify_kernel(
    name: str, device: torch.device, dtype: torch.dtype, widths: tuple[int, ...], with_gradients: bool
) -> None:
    """Raise `RuntimeError` if the kernel `name` and the torch operator disagree on a small input."""
    generator = torch.Generator().manual_seed(0)
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(with_gradients),
        torch.autocast(device.type, enabled=False),
    ):
        for inputs, constants in _make_samples(name, dtype, widths, generator):
            # The torch operator runs on the host in fp32, so this starts no other work on the device.
            expected = _evaluate(getattr(reference, name), [x.float() for x in inputs], constants, "cpu")
            actual = _evaluate(globals()[name], inputs, constants, device)
            for result, target in zip(actual, expected, strict=True):
                error = float((result - target).norm() / target.norm().clamp(min=1e-6))
                if not error < 0.01 + 4 * torch.finfo(dtype).eps:
                    raise RuntimeError(f"relative error {error:.2g} against the torch operator in {dtype}")


def _evaluate(operator: Any, inputs: list[Tensor], constants: list[Any], device: Any) -> list[Tensor]:
    inputs = [x.detach().to(device).requires_grad_() for x in inputs]
    output = operator(*inputs, *(x.to(device) if isinstance(x, Tensor) else x for x in constants))
    results = [output]
    if output.requires_grad:
        grad_output = torch.arange(output.numel(), device="cpu").sin().view_as(output).to(output)
        results += torch.autograd.grad(output, inputs, grad_output)
    return [result.detach().cpu().float() for result in results]


def _make_samples(
    name: str, dtype: torch.dtype, widths: tuple[int, ...], generator: torch.Generator
) -> list[tuple[list[Tensor], list[Any]]]:
    """Return the differentiable and the constant arguments of each sample call, on the host."""

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    node = torch.arange(SAMPLE_ROWS, device="cpu")
    states = draw(SAMPLE_ROWS, sum(widths)).to(dtype)
    channels = widths[0]
    if name == "scatter_rows":
        return [([states], [node.flip(0), node.clamp(max=30) - 1, draw(SAMPLE_ROWS), 30])]
    if name == "softmax_pool":
        return [([states], [channels, node % 9 > 0, (node > 40).long(), node[[40, -1]]])]
    if name == "gru_cell":
        weights = [draw(3 * channels, channels) * channels**-0.5 for _ in range(2)]
        return [([states.flip(0), states, *weights, draw(3 * channels), draw(3 * channels)], [])]
    samples = []
    for stride in (1, 3):  # Consecutive and interleaved chains take different kernels.
        predecessor = torch.stack([node - stride, node + stride], dim=1).clamp(0, SAMPLE_ROWS - 1)
        link = (predecessor != node[:, None]).float()
        samples.append(([torch.cat([states, states.flip(0) + 2], dim=1)], [predecessor, link]))
    return samples
