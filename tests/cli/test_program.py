import errno
import signal

import pytest
import torch

from pyg_textgnn.estimators import TextClassifier
from pyg_textgnn.utils.errors import import_extra


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("fly", "fly"),
        ("train train.csv", "--out"),
        ("train train.csv --out m --epocs 2", "--epochs"),
        ("train train.csv --out m --epochs two", "'two'"),
        ("train train.csv --out m --model cnn", "'han'"),
        ("train train.csv --out m --class-weight heavy", "NAME=NUMBER"),
        ("predict model test.csv --top-k 0", "--top-k"),
    ],
)
def test_usage_error_is_one_line(run_failing_command, command, words):
    assert words in run_failing_command(command, status=2)


def raise_error(error):
    raise error


def raise_wrapped_interrupt():
    raise SystemError("returned a result with an exception set") from KeyboardInterrupt()


@pytest.mark.parametrize(
    ("fail", "status", "words"),
    [
        (lambda: raise_error(KeyboardInterrupt()), 130, "interrupted"),
        (raise_wrapped_interrupt, 130, "interrupted"),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, "stopped by SIGTERM"),
        (
            lambda: raise_error(PermissionError(errno.EACCES, "Permission denied", "a\nb")),
            1,
            "a b: Permission denied",
        ),
        (lambda: raise_error(MemoryError()), 1, "out of memory"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), 1, "out of memory"),
        (lambda: import_extra("absent", "more", "This"), 1, "[more]"),
    ],
)
def test_runtime_error_is_one_line(run_failing_command, monkeypatch, fail, status, words):
    monkeypatch.setattr(TextClassifier, "fit", lambda *_, **__: fail())
    assert words in run_failing_command("train plain_train.csv --out model", status)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_help(run):
    assert "predict" in run("").out
    for command in ("train", "predict", "evaluate", "explain", "trace"):
        assert "--plugin" in run(f"{command} --help").out
