import pytest
import torch

from pyg_textgnn.ops import backend


@pytest.fixture(autouse=True)
def reset_fallback(monkeypatch):
    monkeypatch.setattr(backend, "fallback_reason", None)


@pytest.fixture
def simulated_device(monkeypatch):
    """Dispatch CPU tensors like GPU tensors: no Numba kernels and no device-to-host reads."""
    monkeypatch.setattr(backend, "is_on_host", lambda tensor: False)


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.cuda)])
def triton_device(request, monkeypatch):
    """A device on which the Triton kernels run: a GPU, or the CPU through Triton's interpreter."""
    triton = pytest.importorskip("triton")
    if request.param == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    if not triton.knobs.runtime.interpret:
        pytest.skip("the kernels are compiled for the GPU")
    request.getfixturevalue("simulated_device")
    monkeypatch.setattr(backend, "is_triton_device", lambda tensor: True)
    return torch.device("cpu")
