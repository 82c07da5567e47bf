"""Models and checkpoints of earlier versions must load unchanged. Never regenerate the fixtures."""

import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from safetensors import safe_open

from pyg_textgnn import Edges, HANClassifier, InputError, TextGNNClassifier
from pyg_textgnn.estimators import TextClassifier, TextEstimator
from pyg_textgnn.pretrained.encoder import Encoder
from pyg_textgnn.settings import presets

V1 = Path(__file__).parent / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text(encoding="utf-8"))
MORE = json.loads((V1 / "expected-more.json").read_text(encoding="utf-8"))
V2 = Path(__file__).parent / "v2"
EXPECTED_2 = json.loads((V2 / "expected.json").read_text(encoding="utf-8"))
V3 = Path(__file__).parent / "v3"
EXPECTED_3 = json.loads((V3 / "expected.json").read_text(encoding="utf-8"))
WRITTEN_BY = "3.11.7 (main, May  9 2026, 07:35:25) [GCC 12.2.0]"  # Its digests of edges depend on this.


@pytest.fixture(autouse=True)
def pin_encoder_digest(monkeypatch):
    """An encoder's digest covers its configuration, which changes between transformers releases."""
    if version("transformers") != "5.27.1":
        with safe_open(V1 / "encoder.checkpoint", "pt") as file:
            digest = json.loads(file.metadata()["pyg_textgnn"])["identity"]["encoder"]
        monkeypatch.setattr(Encoder, "fingerprint", digest)


def first_to_last(document):
    return Edges([0], [len(document) - 1]) if len(document) else Edges()


def get_custom_code(name):
    """Return the custom code that the fixture `own-code` requires."""
    code = {"edges": ["sequential", "passage", first_to_last], "tokenizer": str.split}
    return code if name == "own-code" else {}


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_v1_model_predictions_are_unchanged(name):
    model, expected = TextClassifier.load(V1 / name, device="cpu"), EXPECTED["models"][name]
    assert model.classes_.tolist() == expected["classes"]
    assert_allclose(model.predict_proba(EXPECTED["texts"]), expected["probabilities"], atol=1e-4)


@pytest.mark.parametrize("name", MORE["models"])
def test_v1_model_predictions_are_unchanged_after_saving(name, tmp_path):
    old = TextClassifier.load(V1 / name, device="cpu", **get_custom_code(name))
    old.save(tmp_path)
    expected = MORE["models"][name]
    for model in (old, TextClassifier.load(tmp_path, device="cpu", **get_custom_code(name))):
        assert_allclose(model.predict_proba(MORE["texts"]), expected["probabilities"], atol=1e-4)
        assert_allclose(model.part_scores(MORE["texts"])["graph"], expected["graph"], atol=2e-4)


def test_v1_checkpoint_resumes(tmp_path):
    run, epochs = EXPECTED["training"], []
    checkpoint = shutil.copy(V1 / "default.checkpoint", tmp_path)
    model = TextGNNClassifier(**run["settings"])
    model.fit(run["texts"], run["labels"], on_epoch=epochs.append, checkpoint=checkpoint, resume=True)
    assert [entry["epoch"] for entry in epochs] == [2, 3]
    assert model.predict(EXPECTED["texts"][:2]).tolist() == ["food", "sport"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE["checkpoints"])
def test_v1_checkpoint_approximates_the_uninterrupted_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(V1)  # The settings name files in it.
    monkeypatch.setattr(sys, "version", WRITTEN_BY)
    run, epochs = MORE["checkpoints"][name], []
    data = MORE["near_copies"] if name == "near-copies" else EXPECTED["training"]
    kind = HANClassifier if name.startswith("han") else TextGNNClassifier
    model = kind(**run["settings"], **get_custom_code(name))
    checkpoint = shutil.copy(f"{name}.checkpoint", tmp_path)
    model.fit(data["texts"], data["labels"], on_epoch=epochs.append, checkpoint=checkpoint, resume=True)
    assert [entry["epoch"] for entry in epochs] == list(range(2, len(run["losses"]) + 1))
    # Dropout may draw other masks than version 1 did.
    assert_allclose([entry["loss"] for entry in model.history_], run["losses"], atol=0.15)


def test_v1_checkpoint_rejects_changed_edge_types(tmp_path, monkeypatch):
    def first_to_last(document):
        return Edges([0], [0])

    monkeypatch.setattr(sys, "version", WRITTEN_BY)
    settings = MORE["checkpoints"]["own-code"]["settings"]
    model = TextGNNClassifier(**settings, edges=["sequential", "passage", first_to_last], tokenizer=str.split)
    checkpoint, run = shutil.copy(V1 / "own-code.checkpoint", tmp_path), EXPECTED["training"]
    with pytest.raises(InputError, match="code of the edge types changed"):
        model.fit(run["texts"], run["labels"], checkpoint=checkpoint, resume=True)


@pytest.mark.parametrize(("name", "software"), [("own-code", "Python"), ("encoder", "transformers")])
def test_v1_checkpoint_resumes_with_the_upgrade_variable(name, software, tmp_path, monkeypatch):
    monkeypatch.chdir(V1)
    monkeypatch.setattr(Encoder, "fingerprint", "as a later release spells it")
    settings, run, epochs = (
        MORE["checkpoints"][name]["settings"] | get_custom_code(name),
        EXPECTED["training"],
        [],
    )
    options = {"checkpoint": shutil.copy(f"{name}.checkpoint", tmp_path), "resume": True}
    with pytest.raises(InputError, match=f"release of {software}.*PYG_TEXTGNN_ONLY_UPGRADED=1"):
        TextGNNClassifier(**settings).fit(run["texts"], run["labels"], **options)

    monkeypatch.setenv("PYG_TEXTGNN_ONLY_UPGRADED", "1")
    with pytest.raises(InputError, match="data changed"):
        TextGNNClassifier(**settings).fit(run["texts"][::-1], run["labels"][::-1], **options)
    TextGNNClassifier(**settings).fit(run["texts"], run["labels"], on_epoch=epochs.append, **options)
    assert epochs[0]["epoch"] == 2


def test_v1_run_keeps_legacy_settings_after_a_second_interruption(tmp_path, monkeypatch):
    def interrupt(entry):
        raise KeyboardInterrupt

    monkeypatch.chdir(V1)
    run = EXPECTED["training"]
    model = TextGNNClassifier(**MORE["checkpoints"]["encoder"]["settings"])
    options = {"checkpoint": shutil.copy("encoder.checkpoint", tmp_path), "resume": True}
    with pytest.raises(KeyboardInterrupt):
        model.fit(run["texts"], run["labels"], on_epoch=interrupt, **options)
    settings = model.fit(run["texts"], run["labels"], **options).settings_
    assert model.freeze_embeddings is False  # Which version 1 ignored.
    assert (settings["freeze_embeddings"], settings["sweep"], settings["near_copies"]) == (True, [], False)


def test_missing_setting_takes_its_legacy_default(tmp_path):
    TextClassifier.load(V1 / "encoder").save(tmp_path)
    model = TextClassifier.load(tmp_path)
    assert list(model.settings_["sweep"]) == []
    assert model.settings_["freeze_embeddings"] and not model.fine_tunes


def test_refitted_v1_model_uses_the_current_preset(caplog):
    run = EXPECTED["training"]
    old = TextClassifier.load(V1 / "default").set_params(epochs=1)
    settings = old.fit(run["texts"], run["labels"]).settings_
    assert settings["near_copies"] and settings["private_numbers"]
    assert settings["sweep"] == ["sequential"]
    assert "no effect" not in caplog.text


@pytest.mark.parametrize("name", EXPECTED_2["models"])
def test_v2_model_predictions_are_unchanged_after_saving(name, tmp_path):
    expected = EXPECTED_2["models"][name]
    texts = expected["texts"]
    old = TextClassifier.load(V2 / name, device="cpu")
    old.save(tmp_path)
    for model in (old, TextClassifier.load(tmp_path, device="cpu")):
        assert_allclose(model.part_scores(texts)["graph"], expected["graph"], atol=2e-4)
        assert_allclose(model.predict_proba(texts), expected["probabilities"], atol=1e-4)
        assert list(model.predict(texts)) == expected["labels"]


def test_v2_checkpoint_resumes_after_a_preset_change(tmp_path, monkeypatch):
    monkeypatch.setitem(presets.DEFAULT, "readout", "max")
    run = EXPECTED_2["checkpoint"]
    epochs = []
    checkpoint = shutil.copy(V2 / "default.checkpoint", tmp_path)
    model = TextGNNClassifier(**run["settings"])
    model.fit(**run["data"], on_epoch=epochs.append, checkpoint=checkpoint, resume=True)
    assert [entry["epoch"] for entry in epochs] == [2, 3]
    assert model.settings_["readout"] == "sharp_attention"
    # A later version's dropout may draw other masks.
    assert_allclose([entry["loss"] for entry in model.history_], run["losses"], atol=0.15)


@pytest.mark.parametrize("name", EXPECTED_3)
def test_v3_model_predictions_are_unchanged_after_saving(name, tmp_path):
    expected = EXPECTED_3[name]
    stored = TextEstimator.load(V3 / name, device="cpu")
    stored.save(tmp_path)
    for model in (stored, TextEstimator.load(tmp_path, device="cpu")):
        assert model.task == expected["task"]
        assert_allclose(model.mix(model.part_scores(expected["texts"])), expected["outputs"], 1e-4, 1e-4)
