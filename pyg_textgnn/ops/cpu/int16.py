"""Linear layers with constant weights, computed in 16-bit integers."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pyg_textgnn.ops.cpu.matrix_product import HAS_FAST_INT16, multiply_int16, quantize_weight
from pyg_textgnn.ops.cpu.tiles import get_thread_count, run_in_parallel


class Int16Linear:
    """`F.linear` without gradients, with a relative error below 1e-3, which is about that of fp16.

    AVX2 has no half-precision product, but multiplies twice as many int16 as fp32 values per instruction.
    Each weight is quantized at first use and cached, so it must not change afterwards.
    """

    def __init__(self) -> None:
        self._quantized = WeakIdKeyDictionary()

    @staticmethod
    def is_faster(device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether this class is supported, and faster than torch, for `device` and `dtype`."""
        return HAS_FAST_INT16 and device.type == "cpu" and dtype == torch.float32

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if input.size(-1) != weight.size(1):  # The kernel checks no index.
            raise ValueError(f"input has {input.size(-1)} channels, but weight reads {weight.size(1)}")
        if weight not in self._quantized:
            self._quantized[weight] = quantize_weight(weight.contiguous().numpy(force=True))
        panels, factors = self._quantized[weight]
        addend = np.zeros_like(factors) if bias is None else bias.numpy(force=True)
        x = input.reshape(-1, input.size(-1)).contiguous().numpy(force=True)
        out = np.empty((len(x), len(weight)), np.float32)
        boundaries = np.linspace(0, len(x), get_thread_count() + 1, dtype=int)
        run_in_parallel(
            lambda rows: multiply_int16(x[rows], panels, factors, addend, out[rows]),
            [slice(*ends) for ends in pairwise(boundaries)],
        )
        return torch.from_numpy(out).view(*input.shape[:-1], len(weight))
