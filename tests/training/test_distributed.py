import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pyg_textgnn.utils import distributed
from tests.estimators.tasks import CLASSIFIER_FACTORIES
from tests.training.gradients import compute_step_gradients


def test_shards_are_balanced_by_node_count(monkeypatch):
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    shards = []
    for rank in range(2):
        monkeypatch.setattr(distributed, "get_rank", lambda rank=rank: rank)
        shards.append(
            distributed.get_local_shard(np.array([4, 3, 2, 1]), np.array([0, 10, 100, 50, 40])).tolist()
        )
    assert shards == [[2], [4, 3, 1]]


@pytest.mark.slow
def test_two_ranks_match_single_process_gradients(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1]), "WORLD_SIZE": "2"}
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | group | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command, root = [sys.executable, "-m", "tests.training.gradients", tmp_path], Path(__file__).parents[2]
    processes = [subprocess.Popen(command, cwd=root, env=environment | {"RANK": rank}) for rank in "01"]
    try:
        expected = {
            name: tensor
            for kind in CLASSIFIER_FACTORIES
            for name, tensor in compute_step_gradients(kind).items()
        }
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    first, second = (load_file(tmp_path / f"results-{rank}") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close({name: first[name] for name in expected}, expected, rtol=1e-4, atol=1e-6)
    assert len(expected["passage gradients"]) == 3
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint-0", "model-0", "results-0", "results-1"}
