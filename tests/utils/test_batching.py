import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_textgnn.utils.batching import NUM_WORKERS, prefetch_batches, split_by_node_budget, split_for_threads


@given(st.lists(st.integers(0, 40), max_size=30), st.integers(1, 60))
def test_chunks_fill_node_budget_and_preserve_order(sizes, budget):
    sizes, indices = np.array(sizes, int), np.arange(len(sizes))[::-1]
    chunks = split_by_node_budget(indices, sizes, budget)
    assert [index for chunk in chunks for index in chunk] == indices.tolist()
    node_counts = [(sizes[chunk] + 1).sum() for chunk in chunks]
    assert all(count <= budget or len(chunk) == 1 for count, chunk in zip(node_counts, chunks, strict=True))
    assert all(
        count + sizes[next_chunk[0]] + 1 > budget
        for count, next_chunk in zip(node_counts, chunks[1:], strict=False)
    )


def test_gpu_prefetch_is_concurrent_ordered_and_bounded(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    barrier, plans = threading.Barrier(NUM_WORKERS, timeout=60), iter(range(3 * NUM_WORKERS))

    def make_batch(plan):
        if plan < NUM_WORKERS:
            barrier.wait()
        return -plan

    batches = prefetch_batches(make_batch, plans, torch.device("cuda", 0))
    assert next(batches) == 0
    skipped = next(plans)
    assert skipped == NUM_WORKERS + 1
    assert list(batches) == [-plan for plan in range(1, 3 * NUM_WORKERS) if plan != skipped]


@pytest.mark.parametrize("sizes", [[7], [5] * 1000, [1, 900, 1, 1]])
def test_thread_chunks_cover_all_rows_in_order(sizes):
    chunks = split_for_threads(np.array(sizes), 500, 3)
    assert np.concatenate(chunks).tolist() == list(range(len(sizes)))
    assert all(0 < len(chunk) <= 101 for chunk in chunks)
    assert len(sizes) < 1000 or len(chunks[-2]) < len(chunks[0]) / 2
