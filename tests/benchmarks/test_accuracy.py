import gzip
import json
import re

import numpy as np
import pytest

from benchmarks import accuracy, encoder_accuracy, held_out, text_gcn
from benchmarks.corpora import Corpus, Split, read_corpus
from benchmarks.fast_text import FastText
from benchmarks.text_gcn import compute_positive_pmi
from benchmarks.variants import VARIANT_NAMES, make_variant, make_variant_parser
from pyg_textgnn.experiments.variants import make_variants
from pyg_textgnn.labels.registry import infer_target


@pytest.mark.slow
def test_report_includes_runs_from_all_calls(corpora, tmp_path, capsys, quick_comparisons):
    argv = [str(corpora), "--out", str(tmp_path)]
    accuracy.main([*argv, "--corpora", "binary", "tags", "--rows", "svm", "textgcn", "--seeds", "0"])
    accuracy.main([*argv, "--corpora", "binary", "--rows", "svm", "textgcn", "--seeds", "0", "1"])
    accuracy.main([*argv, "--corpora", "binary", "--rows", "default", "no-steps", "--seeds", "0"])
    assert len(list(tmp_path.glob("corpora/*/runs/*.npz"))) == 6
    capsys.readouterr()
    accuracy.main([*argv, "--report"])
    page = capsys.readouterr().out
    scores = re.findall(r"\| ([\d.]+)", page.split("###")[1])
    assert len(scores) == 5
    assert min(map(float, scores)) > 80
    assert "| corpus | no-steps | default | difference | 95% interval |" in page


def test_held_out_report_has_a_row_for_each_variant(corpora, tmp_path, read_recorded):
    variants = ['{"num_steps": 0}', '{"lr": 1e-9, "word_statistics": false, "batch_size": 32}']
    options = ["--corpus", "binary", "--documents", "60", "--seeds", "0", "--variants", *variants]
    held_out.main([str(corpora), "--out", str(tmp_path), *options])
    trained, untrained = read_recorded("held_out")
    assert trained["accuracy, %"] > 90 and trained["cross-entropy"] < untrained["cross-entropy"]
    assert (tmp_path / "held_out.md").read_text().count("| binary | 60 |") == 2


def test_vectors_are_chosen_by_script(corpora):
    args = make_variant_parser("").parse_args([".", "--chinese-vectors", "zh.txt"])
    assert make_variant("default+vectors", read_corpus(corpora, "titles"), args)["vectors"] == "zh.txt"
    assert make_variant("default+vectors", read_corpus(corpora, "binary"), args) is None


def test_all_variants_are_valid_and_use_span_features():
    record = {"text": "good food", "aspect": [5, 9], "arcs": []}
    corpus = Corpus(*[Split([record], np.zeros(1))] * 2)
    args = make_variant_parser("").parse_args([".", "--vectors", "owner/model", "--encoder", "owner/model"])
    configurations = {row: make_variant(row, corpus, args) for row in VARIANT_NAMES if row != "textgcn"}
    variants = {variant.name: variant for variant in make_variants(configurations, [], {})}
    assert list(variants["arcs+vectors"].settings["features"]) == ["mark:aspect"]
    assert len({variant.fingerprint for variant in variants.values()}) == len(configurations)


def test_semeval_f1_merges_directions_and_excludes_other():
    names = ["Cause(e1,e2)", "Cause(e2,e1)", "Other", "Part(e1,e2)"]
    true, predicted = np.array([[0, 0, 1, 2, 2, 3], [0, 1, 1, 0, 2, 3]])
    counts = infer_target(true).count_decisions(predicted, true)
    cause = 2 * 2 / (4 + 3)  # 2 true positives, 4 predictions and a support of 3.
    assert accuracy.compute_semeval_f1(names, counts, range(4)) == pytest.approx((cause + 1) / 2)


@pytest.mark.parametrize("name", ["binary", "tags"])
def test_fast_text_learns(corpora, name):
    pytest.importorskip("fasttext")
    corpus = read_corpus(corpora, name)
    assert np.mean(FastText().fit(*corpus.train).predict(corpus.test.texts) == corpus.test.y) > 0.8


def test_text_gcn_reports_both_graph_costs(corpora, capsys):
    text_gcn.main([str(corpora), "binary"])
    assert capsys.readouterr().out.count("| binary | one for") == 2


def test_pmi_links_words_that_share_windows():
    expected = np.log(2) * np.array([[0, 1, 0], [1, 0, 0], [0, 0, 0]])
    np.testing.assert_allclose(compute_positive_pmi([[0, 1, 0], [2], []], 3).toarray(), expected, rtol=1e-6)


@pytest.fixture
def relations(tmp_path):
    """A directory with one corpus in the format of SemEval-2010 Task 8."""
    (tmp_path / "relations").mkdir()
    labels = {"causes": "Cause(e1,e2)", "follows": "Cause(e2,e1)", "sees": "Other"}
    rows = [
        {
            "text": f"ab {verb} cd {'x' * i}",
            "e1": [0, 2],
            "e2": [4 + len(verb), 6 + len(verb)],
            "label": label,
        }
        for i in range(1, 9)
        for verb, label in labels.items()
    ]
    for split in ("train", "test"):
        content = "\n".join(map(json.dumps, rows)).encode()
        (tmp_path / "relations" / f"{split}.jsonl.gz").write_bytes(gzip.compress(content))
    return tmp_path


def test_relations_corpus_also_reports_the_official_f1(relations, capsys, quick_comparisons):
    options = ["--corpora", "relations", "--rows", "svm", "--seeds", "0"]
    accuracy.main([str(relations), "--out", str(relations / "results"), *options])
    assert "| relations, official F1 | 100.0 |" in capsys.readouterr().out


@pytest.mark.slow
def test_encoder_report_averages_seeds(relations, tiny_bert, capsys):
    options = [
        "--corpora",
        "relations",
        "--encoder",
        str(tiny_bert),
        "--variants",
        "no steps",
        "--seeds",
        "0",
        "1",
    ]
    encoder_accuracy.main([str(relations), "--out", str(relations / "results"), *options])
    assert "| no steps | 100.0 | 100.0 | 2 |" in capsys.readouterr().out
