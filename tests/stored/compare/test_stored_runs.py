"""The runs that version 0.2.0 stored are found by the same call, and give the same report."""

import json
import shutil
import sys

import numpy as np
import pytest

from pyg_textgnn.experiments import compare
from pyg_textgnn.experiments.variants import make_variants
from pyg_textgnn.settings import presets
from tests.experiments.conftest import trained_runs  # noqa: F401
from tests.stored.compare.calls import CALLS, DIRECTORY, INPUTS, NUMPY_VERSION

pytestmark = pytest.mark.usefixtures("quick_comparisons")


@pytest.fixture
def resume(tmp_path, monkeypatch, trained_runs):  # noqa: F811
    """Repeat a call on a copy of its output directory. Return the result and the trained runs."""
    monkeypatch.chdir(DIRECTORY)
    monkeypatch.setattr(np, "__version__", NUMPY_VERSION)

    def resume_call(name, **changes):
        shutil.copytree(DIRECTORY / name, tmp_path / name)
        return compare(**CALLS[name] | changes, out=tmp_path / name), trained_runs

    return resume_call


def assert_same_report(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same_report(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same_report(*pair)
    else:
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("name", ["test_set", "folds"])
def test_stored_runs_give_the_stored_report(resume, name, train):
    result, trained = resume(name, train=train)
    assert trained == []
    assert_same_report(result.to_dict(), json.loads((DIRECTORY / name / "comparison.json").read_text()))


@pytest.mark.skipif(sys.version_info[:2] not in [(3, 13), (3, 15)], reason="the key depends on the bytecode")
def test_stored_runs_of_custom_code_are_found(resume):
    assert list(resume("custom_code", train=False)[0].runs) == ["custom"]


def test_encoder_layers_selects_other_runs(resume):
    unset = {"encoder": INPUTS / "encoder"}
    variants = {"unset": unset, "set": unset | {"encoder_layers": 1}}
    assert list(resume("test_set", variants=variants, baselines=[], train=False)[0].runs) == ["unset"]


def test_encoder_revision_changes_fingerprint():
    specs = [{"encoder": "owner/model", "encoder_revision": revision} for revision in (None, "v1", "v2")]
    assert len({variant.fingerprint for variant in make_variants(specs, [], {})}) == 3


def test_preset_value_of_setting_added_later_keeps_stored_runs(resume, monkeypatch):
    monkeypatch.setitem(presets.DEFAULT, "encoder_layers", 1)
    assert "encoder" in resume("test_set", train=False)[0].runs


def test_added_seed_is_the_only_one_trained(resume):
    _, trained = resume("test_set", variants={"default": {}}, baselines=["svm"], seeds=3)
    assert trained == [("default", 2)]


def test_added_variant_is_not_paired_with_runs_of_another_release(resume):
    _, trained = resume("test_set", variants={"default": {}, "new": {"lr": 0.01}}, baselines=["svm"], seeds=1)
    assert trained == [("default", 0), ("new", 0)]


@pytest.mark.parametrize("redo", [False, True])
def test_run_with_a_setting_that_is_now_adapted_is_found(redo, resume, monkeypatch):
    monkeypatch.setitem(presets.DEFAULT, "hidden_channels", CALLS["test_set"]["settings"]["hidden_channels"])
    _, trained = resume("test_set", variants={"default": {}}, baselines=[], seeds=1, redo=redo)
    assert trained == [("default", 0)] * redo
