"""Several processes that train one model. With no process group, there is one rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pyg_textgnn.utils.device import choose_device


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


@contextmanager
def join_process_group(device_name: str = "auto") -> Iterator[None]:
    """Under `torchrun`, join its process group."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    device = choose_device(device_name)
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).set_device(device)
    # Builds for Windows have no NCCL. Gloo sums tensors on a GPU too, though more slowly.
    dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def get_local_shard(indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return this rank's documents. Each, longest first, goes to the rank with the fewest tokens so far."""
    if get_world_size() == 1:
        return indices
    loads = np.zeros(get_world_size())
    rank_of_document = np.empty(len(indices), int)
    for position in np.argsort(-sizes[indices], kind="stable"):
        rank_of_document[position] = loads.argmin()
        loads[rank_of_document[position]] += sizes[indices[position]] + 1
    return indices[rank_of_document == get_rank()]


def broadcast_value(number: int) -> int:
    """Return the first rank's `number`."""
    values = [number]
    if get_world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Return the sum of `tensor` over the ranks."""
    if get_world_size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
    return tensor
