import pytest
import torch

from pyg_textgnn.utils import device as devices
from pyg_textgnn.utils import distributed


@pytest.mark.parametrize("native", [False, True])
def test_auto_precision_is_bf16_only_for_training_with_native_support(native, monkeypatch):
    monkeypatch.setattr(devices, "has_native_bf16", lambda device: native)
    bf16_cases = {
        (precision, training)
        for precision in ("auto", "fp32", "bf16")
        for training in (False, True)
        if devices.choose_dtype(precision, torch.device("cpu"), training) == torch.bfloat16
    }
    assert bf16_cases == {("bf16", False), ("bf16", True), *[("auto", True)] * native}


def test_auto_device_follows_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.choose_device("auto") == torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert devices.choose_device("auto") == torch.device("cuda:1")
    assert devices.choose_device("cuda:0") == torch.device("cuda:0")


@pytest.mark.parametrize(("local_rank", "current", "expected"), [(None, 2, 2), ("1", 2, 2), ("1", 0, 1)])
def test_cuda_resolves_to_current_device(local_rank, current, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert devices.choose_device("cuda") == torch.device("cuda", expected)


@pytest.mark.parametrize("is_initialized", [False, True])
def test_any_local_rank_gets_the_only_visible_gpu(is_initialized, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_initialized)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert devices.choose_device("cuda") == torch.device("cuda:0")


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_other_accelerators_are_accepted_if_present(kind, monkeypatch):
    monkeypatch.setattr(getattr(torch, kind), "device_count", lambda: 0)
    with pytest.raises(ValueError, match=f"{kind}:0, but torch sees 0 GPUs"):
        devices.choose_device(kind)
    monkeypatch.setattr(getattr(torch, kind), "device_count", lambda: 1)
    monkeypatch.setattr(torch.xpu, "current_device", lambda: 0)
    assert devices.choose_device(kind) == torch.device(kind, 0)
    assert devices.choose_dtype("auto", torch.device(kind), training=True) == torch.float32


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_process_group_falls_back_to_gloo_without_nccl(has_nccl, backend, monkeypatch):
    initialized_backends = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(distributed, "choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(distributed.dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(distributed.dist, "init_process_group", initialized_backends.append)
    monkeypatch.setattr(distributed.dist, "destroy_process_group", lambda: None)
    with distributed.join_process_group("cuda:0"):
        assert initialized_backends == [backend]
