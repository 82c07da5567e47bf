import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from numpy.testing import assert_array_equal

from pyg_textgnn import Edges, InputError
from pyg_textgnn.estimators import fitting
from pyg_textgnn.storage import checkpoint
from pyg_textgnn.training import trainer as loop
from tests.estimators.tasks import CLASSIFIER_FACTORIES, have_equal_weights, make_gnn_classifier, make_task

TEXTS, LABELS = make_task(12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", CLASSIFIER_FACTORIES)
def test_resuming_from_any_checkpoint_gives_the_same_model(kind, tmp_path, monkeypatch):
    def fit(resume):
        model = CLASSIFIER_FACTORIES[kind](epochs=2, batch_size=1, hidden_channels=32, patience=2, lr=0.05)
        texts, labels = [*TEXTS[:2], ""], LABELS[:3]  # The empty text's step leaves some weights unused.
        return model.fit(texts, labels, (TEXTS, LABELS), checkpoint=path, resume=resume)

    path, written, steps, step = tmp_path / "checkpoint", [], [], loop.Trainer._run_step
    monkeypatch.setattr(loop, "REPORT_STEPS", 1)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(checkpoint, "write_atomically", lambda _, content: written.append(content))
    monkeypatch.setattr(loop.Trainer, "_run_step", lambda *args: steps.append(1) or step(*args))
    uninterrupted = fit(resume=False)
    assert len(written) == 7
    for done, content in enumerate(list(written)):
        path.write_bytes(content)
        steps.clear()
        resumed = fit(resume=True)
        assert len(steps) == 6 - done
        assert have_equal_weights(resumed, uninterrupted)
        assert_array_equal(resumed.predict_proba(TEXTS), uninterrupted.predict_proba(TEXTS))
        assert [entry["loss"] for entry in resumed.history_] == [
            entry["loss"] for entry in uninterrupted.history_
        ]


@pytest.fixture
def resume_options(tmp_path):
    options = {"checkpoint": tmp_path / "run" / "checkpoint", "resume": True}
    make_gnn_classifier().fit(TEXTS, LABELS, **options)  # With no checkpoint yet, it starts afresh.
    return options


def test_resume_rejects_and_names_changes(resume_options):
    before = resume_options["checkpoint"].read_bytes()
    for model, arguments, changed in [
        (make_gnn_classifier(), ([*TEXTS[:-1], "other"], LABELS), "data"),
        (make_gnn_classifier(), (TEXTS, LABELS[::-1]), "data"),
        (make_gnn_classifier(), (TEXTS, LABELS, (TEXTS, LABELS)), "data"),
        (make_gnn_classifier(), (TEXTS, LABELS, None, [0, 1] * 6), "data"),
        (make_gnn_classifier(lr=0.5), (TEXTS, LABELS), "lr"),
        (make_gnn_classifier(epochs=2), (TEXTS, LABELS), "epochs"),
        (make_gnn_classifier(edges=["window"]), (TEXTS, LABELS), "edges"),
        (make_gnn_classifier(random_state=1), (TEXTS, LABELS), "random_state"),
    ]:
        with pytest.raises(InputError, match=f"{changed} changed"):
            model.fit(*arguments, **resume_options)
    assert resume_options["checkpoint"].read_bytes() == before
    assert len(make_gnn_classifier(verbose=False).fit(TEXTS, LABELS, **resume_options).history_) == 1
    assert (
        len(
            make_gnn_classifier(epochs=2).fit(TEXTS, LABELS, checkpoint=resume_options["checkpoint"]).history_
        )
        == 2
    )


def test_resume_rejects_a_modified_edge_type(tmp_path):
    def fit_with_edge_to(target):
        def overrides(document):
            return Edges(0, target)

        return make_gnn_classifier(edges=[overrides]).fit(
            TEXTS, LABELS, checkpoint=tmp_path / "checkpoint", resume=True
        )

    assert have_equal_weights(fit_with_edge_to(1), fit_with_edge_to(1))
    with pytest.raises(InputError, match="code of the edge types"):
        fit_with_edge_to(2)


def test_corrupt_checkpoint_raises(resume_options):
    content = resume_options["checkpoint"].read_bytes()
    for damaged in (b"", content[:100], content[:-1]):
        resume_options["checkpoint"].write_bytes(damaged)
        with pytest.raises(InputError, match="not a valid checkpoint"):
            make_gnn_classifier().fit(TEXTS, LABELS, **resume_options)


def test_newer_checkpoint_format_raises(resume_options, monkeypatch):
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 0)
    with pytest.raises(InputError, match="upgrade"):
        make_gnn_classifier().fit(TEXTS, LABELS, **resume_options)


def test_checkpoint_lock_excludes_concurrent_runs(tmp_path):
    path = tmp_path / "checkpoint"
    (tmp_path / "checkpoint.0123abcd.partial").write_text("what a killed run left")

    def start_concurrent_run(entry):
        before = path.read_bytes()
        with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="another training is using"):
            pool.submit(make_gnn_classifier(lr=0.5).fit, TEXTS, LABELS, checkpoint=path).result(timeout=60)
        assert path.read_bytes() == before

    with checkpoint.lock_checkpoint(path):  # As the command does, until the model is saved.
        make_gnn_classifier().fit(TEXTS, LABELS, checkpoint=path, on_epoch=start_concurrent_run)
    make_gnn_classifier().fit(TEXTS, LABELS, checkpoint=path, resume=True)
    assert list(tmp_path.iterdir()) == [path]


def test_checkpoint_is_in_the_model_directory_if_its_parent_is_read_only(tmp_path, monkeypatch):
    model, beside = tmp_path / "model", tmp_path / "model.checkpoint"
    model.mkdir()
    beside.write_text("earlier")
    assert checkpoint.get_checkpoint_path(model, resume=True) == beside
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: path != tmp_path)
        inside = checkpoint.get_checkpoint_path(model, resume=False)
        assert inside.parent == model and not inside.exists()
        assert checkpoint.get_checkpoint_path(model, resume=True).read_text() == "earlier"
    assert checkpoint.get_checkpoint_path(model, resume=True) == inside


def test_automatic_precision_resumes_with_another_dtype(tmp_path, monkeypatch):
    options = {"checkpoint": tmp_path / "checkpoint", "resume": True}
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "choose_dtype", lambda *args, **kwargs: torch.bfloat16)  # As on a GPU.
        first = make_gnn_classifier().fit(TEXTS, LABELS, **options)
    monkeypatch.setattr(fitting, "choose_dtype", lambda *args, **kwargs: torch.float32)
    with pytest.raises(InputError, match="precision changed"):
        make_gnn_classifier(precision="fp32").fit(TEXTS, LABELS, **options)
    assert make_gnn_classifier().fit(TEXTS, LABELS, **options).history_ == first.history_
    with checkpoint.open_checkpoint(options["checkpoint"], resume=True, is_writer=False) as stored:
        assert "device" not in stored.previous_identity


def test_legacy_checkpoint_keeps_label_spellings_apart(tmp_path):
    labels = ["Positive", "positive", "positive", "negative"] * 3
    path = tmp_path / "checkpoint"
    assert make_gnn_classifier().fit(TEXTS, labels).classes_.tolist() == ["negative", "positive"]
    make_gnn_classifier(keep_labels=True).fit(TEXTS, labels, checkpoint=path)
    with checkpoint.open_checkpoint(path, resume=True, is_writer=True) as stored:
        stored.identity = stored.previous_identity
        del stored.identity["legacy_preprocessing"]  # Version 0.2.0 did not write this key.
        stored.write(*stored.stored)
    for _ in range(2):  # The second run reads the checkpoint that the first one wrote.
        model = make_gnn_classifier().fit(TEXTS, labels, checkpoint=path, resume=True)
        assert model.classes_.tolist() == ["Positive", "negative", "positive"]
