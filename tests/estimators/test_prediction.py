"""Non-finite outputs, chunking, and the code that prediction loads."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from pyg_textgnn import Edges, EdgeType, InputError
from pyg_textgnn.estimators import base
from tests.estimators.tasks import CLASSIFIER_FACTORIES, make_gnn_classifier, make_task

TEXTS, LABELS = make_task()
LIST_MODULES_SCRIPT = """
import json, sys
from pyg_textgnn.estimators import TextClassifier

model = TextClassifier.load(sys.argv[1], device="cpu")
model.predict(["The soup."])
executed = set()
sys.setprofile(lambda frame, event, argument: executed.add(frame.f_globals.get("__name__", "")))
model.predict(["The bread."])
sys.setprofile(None)
print(json.dumps([list(sys.modules), list(executed)]))
"""


class AmplifyingChain(EdgeType):
    weighted = True

    def __call__(self, document):
        count = len(document)
        return Edges(range(count - 1), range(1, count), [4.0] * (count - 1), both_ways=True)


def test_overflow_error_names_the_row_and_the_edge_type(monkeypatch):
    model = make_gnn_classifier(edges=[AmplifyingChain], sweep=["amplifying_chain"]).fit(TEXTS, LABELS)
    monkeypatch.setattr(base, "PREDICTION_CHUNK_SIZE", 250)  # Rows are counted across chunks.
    texts = ["soup", "goal", "chip", "the soup was good " * 200]
    for method in (model.predict, model.predict_proba, model.part_scores, model.embed, model.explain):
        with pytest.raises(InputError, match=r"row 3 .* 800 tokens.*'amplifying_chain'.*sweep"):
            method(texts)
    with pytest.raises(InputError, match="row 3"):
        model.fit(TEXTS, LABELS, validation_data=(texts, LABELS[:4]))
    assert len(model.set_params(sweep=[]).fit(TEXTS, LABELS).predict(texts)) == 4


def test_non_finite_weights_are_named_as_the_cause(make_classifier):
    model = make_classifier().fit(TEXTS, LABELS)
    model.network_.classify.weight.data[0] = torch.nan
    with pytest.raises(InputError, match=r"row 0 .*weights are not finite"):
        model.predict(["soup"])


def test_accelerator_uses_larger_chunks(fitted, monkeypatch):
    monkeypatch.setattr(base, "PREDICTION_CHUNK_SIZE", 1)
    assert len(list(fitted._iter_tokenized_chunks(TEXTS))) == len(TEXTS)
    monkeypatch.setattr(base, "choose_device", lambda name: torch.device("cuda"))
    assert len(list(fitted._iter_tokenized_chunks(TEXTS))) == 1


@pytest.fixture
def chunk_threads(monkeypatch):
    """Make small inputs run on three threads. The result is the set of threads that tokenized a chunk."""
    threads, tokenize_rows = set(), base.TextEstimator._tokenize_rows

    def record_thread(*args):
        threads.add(threading.get_ident())
        return tokenize_rows(*args)

    monkeypatch.setattr(base.TextEstimator, "_tokenize_rows", record_thread)
    monkeypatch.setattr(base, "MIN_THREAD_CHARACTERS", 1)
    monkeypatch.setattr(base, "PREDICTION_CHUNK_SIZE", 2000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    return threads


def test_threaded_chunks_match_one_pass(request):
    model = make_gnn_classifier(edges=["sequential", "sentence"]).fit(TEXTS, LABELS)
    texts = TEXTS * 20
    expected = model.predict_proba(texts), model.embed(texts)
    threads = request.getfixturevalue("chunk_threads")
    torch.testing.assert_close((model.predict_proba(texts), model.embed(texts)), expected, atol=1e-5, rtol=0)
    assert len(threads) > 1
    model.network_.classify.weight.data[0] = torch.nan
    with pytest.raises(InputError, match="row 0 "):
        model.predict(texts)


@pytest.mark.parametrize("options", [{"features": ["mark:field"]}, {"edges": ["sequential", "spans:arcs"]}])
def test_invalid_field_is_reported_with_its_row_across_chunks(options, request):
    records = [{"text": text, "field": [[0, 1]], "arcs": [[[0, 1], [5, 6]]]} for text in TEXTS]
    model = make_gnn_classifier(**options).fit(records, LABELS)
    records = records * 10
    records[150] = records[150] | {"field": [[5, 2]], "arcs": [[[5, 2], [0, 1]]]}
    request.getfixturevalue("chunk_threads")
    with pytest.raises(InputError, match="row 150 "):
        model.predict(records)


@pytest.mark.parametrize("code", ["hook", "tokenizer", "edges"])
def test_custom_code_runs_on_the_calling_thread(code, chunk_threads):
    options = {"hook": {}, "tokenizer": {"tokenizer": str.split}, "edges": {"edges": [AmplifyingChain]}}
    model = make_gnn_classifier(**options[code]).fit(TEXTS, LABELS)
    if code == "hook":
        model.network_.readout.register_forward_hook(lambda *args: None)
    model.predict(TEXTS * 20)
    assert chunk_threads == {threading.get_ident()}


@pytest.mark.slow
def test_prediction_imports_no_training_code_and_executes_few_modules(tmp_path):
    CLASSIFIER_FACTORIES["default"]().fit(TEXTS, LABELS).save(tmp_path)
    command = [sys.executable, "-c", LIST_MODULES_SCRIPT, tmp_path]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=300)
    imported, executed = json.loads(output)
    assert [name for name in imported if name.startswith("pyg_textgnn.training")] == []
    prefixes = ("pyg_textgnn.estimators", "pyg_textgnn.settings", "pyg_textgnn.storage")
    assert 0 < sum(name.startswith(prefixes) for name in executed) <= 4, executed
    assert sum(name.startswith("pyg_textgnn.") for name in executed) <= 35, executed
