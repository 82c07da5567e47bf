import _thread
import copy
import multiprocessing
import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from pyg_textgnn.nn import TextGNN, TypedAdjacency, TypedGGNNConv
from pyg_textgnn.ops.cpu import tiles
from tests.nn.graphs import (
    NUM_WORDS,
    assert_all_close,
    compute_outputs_and_gradients,
    get_tensors,
    make_batch,
)

NETWORKS = {
    "folded": {"num_edge_types": 2},
    "many types": {"num_edge_types": 5, "hidden_channels": 20},
    "swept": {"num_edge_types": 2, "sweep": [0], "readout": "attention", "hidden_channels": 35},
    "swept by node": {"num_edge_types": 4, "sweep": [0], "readout": "sharp_attention", "positions": True},
    "few heads": {
        "num_edge_types": 2,
        "readout": "sharp_attention",
        "attention_heads": 3,
        "hidden_channels": 21,
    },
}


def make_case(name):
    torch.manual_seed(0)
    options = {"in_channels": 6, "hidden_channels": 8} | NETWORKS[name]
    batch = make_batch([0, 1, 90, 40, 3, 70], num_edge_types=options["num_edge_types"], weighted=True)
    return TextGNN(NUM_WORDS, 3, **options).eval(), batch


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(tiles, "MIN_WORK_PER_THREAD", 1)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("max_saved_values", [0, 10**9])
@pytest.mark.parametrize("use_openmp", [True, False])
def test_tiling_threading_and_recomputation_match_reference(
    name, max_saved_values, use_openmp, three_threads, monkeypatch
):
    monkeypatch.setattr(tiles, "TILE_VALUES", 1000)
    monkeypatch.setattr(tiles, "MAX_SAVED_VALUES", max_saved_values)
    if not use_openmp:
        monkeypatch.setattr(tiles, "_gomp_parallel", None)
    model, batch = make_case(name)
    reference = copy.deepcopy(model).double()
    expected = compute_outputs_and_gradients(
        lambda: reference(**get_tensors(batch)).float(), reference.parameters()
    )
    actual = compute_outputs_and_gradients(lambda: model(batch), model.parameters())
    assert_all_close(actual, [tensor.float() for tensor in expected], 1e-5)
    assert all(
        map(torch.equal, actual, compute_outputs_and_gradients(lambda: model(batch), model.parameters()))
    )


def test_concurrent_forward_calls_are_thread_safe(three_threads):
    model, batch = make_case("swept")
    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(out, model(batch)) for out in pool.map(model, [batch] * 6))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
def test_forked_child_does_not_deadlock(three_threads):
    conv, batch = TypedGGNNConv(8, 2, sweep=[0]), make_batch([30, 40, 50])
    inputs = torch.randn(123, 8), TypedAdjacency(batch.edge_index, batch.edge_type, 123)
    expected = conv(*inputs)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_all_close([conv(*inputs)], [expected])
    )
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_worker_exception_propagates_to_caller(three_threads):
    with pytest.raises(ZeroDivisionError):
        tiles.run_in_parallel(lambda part: 1 / part, [2, 1, 0])


def test_earliest_error_is_raised_and_later_parts_do_not_start(three_threads):
    second_failed, started = threading.Event(), []

    def fail(part):
        started.append(part)
        if part == 0:
            second_failed.wait(10)
        second_failed.set()
        raise ValueError(part)

    with pytest.raises(ValueError, match="0"):
        tiles.run_in_parallel(fail, range(50))
    assert len(started) <= 3


@pytest.mark.skipif(tiles._gomp_parallel is None, reason="requires OpenMP's threads")
def test_interrupt_that_is_pending_at_the_callback_is_raised(three_threads, monkeypatch):
    parallel = tiles._gomp_parallel

    def interrupt_and_run(*arguments):
        # Built-in calls do not check for signals, so the interrupt is pending until the callback starts.
        calls = [_thread.interrupt_main, partial(parallel, *arguments)]
        list(map(operator.call, calls))

    monkeypatch.setattr(tiles, "_gomp_parallel", interrupt_and_run)
    with pytest.raises(KeyboardInterrupt):
        tiles.run_in_parallel(abs, range(4))
    assert tiles.get_thread_count() == 3


def test_tasks_do_not_nest(three_threads):
    counts = []
    tiles.run_in_parallel(lambda part: counts.append(tiles.get_thread_count()), range(4))
    assert counts == [1] * 4 and tiles.get_thread_count() == 3


def test_mean_over_a_million_nodes_is_numerically_stable():
    words = torch.arange(10**6)
    adjacency = TypedAdjacency(torch.stack([words, 0 * words]), 0 * words, len(words))
    conv, x = TypedGGNNConv(2, 1), torch.full((len(words), 2), 0.7)
    expected = conv.gru(x[:1] @ conv.weight[0], x[:1])
    torch.testing.assert_close(conv(x, adjacency, rows=words[:1]), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", [(12, 4), (13, 5), (13,)])
def test_wrong_state_shape_raises(shape):
    batch = make_batch([5, 6])
    with pytest.raises(ValueError, match=r"x must have the shape \(13, 4\)"):
        TypedGGNNConv(4, 2)(torch.zeros(shape), TypedAdjacency(batch.edge_index, batch.edge_type, 13))


def test_nan_propagates_to_output():
    model, batch = make_case("swept")
    model.convs[0].gates[0].bias.data[0] = torch.nan
    assert model(batch)[2].isnan().all()
