import pytest
import torch

from pyg_textgnn.cli.threads import reserve_cpu_core


@pytest.mark.parametrize(
    ("processors", "chosen", "used"), [(1, False, 1), (2, False, 1), (8, False, 2), (2, True, 2)]
)
def test_core_is_reserved_unless_thread_count_is_set(processors, chosen, used, monkeypatch, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(2)
    monkeypatch.setattr("joblib.cpu_count", lambda: processors)
    monkeypatch.setenv("OMP_NUM_THREADS", "2") if chosen else monkeypatch.delenv("OMP_NUM_THREADS", False)
    with reserve_cpu_core():
        assert torch.get_num_threads() == used
    assert torch.get_num_threads() == 2
