from pathlib import Path

from pyg_textgnn.estimators import TextClassifier


def test_explain_warns_of_row_limit(run):
    Path("new.txt").write_text("spy aardvark\ngoal zebra\n")
    assert "--limit" in run("explain model new.txt --out page.html --limit 1").err
    page = Path("page.html").read_text("utf-8")
    assert "aardvark" in page and "zebra" not in page
    assert "--limit" not in run("explain model new.txt --out page.html --limit 2").err
    assert "zebra" in Path("page.html").read_text("utf-8")


def test_explain_takes_a_label(run_failing_command):
    assert "no label 'nope'" in run_failing_command("explain model test.csv --out page.html --label nope")


def test_explain_does_not_overwrite_input(run_failing_command):
    assert ".html" in run_failing_command("explain model test.csv --out test.csv")


def test_trace(run):
    Path("new.txt").write_text("spy agent\n")
    assert run("trace model new.txt").out == TextClassifier.load("model").trace(["spy agent"]) + "\n"
