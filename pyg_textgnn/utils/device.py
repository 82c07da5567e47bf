"""Device and precision selection, and transfers between host and device."""

import os
from contextlib import AbstractContextManager

import numpy as np
import psutil
import torch
from torch import Tensor

from pyg_textgnn.utils.errors import InputError, Option

DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


def choose_device(name: str | torch.device) -> torch.device:
    """Resolve a `device` setting.

    `"cuda"` is the current GPU, and `"auto"` is that if present, else the CPU.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if kind not in DEVICE_TYPES or not (index or "0").isdigit():
        raise InputError(Option("device"), f" must be auto, cpu, cuda, cuda:N, mps or xpu, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    device_count = getattr(torch, kind).device_count()
    number = int(index) if index else _get_current_gpu(kind) if device_count and kind != "mps" else 0
    if number >= device_count:
        raise InputError(
            Option("device"),
            f" is {kind}:{number}, but torch sees {device_count} GPUs: use ",
            Option("device", "cpu"),
        )
    return torch.device(kind, number)


def _get_current_gpu(kind: str) -> int:
    """Return the GPU that `set_device` selected, or else the one that `LOCAL_RANK` assigns."""
    module = getattr(torch, kind)
    if "LOCAL_RANK" not in os.environ:
        return module.current_device()
    # Slurm may show each process only its own GPU, which is then GPU 0 at any rank.
    assigned = int(os.environ["LOCAL_RANK"]) % module.device_count()
    # GPU 0 is also the current one where none was selected.
    return (module.is_initialized() and module.current_device()) or assigned


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def choose_dtype(precision: str, device: torch.device, training: bool) -> torch.dtype:
    """Resolve `precision`. `"auto"` trains in bf16 where that is native, and always predicts in fp32."""
    reduced = precision == "bf16" or (precision == "auto" and training and has_native_bf16(device))
    return torch.bfloat16 if reduced else torch.float32


def enable_autocast(dtype: torch.dtype, device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that can still be allocated on `device`."""
    if device.type not in ("cuda", "xpu"):
        return psutil.virtual_memory().available
    module = getattr(torch, device.type)
    return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)


def get_node_budget(device: torch.device) -> int:
    """Return the maximum number of nodes in one forward pass. A longer document is computed alone."""
    return 2**18 if device.type == "cuda" else 2**15


def to_numpy(tensor: Tensor | np.ndarray) -> np.ndarray:
    return tensor.cpu().numpy() if isinstance(tensor, Tensor) else tensor


def move_to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy host data to `device` asynchronously. A tensor that is already there is returned as it is."""
    if isinstance(array, Tensor) and array.device == device:
        return array
    with torch.inference_mode(False):  # The result may be cached, and later saved for a backward pass.
        tensor = torch.as_tensor(array)
        if device.type == "cuda" and tensor.is_cpu:
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=device.type == "cuda")


def get_autocast_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which autocast would multiply `x`."""
    kind = x.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype
