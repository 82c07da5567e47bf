import pytest
import torch

from benchmarks.step_cost import measure_peak_bytes
from pyg_textgnn.nn import TextGNN
from pyg_textgnn.nn.memory import estimate_training_bytes
from pyg_textgnn.ops.cpu import tiles
from tests.nn.graphs import NUM_WORDS, make_graph

SWEEP_OPTIONS = {
    "hidden_channels": 64,
    "num_steps": 1,
    "sweep": [0],
    "positions": True,
    "readout": "sharp_attention",
}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, SWEEP_OPTIONS], ids=["passage", "swept"])
def test_memory_estimate_approximates_measured_peak(options, monkeypatch):
    # Force the recomputation and tiling that a million-token document gets.
    monkeypatch.setattr(tiles, "MAX_SAVED_VALUES", 0)
    monkeypatch.setattr(tiles, "TILE_VALUES", 2**15)
    network, data = TextGNN(NUM_WORDS, 3, **options), make_graph(20_000)
    network(make_graph(300)).sum().backward()
    peak = measure_peak_bytes(lambda: network(data).sum().backward(), torch.device("cpu"))
    assert 0.7 < estimate_training_bytes(network, data.num_nodes, data.num_edges) / peak < 1.4
    assert peak < (2500 if options == {} else 2000) * data.num_nodes
