import csv
import json
import random
import shutil
import sys
from typing import NamedTuple

import pytest

from pyg_textgnn.cli import main
from pyg_textgnn.graph.edge_type import EDGE_TYPES

WORDS = {"007": ["spy", "agent", "secret"], "体育": ["goal", "match", "team"]}


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def write_table(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """A directory with train.csv, test.csv and a model. The column names require explicit options."""
    directory, rng = tmp_path_factory.mktemp("trained"), random.Random(0)
    for name, size, length in (("train.csv", 40, 8), ("test.csv", 6, 9)):
        rows = [
            [f"{name[:2]}{i}", " ".join(rng.choices(WORDS[label], k=length)), label]
            for i, label in enumerate(list(WORDS) * (size // 2))
        ]
        write_table(directory / name, [["subject", "story", "desk"], *rows])
    columns = ["--text-column", "story", "--label-column", "desk"]
    assert (
        main(
            ["train", str(directory / "train.csv"), "--out", str(directory / "model"), "--epochs=2", *columns]
        )
        == 0
    )
    for name in ("train", "test"):
        rows = list(csv.reader((directory / f"{name}.csv").read_text("utf-8").splitlines()))
        write_table(directory / f"plain_{name}.csv", [["text", "label"], *(row[1:] for row in rows[1:])])
    return directory


@pytest.fixture(autouse=True)
def working_directory(model_directory, tmp_path, monkeypatch):
    """Run each test in a copy of the model directory, and unregister its plugins afterwards."""
    shutil.copytree(model_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    registered = dict(EDGE_TYPES)
    yield
    EDGE_TYPES.clear()
    EDGE_TYPES.update(registered)


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        capsys.readouterr()
        result = Result(main(command.split()), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def run_failing_command(run, tmp_path):
    """Run a command that must fail with one line, no result and no change to any file."""

    def snapshot_files():
        paths = (path for path in tmp_path.rglob("*") if "__pycache__" not in path.parts)
        paths = (path for path in paths if path.suffix != ".lock")  # A killed run leaves its lock file.
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def run_failing_command(command, status=1):
        before, result = snapshot_files(), run(command, status)
        assert (result.out, result.err.count("\n"), snapshot_files()) == ("", 1, before), result.err
        return result.err

    return run_failing_command
