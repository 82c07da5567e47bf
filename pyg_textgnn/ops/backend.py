"""What depends on where a tensor is: the selection of a back end, and checks of values.

A check raises for a host tensor, and is an asynchronous assertion on CUDA.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from pyg_textgnn.utils.errors import SweepError

logger = logging.getLogger("pyg_textgnn")

_reference_mode = ContextVar("reference_mode", default=False)
_validation_skipped = ContextVar("validation_skipped", default=False)
fallback_reason: str | None = None  # Why this process uses neither Triton nor CUDA graphs.


@contextmanager
def _set_flag(flag: ContextVar[bool]) -> Iterator[None]:
    if torch.compiler.is_compiling():  # TorchDynamo cannot trace a ContextVar.
        yield
        return
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def use_reference_mode() -> AbstractContextManager[None]:
    """Return a context in which every operator runs on torch and PyG operators alone."""
    return _set_flag(_reference_mode)


def is_reference_mode() -> bool:
    """Return whether :func:`use_reference_mode`, `torch.export` or `torch.compile` is active."""
    return torch.compiler.is_compiling() or _reference_mode.get()


def skip_validation() -> AbstractContextManager[None]:
    """Return a context without checks of tensor values, for batches of a corpus that was validated before."""
    return _set_flag(_validation_skipped)


def disable_autocast(tensor: Tensor) -> AbstractContextManager:
    """Return a context without autocast on the device of `tensor`."""
    kind = tensor.device.type
    is_enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_enabled else nullcontext()


def allow_reuse_in_training() -> AbstractContextManager:
    """Return a context outside inference mode, for cached tensors that a backward pass may later save."""
    is_inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if is_inference else nullcontext()


def is_on_host(tensor: Tensor) -> bool:
    """Return whether the values of `tensor` can be read without synchronizing a device."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def uses_numba(*tensors: Tensor) -> bool:
    """Return whether the CPU kernels accept `tensors`: integers or fp32 on the host."""
    if is_reference_mode() or not is_on_host(tensors[0]):
        return False
    return all(tensor.dtype == torch.float32 or not tensor.is_floating_point() for tensor in tensors)


def is_triton_device(tensor: Tensor) -> bool:
    return tensor.is_cuda


def uses_triton(tensor: Tensor) -> bool:
    if is_reference_mode() or fallback_reason is not None:
        return False
    return is_triton_device(tensor) and tensor.dtype != torch.float64


def fall_back(reason: str) -> None:
    """Run eagerly on torch operators for the rest of this process, and log the first `reason`."""
    global fallback_reason
    if fallback_reason is None:
        fallback_reason = reason
        logger.warning("%s. Continuing eagerly with torch operators, which is slower.", reason)


def check_condition(compute_condition: Callable[[], Tensor], error: Exception) -> None:
    """Raise `error` unless all elements of the boolean tensor `compute_condition()` are true."""
    if not torch.compiler.is_compiling() and _validation_skipped.get():
        return
    is_valid = compute_condition().all()
    if is_valid.is_cuda or is_valid.is_meta or torch.compiler.is_compiling():
        torch._assert_async(is_valid, str(error))  # torch has no public assertion that avoids synchronizing.
    elif not is_valid:
        raise error


def check_range(index: Tensor, start: int, stop: int, error: Exception) -> None:
    """Raise `error` unless `index` holds integers from `start` to `stop - 1`."""
    if index.is_floating_point() or index.dtype == torch.bool:
        raise error
    if not is_on_host(index):
        check_condition(lambda: (index >= start) & (index < stop), error)
    elif (array := index.numpy()).size and not start <= array.min() <= array.max() < stop:
        raise error


def check_chains(source: Tensor, target: Tensor, edge_type: Tensor, type_id: int, num_nodes: int) -> None:
    """Raise :class:`SweepError` if type `type_id` has a self-loop, or two edges into a node from one side."""

    def compute_condition() -> Tensor:
        is_swept = edge_type == type_id
        slot = 2 * target + (source > target).long()
        increment = is_swept.long() + (is_swept & (source == target)).long()
        return slot.new_zeros(2 * num_nodes).scatter_add(0, slot, increment) <= 1

    check_condition(compute_condition, SweepError.for_edge_type(type_id))


def check_segments(index: Tensor, last: Tensor, error: Exception) -> None:
    """Raise `error` unless `index` is sorted, and `last[k]` is the last position that holds `k`."""
    if is_on_host(index):
        lengths = np.diff(last.numpy(), prepend=-1)
        if lengths.min(initial=1) < 1 or not np.array_equal(
            index.numpy(), np.arange(len(lengths)).repeat(lengths)
        ):
            raise error
        return

    def compute_condition() -> Tensor:
        is_first = index.new_zeros(index.size(0) + 1).index_fill(0, last + 1, 1)
        return is_first.cumsum(0) == torch.cat([index, index[-1:] + 1])

    check_condition(compute_condition, error)
