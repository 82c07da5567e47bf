import contextlib
import multiprocessing
import os
import signal
import threading
from unittest.mock import MagicMock

import joblib
import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator

from pyg_textgnn import Edges, InputError, register_edge_type
from pyg_textgnn.experiments import compare, parallel
from pyg_textgnn.experiments.variants import Variant

pytestmark = pytest.mark.usefixtures("quick_comparisons")


class SeededGuesser(BaseEstimator):
    """Predicts at random. With seed 1, it kills its process once if `kill_marker` exists."""

    def __init__(self, kill_marker=None, random_state=0):
        self.kill_marker, self.random_state = kill_marker, random_state

    def fit(self, texts, labels):
        if self.random_state == 1 and self.kill_marker and self.kill_marker.exists():
            self.kill_marker.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        self.classes_ = sorted(set(labels))
        return self

    def predict(self, texts):
        return np.random.default_rng(self.random_state).choice(self.classes_, len(texts))


def get_predictions(result):
    return {
        (name, seed, part): result.predictions(name, seed, part).tolist()
        for name, runs in result.runs.items()
        for seed in runs
        for part in result.get_parts(name)
    }


@pytest.mark.slow
def test_jobs_match_sequential_predictions_and_record_no_cost(
    make_documents, trained_runs, tmp_path, monkeypatch, caplog
):
    register_edge_type("custom")(lambda document: Edges([0], [len(document) - 1]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vectors.txt").write_text("apple 1 0\ngoal 0 1\n")
    settings = {"epochs": 1, "hidden_channels": 8, "keep": "tail", "vectors": "vectors.txt"}
    variants = {"custom": settings | {"edges": ["sequential", "custom"]}, "guesser": SeededGuesser()}
    arguments = (*make_documents(40), variants)
    concurrent = compare(*arguments, folds=2, seeds=2, n_jobs=2, out="results")
    assert caplog.text.count("keep has no effect") == 1
    resumed = compare(*arguments, folds=2, seeds=2, out="results")
    assert trained_runs == []
    summary = resumed.to_dict()["variants"][0]
    assert [summary[name] for name in ("seconds", "cpu_seconds", "predict_seconds", "peak_mb")] == [None] * 4
    assert "record no time or memory" in resumed.to_markdown()
    assert get_predictions(concurrent) == get_predictions(compare(*arguments, folds=2, seeds=2))


@pytest.mark.slow
def test_worker_error_names_variant(make_documents):
    with pytest.raises(InputError, match=r"variant 'empty': .*empty"):
        compare(*make_documents(20), {"empty": {"model": "svm", "tokenizer": lambda text: []}}, n_jobs=2)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="requires POSIX signals")
def test_dask_cluster_survives_killed_worker(make_documents, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    dask = pytest.importorskip("dask")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["distributed", "pyg_textgnn.experiments"])
    model = SeededGuesser(tmp_path / "kill")
    arguments = {"variants": {"guesser": model}, "test_data": make_documents(20, 1), "seeds": 6}
    expected = get_predictions(compare(*make_documents(20), **arguments))
    model.kill_marker.touch()
    # The workers, and the one that replaces the killed worker, fork from a server that imports torch once.
    monkeypatch.setattr("distributed.process.get_mp_context", lambda: context)
    monkeypatch.setattr("distributed.nanny.get_mp_context", lambda: context)
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            local_directory=tmp_path,
        ) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        result = compare(*make_documents(20), **arguments, n_jobs=-1, out=tmp_path / "results")
    assert not model.kill_marker.exists()
    assert get_predictions(result) == expected
    assert len(list(tmp_path.glob("results/runs/*.npz"))) == 6


def test_unpicklable_variant_is_rejected(make_documents):
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"variant 'locked': .*cannot be pickled.*n_jobs=1"):
        compare(*make_documents(20), {"locked": {"tokenizer": lambda text: [str(lock)]}}, n_jobs=2)


@pytest.fixture
def select_gpu(monkeypatch):
    """A mock of `torch.cuda.device` on a machine with two GPUs."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", mock := MagicMock(return_value=contextlib.nullcontext()))
    return mock


def test_gpus_are_assigned_round_robin_and_reused_after_release(select_gpu, tmp_path):
    call_id = f"{tmp_path.name}-{os.getpid()}"
    with contextlib.ExitStack() as first_job, contextlib.ExitStack() as other_jobs:
        first_job.enter_context(parallel.reserve_gpu(call_id))
        other_jobs.enter_context(parallel.reserve_gpu(call_id))
        first_job.close()
        for _ in range(3):
            other_jobs.enter_context(parallel.reserve_gpu(call_id))
    assert [call.args[0] for call in select_gpu.call_args_list] == [0, 1, 0, 0, 1]


def test_concurrent_cuda_trials_select_different_gpus(make_documents, select_gpu, monkeypatch):
    barrier, run_trial = threading.Barrier(2, timeout=60), parallel.run_trial

    def run_overlapping_trial(*arguments):
        barrier.wait()
        return run_trial(*arguments)

    monkeypatch.setattr(Variant, "resolve_hardware", lambda variant: ("cuda", "torch.bfloat16"))
    monkeypatch.setattr(parallel, "run_trial", run_overlapping_trial)
    with joblib.parallel_config(backend="threading"):
        compare(*make_documents(20), [SeededGuesser()], test_data=make_documents(10, 1), seeds=2, n_jobs=2)
    assert sorted(call.args[0] for call in select_gpu.call_args_list) == [0, 1]


def test_worker_with_other_hardware_is_rejected(make_documents, monkeypatch):
    def resolve_hardware(variant):
        return "cpu", "fp32" if threading.current_thread() is threading.main_thread() else "bf16"

    monkeypatch.setattr(Variant, "resolve_hardware", resolve_hardware)
    with joblib.parallel_config(backend="threading"), pytest.raises(InputError, match="device and precision"):
        compare(*make_documents(20), [SeededGuesser()], n_jobs=2)
