"""Training on a device corpus, with real CUDA graphs or with simulated ones.

A simulated graph records one step's operators with their tensors, and replays only those. It detects what a
real capture would reject or silently freeze: device-to-host reads, data-dependent shapes, tensors created
from host data, and Python state that changes between steps. It does not simulate streams.
"""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyg_textgnn import Edges, InputError, TextGNNClassifier
from pyg_textgnn.ops import backend
from pyg_textgnn.training import cuda_graphs, step_runner

HOST_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal", "unique")


class SimulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not any(name in operator.name() for name in HOST_OPERATORS), f"{operator} needs the host"
        outputs = operator(*args, **(kwargs or {}))
        if (
            operator.namespace == "aten"
            and not operator.is_view
            and torch.Tag.inplace_view not in operator.tags
        ):
            self.calls.append((operator, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        SimulatedRecorder.replay_count += 1
        for operator, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class SimulatedRecorder:
    replay_count = 0

    def run_and_capture(self, function):
        """Recording executes the step, so the graph is recorded at the second use of its shape."""
        function()
        graph = SimulatedGraph()

        def record_or_replay():
            if graph.calls:
                return graph.replay()
            with graph:
                function()

        return record_or_replay


def link_every_third_token(document):
    first = np.arange(max(len(document.tokens) - 3, 0))
    return Edges(first, first + 3, both_ways=True)


generator = np.random.default_rng(0)
WORDS = [a + b for a in "abcdef" for b in "xyz"]
TEXTS = [" ".join(generator.choice(WORDS, length)) for length in generator.integers(2, 130, 22)]
RECORDS = [
    {
        "text": text,
        "text_pair": TEXTS[index - 1][:20],
        "aspect": [0, 2],
        "year": index % 7,
        "source": "abc"[index % 3],
        "arcs": [[[0, 2], [3, 5], "ab"[index % 2]]],
    }
    for index, text in enumerate(TEXTS)
]
LABELS = [index % 2 for index in range(len(TEXTS))]
CASES = {
    "default": {},
    "passage": {"preset": "passage", "num_steps": 2},
    "user edges and sweeps": {
        "edges": ["sequential", "same_word", "sentence", link_every_third_token],
        "sweep": ["sequential", "same_word"],
    },
    "labelled edges": {"edges": ["sequential", "spans:arcs"]},
    "text pairs": {"text_pairs": True},
    "windows": {"window": 30, "stride": 20},
    "marks and features": {"features": ["mark:aspect", "field:year", "field:source"]},
    "several labels": {"labels": [["a", "b", "c"][index % 3 :] for index in range(len(TEXTS))]},
    "sample weights": {"sample_weight": [1 + index % 3 for index in range(len(TEXTS))]},
}
NO_DROPOUT = {"dropout": 0.0, "input_dropout": 0.0}


def fit_weights(device="cpu", labels=LABELS, sample_weight=None, fit_options=None, **settings):
    defaults = {"hidden_channels": 32, "epochs": 2, "batch_size": 4, "precision": "fp32", "text_pairs": False}
    settings = defaults | settings
    classifier = TextGNNClassifier(device=device, lexical=False, validation_fraction=0, **settings)
    classifier.fit(RECORDS, labels, sample_weight=sample_weight, **fit_options or {})
    return torch.cat(
        [
            weight.detach().flatten().cpu()
            for weight in classifier.network_.parameters()
            if weight.requires_grad
        ]
    )


def assert_weights_close(actual, expected):
    """Bound the norm of the difference, because Adam amplifies rounding errors in near-zero gradients."""
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def use_graphs(request, monkeypatch):
    """A function that enables replays, and returns the device. At least one step must then be replayed."""
    SimulatedRecorder.replay_count = 0

    def replay_and_count(graph, replay=torch.cuda.CUDAGraph.replay):
        SimulatedRecorder.replay_count += 1
        replay(graph)

    def enable_graphs():
        if request.param == "cuda":
            monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay_and_count)
            return "cuda"
        request.getfixturevalue("simulated_device")
        monkeypatch.setattr(cuda_graphs, "make_recorder", lambda device: SimulatedRecorder())
        return "cpu"

    yield enable_graphs
    assert SimulatedRecorder.replay_count > 0 and backend.fallback_reason is None


@pytest.mark.parametrize("case", CASES)
def test_replayed_steps_match_eager_cpu_steps(case, use_graphs):
    expected = fit_weights(**CASES[case], **NO_DROPOUT)
    assert_weights_close(fit_weights(use_graphs(), **CASES[case], **NO_DROPOUT), expected)


def test_replayed_steps_match_eager_dropout_masks(use_graphs, monkeypatch):
    device = use_graphs()
    replayed = fit_weights(device)
    monkeypatch.setattr(cuda_graphs, "make_recorder", lambda device: None)
    assert_weights_close(replayed, fit_weights(device))


def test_sharded_and_oversized_steps_match_eager_steps(use_graphs, monkeypatch):
    expected = fit_weights(epochs=4, **NO_DROPOUT)
    shard_sizes = []
    load_shard = cuda_graphs.DeviceStepRunner._load_shard
    monkeypatch.setattr(
        cuda_graphs.DeviceStepRunner,
        "_load_shard",
        lambda *args: shard_sizes.append(len(args[1])) or load_shard(*args),
    )
    monkeypatch.setattr(cuda_graphs, "get_free_memory", lambda device: 150_000)
    monkeypatch.setattr(cuda_graphs, "MIN_SHARD_BYTES", 0)
    monkeypatch.setattr(cuda_graphs, "MAX_CAPTURED_NODES", 300)
    monkeypatch.setattr(step_runner, "get_node_budget", lambda device: 200)
    assert_weights_close(fit_weights(use_graphs(), epochs=4, **NO_DROPOUT), expected)
    assert max(shard_sizes) < len(TEXTS)


def interrupt_training(entry):
    if entry["epoch"] == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("preset", ["default", "passage"])
@pytest.mark.parametrize("starts_on_cpu", [False, True])
def test_checkpoint_resumes_with_graph_replay(preset, starts_on_cpu, use_graphs, tmp_path):
    settings = {"preset": preset, "epochs": 4, "num_steps": 1, **NO_DROPOUT}
    expected = fit_weights(**settings)
    checkpoint = {"checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(KeyboardInterrupt):
        device = "cpu" if starts_on_cpu else use_graphs()
        fit_weights(device, fit_options=checkpoint | {"on_epoch": interrupt_training}, **settings)
    assert_weights_close(
        fit_weights(use_graphs(), fit_options=checkpoint | {"resume": True}, **settings), expected
    )


@pytest.mark.parametrize("settings", [{"readout": "mean"}, {"conv": "GraphConv"}], ids=str)
def test_custom_modules_receive_unpadded_batches(settings, simulated_device, monkeypatch):
    monkeypatch.delattr(cuda_graphs.DeviceCorpus, "collate")
    assert fit_weights(**settings).isfinite().all()


def test_corpus_is_validated_before_transfer(simulated_device):
    with pytest.raises(InputError, match="'passage' cannot be swept"):
        fit_weights(edges=["sequential", "passage"], sweep=["passage"])


def test_failed_capture_falls_back_to_eager_mode(simulated_device, monkeypatch, caplog):
    expected = fit_weights(**NO_DROPOUT)
    recorder = object.__new__(cuda_graphs.CudaGraphRecorder)
    recorder.device, recorder.pool = torch.device("cuda", 0), None
    recorder.run_and_capture = lambda function: function() or recorder._capture(function)
    monkeypatch.setattr(cuda_graphs, "make_recorder", lambda device: recorder)
    generator = Mock()
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    monkeypatch.setattr(
        torch.cuda, "CUDAGraph", lambda: Mock(capture_begin=Mock(side_effect=RuntimeError("no stream")))
    )
    assert_weights_close(fit_weights(**NO_DROPOUT), expected)
    assert caplog.text.count("CUDA graph capture failed (RuntimeError: no stream)") == 1
    generator.graphsafe_set_state.assert_called_once()


@pytest.mark.cuda
def test_synchronizing_capture_falls_back_to_eager_mode(monkeypatch, caplog):
    expected = fit_weights("cuda")
    accumulate = step_runner.StepRunner._accumulate_gradients
    monkeypatch.setattr(
        step_runner.StepRunner,
        "_accumulate_gradients",
        lambda *args: accumulate(*args) or args[0].loss_sum.item(),
    )
    assert_weights_close(fit_weights("cuda"), expected)
    assert caplog.text.count("CUDA graph capture failed") == 1
    backend.fallback_reason = None  # Any other CUDA test fails after a fallback.


@pytest.mark.cuda
@pytest.mark.parametrize("preset", ["default", "passage"])
def test_deterministic_runs_and_resumes_are_bit_identical(preset, tmp_path):
    settings = {"preset": preset, "epochs": 4, "deterministic": True, "precision": "bf16"}
    expected = fit_weights("cuda", **settings)
    checkpoint = {"checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(KeyboardInterrupt):
        fit_weights("cuda", fit_options=checkpoint | {"on_epoch": interrupt_training}, **settings)
    assert torch.equal(fit_weights("cuda", fit_options=checkpoint | {"resume": True}, **settings), expected)
