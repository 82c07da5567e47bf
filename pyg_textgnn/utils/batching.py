"""Splits documents into chunks, and runs a network on them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pyg_textgnn.utils.arrays import concatenate_ranges
from pyg_textgnn.utils.device import get_node_budget

NUM_WORKERS = 4  # Threads that collate a GPU's batches. NumPy releases the GIL for most of that work.

S = TypeVar("S")
T = TypeVar("T")


class BatchSource(NamedTuple):
    """The network's inputs for a set of documents.

    Attributes:
        sizes: The token count of each document.
        collate: Makes the batch of the documents with the given indices.
        row_ptr: Document `i` has the output rows `row_ptr[i]:row_ptr[i + 1]`. None means one row each.
    """

    sizes: np.ndarray
    collate: Callable[[np.ndarray], Any]
    row_ptr: np.ndarray | None = None

    @property
    def num_rows(self) -> int:
        """The number of output rows of all documents."""
        return len(self.sizes) if self.row_ptr is None else int(self.row_ptr[-1])

    def get_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the output rows of the documents `indices`, concatenated."""
        if self.row_ptr is None:
            return indices
        return concatenate_ranges(self.row_ptr[indices], self.row_ptr[indices + 1] - self.row_ptr[indices])


def split_by_node_budget(indices: np.ndarray, sizes: np.ndarray, budget: int) -> list[np.ndarray]:
    """Split `indices`, in order, into chunks of at most `budget` nodes, or of one longer document."""
    ends = np.cumsum(sizes[indices] + 1)
    chunks = []
    start = 0
    while start < len(indices):
        stop = max(start + 1, int(np.searchsorted(ends, budget + (ends[start - 1] if start else 0), "right")))
        chunks.append(indices[start:stop])
        start = stop
    return chunks


def split_for_threads(sizes: np.ndarray, budget: int, thread_count: int) -> list[np.ndarray]:
    """Split the indices of `sizes`, in order, into chunks of at most about `budget`, for a shared work queue.

    The last chunks are smaller, so that threads of unequal speed still finish together (guided scheduling).
    """
    ends = np.cumsum(sizes)
    boundaries = [0.0]
    while (remaining := ends[-1] - boundaries[-1]) > 0:
        boundaries.append(boundaries[-1] + min(budget, max(remaining / 1.5, ends[-1] / 8) / thread_count))
    return [
        rows for rows in np.split(np.arange(len(sizes)), ends.searchsorted(boundaries[1:-1])) if len(rows)
    ]


def prefetch_batches(
    load: Callable[[S], T], plans: Iterable[S], device: torch.device
) -> Generator[T, None, None]:
    """Yield `map(load, plans)`.

    For a GPU, threads load the next few results ahead. A CPU has no idle core.
    """
    if device.type == "cpu":
        yield from map(load, plans)
        return
    initializer = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
    with ThreadPoolExecutor(NUM_WORKERS, initializer=initializer) as pool:
        pending: deque[Future[T]] = deque()
        for plan in plans:
            pending.append(pool.submit(load, plan))
            if len(pending) > NUM_WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@torch.no_grad()
def run_inference(
    compute: Callable[[Any], Tensor], source: BatchSource, indices: np.ndarray, device: torch.device
) -> Tensor:
    """Return the rows that `compute` gives for the documents `indices`, at least one, in fp32."""
    chunks = split_by_node_budget(indices, source.sizes, get_node_budget(device))
    return torch.cat([compute(batch).float() for batch in prefetch_batches(source.collate, chunks, device)])
