from argparse import Namespace

import pytest
import torch

from benchmarks import end_to_end, epoch


@pytest.mark.slow
def test_only_passage_has_a_stock_baseline(tmp_path, read_recorded):
    options = ["--device=cpu", "--cases=4x16", "--steps=2", "--workers=0", "--no-compile"]
    epoch.main([*options, "--out", str(tmp_path)])
    passage, default = read_recorded("epoch_cpu")
    assert "stock-0" in passage and "stock-0" not in default and "loader-0" in default


@pytest.mark.cuda
def test_all_loops_run_on_a_gpu():
    options = {"directory": None, "steps": 2, "workers": [0], "no_compile": True, "precision": "auto"}
    record = epoch.measure_case(Namespace(device=torch.device("cuda", 0), **options), "passage", "4x16")
    assert record.keys() == {"fit", "loader-0", "stock-0"}


def test_speedup_is_relative_to_fastest_baseline():
    times = {"fit": 2.0, "loader-4": 4.0, "stock-0": 9.0, "compiled-4": 6.0}
    record = {"network": "passage", "case": "mr"} | {name: {"milliseconds": ms} for name, ms in times.items()}
    assert epoch.format_row(record)[2:] == ["2.00", "4.00", "6.00", "3.0", "1.5", "", ""]


@pytest.mark.slow
def test_end_to_end_records_two_runs(corpora, tmp_path, read_recorded):
    end_to_end.main([str(corpora), "--corpus=binary", "--device=cpu", "--out", str(tmp_path)])
    first, second = read_recorded("end_to_end")
    assert first["accuracy"] == second["accuracy"] > 50
