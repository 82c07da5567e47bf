import subprocess

import pytest

from benchmarks import scale
from benchmarks.corpora import generate_split
from benchmarks.processes import run_python
from pyg_textgnn.cli.program import main
from pyg_textgnn.text import Tokenizer


@pytest.mark.slow
def test_jobs_use_requested_sizes(tmp_path, read_recorded, monkeypatch):
    def run_cli_in_process(*arguments):
        assert main(list(map(str, arguments))) == 0
        return {"seconds": 1, "peak_mb": 1}

    monkeypatch.setattr(scale, "run_cli", run_cli_in_process)  # A new process would import torch again.
    sizes = ["--lengths", "50", "--long-documents", "6", "--long-tokens", "300", "--documents", "20"]
    scale.main(["--out", str(tmp_path), *sizes, "--predict-documents", "5"])
    assert [(record["job"], record["documents"], record["tokens"]) for record in read_recorded("scale")] == [
        ("classify", 1, 50),
        ("train-long", 6, 300),
        ("train-many", 20, 200),
        ("predict-many", 5, 200),
    ]


def test_a_generated_word_is_one_token():
    assert Tokenizer().encode(generate_split(2, 500).texts).lengths.tolist() == [500, 500]


def test_run_python_measures_memory_and_raises_on_failure():
    assert 100 < run_python("-c", "import time; buffer = b'x' * 10**8; time.sleep(0.5)")["peak_mb"] < 150
    with pytest.raises(subprocess.CalledProcessError):
        run_python("-c", "raise SystemExit(1)")
