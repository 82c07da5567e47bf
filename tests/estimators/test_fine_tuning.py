import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from torch_geometric.loader import DataLoader

from pyg_textgnn import InputError
from pyg_textgnn.estimators import TextClassifier
from pyg_textgnn.training.trainer import Trainer
from tests.estimators.tasks import (
    CLASSIFIER_FACTORIES,
    EDGE_CASE_TEXTS,
    have_equal_weights,
    make_gnn_classifier,
    make_task,
    save_and_load,
)
from tests.pretrained.tiny_models import POSITIONS

TEXTS, LABELS = make_task()
TEST_TEXTS = [*TEXTS[:3], *EDGE_CASE_TEXTS]
LAYER = "encoder.layer.0.output.dense.weight"


@pytest.fixture
def fine_tuning_settings(tiny_bert):
    return {"encoder": tiny_bert, "freeze_embeddings": False, "encoder_lr": 1e-3, "precision": "fp32"}


def compute_weight_change(directory, tiny_bert):
    """How far a saved model's encoder is from where it started."""
    (saved,) = directory.glob("encoder*/model.safetensors")
    return (load_file(saved)[LAYER] - load_file(tiny_bert / "model.safetensors")[LAYER]).abs().max().item()


@pytest.mark.parametrize("kind", CLASSIFIER_FACTORIES)
def test_no_preset_fine_tunes(kind, tiny_bert, tmp_path):
    model = CLASSIFIER_FACTORIES[kind](encoder=tiny_bert).fit(TEXTS, LABELS)
    assert_array_equal(
        save_and_load(model, tmp_path).predict_proba(TEST_TEXTS), model.predict_proba(TEST_TEXTS)
    )
    assert compute_weight_change(tmp_path, tiny_bert) == 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("default", {"num_steps": 0, "lexical": False}),
        ("default", {"window": 4, "merge_words": True, "lexical": False}),
        ("passage", {}),
        ("han", {"max_sentence_tokens": 3}),
    ],
)
def test_fine_tuned_encoder_is_saved_once_and_predicts_identically(
    kind, options, fine_tuning_settings, tiny_bert, tmp_path
):
    fine_tuning_settings["encoder"] = shutil.copytree(tiny_bert, tmp_path / "source")
    model = CLASSIFIER_FACTORIES[kind](**fine_tuning_settings, **options).fit(TEXTS, LABELS)
    shutil.rmtree(fine_tuning_settings["encoder"])
    expected = model.predict_proba(TEST_TEXTS)
    assert_allclose(model.predict_proba(TEST_TEXTS[:1]), expected[:1], atol=1e-5)

    loaded = save_and_load(model, tmp_path / "model")
    assert_array_equal(loaded.predict_proba(TEST_TEXTS), expected)
    assert_array_equal(pickle.loads(pickle.dumps(loaded)).predict_proba(TEST_TEXTS), expected)
    (weights,) = (tmp_path / "model").glob("*.safetensors")
    assert not [name for name in load_file(weights) if "encoder" in name]
    assert (
        1e-3 < compute_weight_change(tmp_path / "model", tiny_bert) < 3e-3
    )  # Three steps of Adam, at its own rate.

    (explanation,) = loaded.explain([TEXTS[0]])
    assert np.abs(explanation.contributions).max() > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["default", "han"])
def test_randomly_initialized_encoder_learns_the_task(kind, fine_tuning_settings):
    baseline = {"lexical": False, "word_statistics": False, "num_steps": 0} if kind == "default" else {}
    settings = fine_tuning_settings | {"epochs": 12, "encoder_lr": 1e-2, "hidden_channels": 16}
    assert (
        CLASSIFIER_FACTORIES[kind](**settings, **baseline).fit(*make_task(60)).score(*make_task(60, seed=1))
        > 0.9
    )


@pytest.mark.parametrize("kind", CLASSIFIER_FACTORIES)
def test_fine_tuning_schedule_overrides_every_preset(kind, tiny_bert, monkeypatch):
    monkeypatch.setattr(Trainer, "run", lambda trainer, *_: [])
    settings = (
        CLASSIFIER_FACTORIES[kind](encoder=tiny_bert, freeze_embeddings=False, epochs=None)
        .fit(*make_task(90))
        .settings_
    )
    assert (settings["encoder_lr"], settings["warmup"], settings["epochs"]) == (1e-4, 0.1, 11)


@pytest.mark.cuda
@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("kind", ["default", "han"])
def test_cuda_is_deterministic_and_matches_cpu(kind, frozen, tiny_bert):
    settings = {"encoder": tiny_bert, "freeze_embeddings": frozen, "device": "cuda", "deterministic": True}
    first, second = (CLASSIFIER_FACTORIES[kind](**settings).fit(TEXTS, LABELS) for _ in range(2))
    assert have_equal_weights(first, second)
    assert_allclose(
        first.predict_proba(TEST_TEXTS), second.set_params(device="cpu").predict_proba(TEST_TEXTS), atol=0.01
    )


@pytest.mark.parametrize("kind", ["passage", "han"])
def test_resumed_run_equals_uninterrupted_run(kind, fine_tuning_settings, tmp_path):
    def raise_interrupt(entry):
        raise KeyboardInterrupt

    settings = fine_tuning_settings | {"epochs": 2, "precision": "bf16"}
    with pytest.raises(KeyboardInterrupt):
        CLASSIFIER_FACTORIES[kind](**settings).fit(
            TEXTS, LABELS, checkpoint=tmp_path / "run", on_epoch=raise_interrupt
        )
    resumed = CLASSIFIER_FACTORIES[kind](**settings).fit(
        TEXTS, LABELS, checkpoint=tmp_path / "run", resume=True
    )
    assert have_equal_weights(resumed, CLASSIFIER_FACTORIES[kind](**settings).fit(TEXTS, LABELS))


def test_build_supports_fine_tuning_in_a_custom_loop(fine_tuning_settings):
    parts = make_gnn_classifier(**fine_tuning_settings).build(TEXTS, LABELS)
    batch = next(iter(DataLoader(parts.dataset, batch_size=8, shuffle=True)))
    torch.nn.functional.cross_entropy(parts.network(batch), batch.y).backward()
    assert all(weight.grad is not None for weight in parts.network.encoder.parameters())
    assert parts.network.eval()(next(iter(DataLoader(parts.graphs(TEST_TEXTS), batch_size=9)))).shape == (
        9,
        3,
    )


@pytest.mark.parametrize("keep", ["head", "tail"])
@pytest.mark.parametrize("kind", ["default", "han"])
def test_max_pieces_truncates_every_component(kind, keep, tiny_bert, tmp_path):
    def text(fillers, word):
        words = ["the"] * fillers + [word]
        return " ".join(words if keep == "head" else reversed(words))

    model = CLASSIFIER_FACTORIES[kind](encoder=tiny_bert, max_pieces=POSITIONS, keep=keep).fit(TEXTS, LABELS)
    for each in (model, save_and_load(model, tmp_path)):
        inside = each.part_scores([text(POSITIONS - 3, "soup"), text(POSITIONS - 3, "chip")])
        outside = each.part_scores([text(POSITIONS - 2, "soup"), text(POSITIONS - 2, "chip")])
        for part in inside:
            assert not np.allclose(*inside[part], atol=1e-5)
            assert_allclose(*outside[part], atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's interface names")
def test_two_processes_fine_tune_one_model(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Empty texts give the encoder no gradient, and the long text is partly recomputed.
    rows = zip([*TEXTS, "", "", "", "soup " * 300], [*LABELS, *["food"] * 4], strict=True)
    (tmp_path / "train.jsonl").write_text("\n".join(json.dumps({"text": t, "label": y}) for t, y in rows))
    (tmp_path / "small.py").write_text(
        "from pyg_textgnn.pretrained import trainable_encoder\ntrainable_encoder.CPU_ACTIVATION_BUDGET = 4096"
    )
    command = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m pyg_textgnn"
    command += " train train.jsonl --out model --plugin small.py --epochs 1 --batch-size 2 --device cpu"
    command += " --no-lexical --no-freeze-embeddings --encoder"
    result = subprocess.run(
        [sys.executable, *command.split(), tiny_bert], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert compute_weight_change(tmp_path / "model", tiny_bert) > 0
    assert TextClassifier.load("model").predict_proba(TEST_TEXTS).shape == (9, 3)


def test_network_exports_with_precomputed_initial_states(fine_tuning_settings):
    parts = make_gnn_classifier(**fine_tuning_settings, num_steps=0).build(TEXTS, LABELS)
    network = parts.network.eval()
    graph = parts.to_graph(TEXTS[0])
    with pytest.raises(InputError, match="embed"):
        torch.export.export(network, (), graph.to_dict())
    tensors = graph.to_dict() | {"x": network.embed(graph).detach()}
    torch.testing.assert_close(torch.export.export(network, (), tensors).module()(**tensors), network(graph))
