"""The background fit of the linear model, and the cost of one `fit`."""

import threading
import time

import pytest
import torch
from numpy.testing import assert_array_equal

from pyg_textgnn import TextToGraph
from pyg_textgnn.estimators import fitting
from tests.estimators.tasks import CLASSIFIER_FACTORIES, make_task

TEXTS, LABELS = make_task(60)
TIMEOUT_SECONDS = 120


def force_background_fit(monkeypatch, before_fit):
    start_fit, fit_linear_model = fitting.start_linear_fit, fitting.fit_linear_part

    def fit_with_hook(data):
        before_fit()
        return fit_linear_model(data)

    monkeypatch.setattr(fitting, "start_linear_fit", lambda data, _: start_fit(data, torch.device("cuda")))
    monkeypatch.setattr(fitting, "fit_linear_part", fit_with_hook)


def test_background_fit_overlaps_training_and_gives_the_same_model(monkeypatch):
    expected = CLASSIFIER_FACTORIES["default"](epochs=2).fit(TEXTS, LABELS)
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    force_background_fit(monkeypatch, barrier.wait)
    model = CLASSIFIER_FACTORIES["default"](epochs=2)
    model.fit(TEXTS, LABELS, on_epoch=lambda entry: entry["epoch"] == 1 and barrier.wait())
    assert_array_equal(model.predict_proba(TEXTS), expected.predict_proba(TEXTS))


def test_background_error_propagates(monkeypatch):
    def raise_error():
        raise MemoryError("linear model")

    force_background_fit(monkeypatch, raise_error)
    model = CLASSIFIER_FACTORIES["default"]()
    with pytest.raises(MemoryError, match="linear model"):
        model.fit(TEXTS, LABELS)
    assert not hasattr(model, "classes_")


def test_keyboard_interrupt_does_not_wait_for_the_background_fit(monkeypatch):
    def raise_interrupt(entry):
        raise KeyboardInterrupt

    released = threading.Event()
    force_background_fit(monkeypatch, lambda: released.wait(TIMEOUT_SECONDS))
    with pytest.raises(KeyboardInterrupt):
        CLASSIFIER_FACTORIES["default"]().fit(TEXTS, LABELS, on_epoch=raise_interrupt)
    (thread,) = (thread for thread in threading.enumerate() if "linear fit" in thread.name)
    assert thread.daemon
    released.set()
    thread.join()


def test_fit_constructs_text_to_graph_once(monkeypatch):
    instances, initialize = [], TextToGraph.__init__

    def record_instance(self, *args, **kwargs):
        instances.append(self)
        initialize(self, *args, **kwargs)

    monkeypatch.setattr(TextToGraph, "__init__", record_instance)
    assert [CLASSIFIER_FACTORIES["default"]().fit(TEXTS, LABELS).to_graph_] == instances


def test_cpu_training_starts_after_the_background_fit(monkeypatch):
    events, fit_linear_model = [], fitting.fit_linear_part

    def fit_slowly(data):
        time.sleep(0.3)
        events.append(threading.current_thread().name)
        return fit_linear_model(data)

    monkeypatch.setattr(fitting, "fit_linear_part", fit_slowly)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    CLASSIFIER_FACTORIES["default"]().fit(TEXTS, LABELS, on_epoch=lambda entry: events.append("epoch"))
    assert events == ["pyg_textgnn linear fit", "epoch"]
