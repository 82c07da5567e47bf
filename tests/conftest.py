import gc
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

# Without a GPU, kernels run in Triton's interpreter, which must be selected before Triton is imported.
if shutil.which("nvidia-smi") is None:
    os.environ.setdefault("TRITON_INTERPRET", "1")

# At the default threshold, full collections of the imported libraries' objects are frequent and take seconds.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail a CUDA test that fell back to torch operators, whose results would hide a broken kernel."""
    if not item.get_closest_marker("cuda"):
        return (yield)
    from pyg_textgnn.ops import backend

    backend.fallback_reason = None
    result = yield
    assert backend.fallback_reason is None
    return result


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYG_TEXTGNN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """The directory of a randomly initialized encoder."""
    from tests.pretrained.tiny_models import tiny_model

    return tiny_model(tmp_path_factory.mktemp("tiny_bert"))


@pytest.fixture
def quick_comparisons(monkeypatch):
    """Disable the plot of `compare`, and its slow garbage collection."""
    monkeypatch.setattr("pyg_textgnn.experiments.cost._measure_retained_bytes", lambda process: 0)
    monkeypatch.setattr("pyg_textgnn.visualization.plots.plot_comparison", lambda results: None)
    monkeypatch.setattr("pyg_textgnn.visualization.plots.save_figure", lambda figure, path: None)
