import pytest
import torch

from benchmarks import sparse_vs_dense
from benchmarks.step_cost import MatmulFlopCounter, measure_peak_bytes
from pyg_textgnn.ops.cpu.tiles import LinearExpression, MatmulTerm, evaluate_expression


@pytest.fixture
def run_benchmark(corpora, tmp_path, read_recorded):
    def run_benchmark(*flags):
        common = [str(corpora), "--out", str(tmp_path), "--quick", "--batches", "1", "--precisions", "fp32"]
        sparse_vs_dense.main([*common, *flags])
        return read_recorded("sparse_vs_dense_cpu")

    return run_benchmark


@pytest.mark.slow
@pytest.mark.parametrize("network", ["passage", "default", "five-types"])
def test_baseline_outputs_match_text_gnn(run_benchmark, network):
    baselines = ["dense", "dense-sorted"] if network == "default" else ["stock", "dense", "dense-sorted"]
    (record,) = run_benchmark(
        "--networks", network, "--cases", "binary:12", "--documents", "0", "--implementations", *baselines
    )
    assert record["tokens"] == 32 * 12
    assert max(record[name]["error"] for name in baselines) < 1e-4


PLUGIN = """
import numpy as np
from pyg_textgnn.graph import Edges, register_edge_type

@register_edge_type(weighted=True)
def timed_pairs(document):
    first = np.arange(len(document.tokens) - 3)
    return Edges(first, first + 3, weight=1 / (1 + first))
"""


@pytest.mark.slow
def test_custom_edge_type_is_timed_against_baselines(run_benchmark, tmp_path):
    (tmp_path / "pairs.py").write_text(PLUGIN)
    edges = "sentence,passage,timed_pairs"
    (record,) = run_benchmark("--plugin", str(tmp_path / "pairs.py"), "--edges", edges, "--cases", "2x12")
    assert record["network"] == edges
    assert max(record[name]["error"] for name in ("stock", "dense")) < 1e-4
    assert 0 < record["ours"]["train_share"] < 1
    with pytest.raises(SystemExit):
        run_benchmark("--edges", "timed_pears")


@pytest.mark.slow
def test_dense_baseline_is_skipped_above_memory_limit(run_benchmark, tmp_path):
    step, end_to_end = run_benchmark(
        "--networks",
        "passage",
        "--cases",
        "2x8",
        "--memory-limit",
        "1e-6",
        "--documents",
        "20",
        "--rounds",
        "1",
    )
    assert step["dense"].startswith("out of memory")
    assert end_to_end["stock"].keys() == end_to_end["ours"].keys() == {"fit", "predict"}
    assert (tmp_path / "sparse_vs_dense_cpu.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("native", "expected"), [(True, ["fp32", "bf16"]), (False, ["fp32"])])
def test_emulated_bf16_is_timed_only_on_request(native, expected, monkeypatch):
    monkeypatch.setattr(sparse_vs_dense, "has_native_bf16", lambda _: native)
    assert sparse_vs_dense.parse_arguments([]).precisions == expected
    assert sparse_vs_dense.parse_arguments(["--precisions", "bf16"]).precisions == ["bf16"]


def test_peak_memory_counts_simultaneous_allocations():
    def allocate():
        buffer = torch.empty(1_000_000)
        for _ in range(3):
            torch.empty_like(buffer)

    assert measure_peak_bytes(allocate, torch.device("cpu")) == pytest.approx(8e6, rel=0.01)


def test_flop_counter_includes_torch_and_tiled_products():
    a, b = torch.ones(128, 3), torch.ones(3, 5, requires_grad=True)
    bias = torch.ones(5, requires_grad=True)
    flops = MatmulFlopCounter().count_flops(
        lambda: (
            evaluate_expression(LinearExpression([MatmulTerm(a, None, b)], bias)).sum().backward(),
            a @ b,
        )
    )
    assert flops == 3 * (2 * 128 * 3 * 5)
