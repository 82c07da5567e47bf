import json
import shlex
from pathlib import Path

import pytest

from pyg_textgnn.cli import main

COMMAND = "compare plain_train.csv --test plain_test.csv --out results"
PLUGIN = """
from pyg_textgnn import Edges, register_edge_type
register_edge_type("custom")(lambda document: Edges([0], [{}]))
"""


@pytest.fixture
def run_compare(capsys, quick_comparisons):
    def run_command(command, status=0):
        assert main(shlex.split(command)) == status
        return capsys.readouterr()

    return run_command


@pytest.mark.slow
def test_shared_and_per_variant_flags_and_plugin_edit(run_compare):
    Path("custom.py").write_text(PLUGIN.format(1))
    command = (
        f"{COMMAND} --epochs 1 --max-tokens 5 --no-lexical --seeds 1 --seed 7 --json --baselines svm,han "
        "--variant='' --variant='--name custom --plugin custom.py --edges custom --max-tokens 6'"
    )
    out, err = run_compare(command)
    variants = json.loads(out)["variants"]
    actual = [(v["name"], v["settings"]["max_tokens"], v["seeds"]) for v in variants]
    assert actual == [("default", 5, [7]), ("custom", 6, [7]), ("svm", 5, [7]), ("han", 5, [7])]
    for variant in variants:
        assert variant["difference"] == pytest.approx(variant["mean"] - variants[0]["mean"])
        assert variant["interval"][0] <= variant["difference"] <= variant["interval"][1]
        assert 0 < variant["p_value"] <= 1
    assert "run 4 of 4: han, seed 7" in err

    assert run_compare(command).out == out
    Path("custom.py").write_text(PLUGIN.format(2))
    assert "run 1 of 1: custom" in run_compare(command).err


def test_group_column_with_folds_and_ungrouped_test_set(run_compare):
    command = "compare train.csv --text-column story --label-column desk --group-column subject --out results"
    out, _ = run_compare(f"{command} --baselines svm --folds 2 --seeds 1 --metric macro_f1")
    assert "2 folds of 40 documents" in out
    assert "macro-F1" in out
    Path("held_out.csv").write_text("story,desk\nspy,007\nteam,体育\n", encoding="utf-8")
    assert "count as independent" in run_compare(f"{command} --baselines svm --test held_out.csv").err


def test_conflicting_plugin_registrations_are_rejected(run_compare):
    for number in (1, 2):
        Path(f"version{number}.py").write_text(PLUGIN.format(number))
    variants = [f"--variant='--plugin version{number}.py --edges custom'" for number in (1, 2)]
    assert "different names" in run_compare(" ".join([COMMAND, *variants]), 1).err


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("", 1, "nothing to compare"),
        ("--variant=--seed=1", 2, "outside --variant"),
        ("--variant=--text-column=a", 2, "outside --variant"),
        ("--variant=--resume", 2, "--resume"),
        ("--variant=--epochs=x", 2, "--epochs"),
        ("--variant='--epochs", 2, "quotation"),
        ("--variant=--epochs=0", 1, "--epochs"),
        ("--variant=--max-sentences=3", 1, "--max-sentences"),
        ("--variant= --max-sentences=3", 1, "no variant accepts --max-sentences"),
        ("--baselines svm --jobs 0", 1, "--jobs must"),
        ("--baselines bert", 1, "--baselines"),
        ("--baselines svm --folds 3", 1, "--test or on --folds"),
        ("--baselines svm --no-train", 1, "remove --no-train"),
    ],
)
def test_invalid_flags_are_rejected(run_failing_command, flags, status, cause):
    assert cause in run_failing_command(f"{COMMAND} {flags}", status)


LAYER_PLUGIN = """
import functools
from torch_geometric.nn import MessagePassing
from pyg_textgnn import Edges, register_edge_type

@functools.cache
def get_target():
    import sibling_module
    return sibling_module.TARGET

register_edge_type("custom")(lambda document: Edges([0], [get_target()]))

class Layer(MessagePassing):
    def __init__(self, in_channels, out_channels):
        super().__init__()

    def forward(self, x, edge_index):
        return x + self.propagate(edge_index, x=x)
"""


@pytest.mark.slow
def test_jobs_receive_plugins_and_match_sequential_runs(run_compare):
    Path("code").mkdir()
    Path("code/layer.py").write_text(LAYER_PLUGIN)
    Path("code/sibling_module.py").write_text("TARGET = 2")
    command = (
        f"{COMMAND} --epochs 1 --seeds 2 --json --plugin code/layer.py "
        "--variant='--edges custom --conv code/layer.py:Layer'"
    )
    parallel, sequential = (
        json.loads(run_compare(f"{command} {flags}").out)["variants"][0] for flags in ("--jobs 2", "--redo")
    )
    assert parallel["seconds"] is None is not sequential["seconds"]
    assert parallel["parts"] == sequential["parts"]
    assert parallel["calibration_error"] == pytest.approx(sequential["calibration_error"], abs=1e-3)
