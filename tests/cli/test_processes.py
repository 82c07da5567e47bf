"""Behaviour that requires a separate process."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pyg_textgnn.estimators import TextClassifier

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and interface names")

TRAIN = "train plain_train.csv --epochs 3 --precision fp32"
SIGKILL_PLUGIN = """
import os, signal
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = iter(range(27, -1, -1))
register_optimizer_step_post_hook(lambda *_: next(steps) or os.kill(os.getpid(), signal.SIGKILL))
"""


def run_python(arguments, env=(), **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    env = os.environ | dict(env)
    return subprocess.run(
        [sys.executable, *arguments.split()], env=env, encoding="utf-8", timeout=600, **streams
    )


def load_weights(directory):
    return TextClassifier.load(directory).network_.state_dict()


def test_help_imports_nothing_heavy():
    result = run_python("-X importtime -m pyg_textgnn train --help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--epochs" in result.stdout and "click" in imported
    assert imported.isdisjoint({"torch", "numpy", "sklearn", "matplotlib", "pyarrow", "nltk"})


@pytest.mark.slow
def test_exit_flushes_a_file_that_a_plugin_left_open():
    Path("logger.py").write_text("log = open('plugin.log', 'w')\nlog.write('imported')\n")
    result = run_python("-m pyg_textgnn draw plain_train.csv --out graph.svg --plugin logger.py")
    assert result.returncode == 0, result.stderr
    assert Path("plugin.log").read_text() == "imported"


@pytest.mark.slow
def test_resume_after_sigkill_matches_uninterrupted_run(run, run_failing_command):
    Path("killer.py").write_text(SIGKILL_PLUGIN)
    assert (
        run_python(f"-m pyg_textgnn {TRAIN} --out interrupted --plugin killer.py").returncode
        == -signal.SIGKILL
    )
    assert "the lr changed" in run_failing_command(f"{TRAIN} --out interrupted --resume --lr 0.1 --quiet")
    Path("other.csv").write_text("text,label\nunlike any training text,007\n")
    assert "the data changed" in run_failing_command(
        f"{TRAIN} --out interrupted --resume --val other.csv --quiet"
    )
    messages = run(f"{TRAIN} --out interrupted --resume").err
    assert "epoch 1:" not in messages and "epoch 3:" in messages
    run(f"{TRAIN} --out uninterrupted")
    torch.testing.assert_close(load_weights("interrupted"), load_weights("uninterrupted"), rtol=0, atol=0)
    assert not Path("interrupted.checkpoint").exists()


@pytest.mark.slow
def test_output_is_utf8_and_stderr_is_empty():
    locale = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0"}
    result = run_python("-m pyg_textgnn predict model -", locale, input="goal café team\n")
    assert (json.loads(result.stdout)["label"], result.stderr) == ("体育", "")


@pytest.mark.slow
def test_broken_pipe_exits_quietly():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    result = run_python("-m pyg_textgnn predict model test.csv", stdout=write_fd)
    os.close(write_fd)
    assert result.returncode == 141
    assert result.stderr == "Error: the program that reads the output closed it before the end\n"


@pytest.mark.slow
def test_distributed_training_logs_on_rank_zero():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    result = run_python(
        f"{torchrun} -m pyg_textgnn {TRAIN} --out shared --test plain_test.csv --device cpu",
        {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout == "test accuracy 100.00%, macro-F1 100.00% (6 documents)\n"
    assert result.stderr.count("epoch 1:") == 1 and "Warning" not in result.stderr, result.stderr
    assert TextClassifier.load("shared").predict(["goal team"]).tolist() == ["体育"]
    assert not Path("shared.checkpoint").exists()
