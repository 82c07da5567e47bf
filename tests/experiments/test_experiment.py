import contextlib
import csv
import functools
import json
import random
import threading

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from pyg_textgnn import Edges, InputError, TextGNNClassifier, register_edge_type, register_node_feature
from pyg_textgnn.experiments import Metric, compare, variants
from pyg_textgnn.graph.edges import Window
from pyg_textgnn.settings import presets
from pyg_textgnn.visualization import plots

pytestmark = pytest.mark.usefixtures("quick_comparisons")

FAST_SETTINGS = {"epochs": 1, "hidden_channels": 8}
PIPELINE = make_pipeline(CountVectorizer(), SGDClassifier())


class FirstWordMemorizer(BaseEstimator):
    """Predicts "seen" for a text whose first word occurs in training."""

    def fit(self, texts, labels):
        self.words_ = {text.split()[0] for text in texts}
        return self

    def predict(self, texts):
        return ["seen" if text.split()[0] in self.words_ else "new" for text in texts]


@pytest.mark.slow
def test_scores_match_direct_fit_and_implied_settings_are_listed(make_documents, tmp_path):
    train, test = make_documents(60), make_documents(30, 1)
    models = {"default": {}, "sentences": TextGNNClassifier(edges=["sequential", "passage", "sentence"])}
    result = compare(
        *train,
        models,
        test_data=test,
        settings=FAST_SETTINGS,
        baselines=["svm", "han"],
        seeds=[3, 4],
        out=tmp_path,
    )
    classifier = TextGNNClassifier(**FAST_SETTINGS, random_state=4).fit(*train)
    assert result.predictions("default", 4).tolist() == classifier.predict(test[0]).tolist()
    graph = classifier.classes_[classifier.part_scores(test[0])["graph"].argmax(axis=1)]
    assert result.scores("default", "graph")[1] == np.mean(graph == test[1])
    with pytest.raises(InputError, match="no part 'lexical'"):
        result.scores("han", "lexical")

    results = json.loads((tmp_path / "comparison.json").read_text())
    assert [variant["name"] for variant in results["variants"]] == ["default", "sentences", "svm", "han"]
    assert results["differing_settings"]["num_steps"]["sentences"] != [classifier.settings_["num_steps"]]
    assert "epochs" not in results["differing_settings"]
    assert results["variants"][3]["settings"]["hidden_channels"] == 8
    assert sum(length_bin["documents"] for length_bin in results["variants"][0]["by_length"]) == 30
    with (tmp_path / "comparison.csv").open() as file:
        assert [float(row["mean"]) for row in csv.DictReader(file)] == [
            v["mean"] for v in results["variants"]
        ]


@pytest.mark.slow
def test_negation_edges_are_significant_and_empty_edges_are_not():
    rng = random.Random(0)

    def make_review(label):
        clauses = [
            f"{'indeed' if kind == label else 'not'} {' '.join(rng.choices('abcdef', k=3))} {kind}"
            for kind in rng.sample(["good", "bad"], 2)
        ]
        return " , ".join(clauses)

    def link_negation(document):
        return Edges.from_pairs([(document.tokens.index("not"), document.tokens.index("not") + 4)])

    def make_empty_edges(document):
        return Edges()

    labels = rng.choices(["good", "bad"], k=600)
    texts = list(map(make_review, labels))
    models = {
        name: {"edges": ["sequential", *extra_edges]}
        for name, extra_edges in [("a", []), ("b", [make_empty_edges]), ("c", [link_negation])]
    }
    settings = {
        "num_steps": 1,
        "lexical": False,
        "positions": False,
        "freeze_embeddings": False,
        "sweep": [],
        "hidden_channels": 32,
        "batch_size": 16,
        "epochs": 3,
    }
    result = compare(
        texts[:400], labels[:400], models, test_data=(texts[400:], labels[400:]), settings=settings, seeds=3
    )
    assert result.difference("b", "a").p_value > 0.05
    assert result.difference("c", "a").interval[0] > 0.2


def test_only_new_seeds_and_variants_are_trained(make_documents, trained_runs, tmp_path):
    def run_compare(models, **options):
        trained_runs.clear()
        return compare(*make_documents(40), models, test_data=make_documents(20, 1), out=tmp_path, **options)

    first = run_compare({"a": PIPELINE}, seeds=2)
    second = run_compare({"renamed": PIPELINE, "duplicate": PIPELINE}, seeds=3, baselines=["svm"])
    assert trained_runs == [("svm", 0), ("renamed", 2)]
    assert second.scores("renamed")[:2] == first.scores("a")
    assert second.difference("duplicate", "renamed").p_value == 1
    assert list(run_compare({"a": PIPELINE}, seeds=9, train=False).runs["a"]) == [0, 1, 2]
    assert trained_runs == []
    run_compare({"a": PIPELINE}, seeds=1, redo=True)
    assert trained_runs == [("a", 0)]


def test_any_data_change_triggers_training(make_documents, trained_runs, tmp_path):
    texts, labels = make_documents(40)
    arguments = {"texts": texts, "labels": labels, "test_data": make_documents(20, 1)}
    changes = [
        {},
        {"texts": [*texts[:-1], "another"]},
        {"texts": [{"text": text, "field": 1} for text in texts]},
        {"texts": [{"text": text, "field": 2} for text in texts]},
        {"labels": labels[::-1]},
        {"groups": np.arange(40) // 2},
        {"validation_data": make_documents(10, 2)},
        {"test_data": make_documents(20, 2)},
    ]
    for change in [*changes, {"labels": np.array(labels), "texts": pd.Series(texts)}]:
        compare(**arguments | change, baselines=["svm"], out=tmp_path)
    assert len(trained_runs) == len(changes)


def test_fingerprint_covers_settings_code_and_files(tmp_path, monkeypatch):
    vectors = tmp_path / "vectors.txt"
    vectors.write_text("apple 1 0\n")
    register_edge_type("custom")(lambda document: Edges())

    register_node_feature("custom")(lambda document: [1.0] * len(document))

    def compute_fingerprint(**overrides):
        return variants.make_variants(
            [{"vectors": vectors, "edges": ["custom"], "features": ["custom"]} | overrides], [], {}
        )[0].fingerprint

    fingerprints = [compute_fingerprint(), compute_fingerprint(lr=0.1)]
    assert compute_fingerprint(verbose=True, cache=tmp_path, vectors=str(vectors)) == fingerprints[0]
    for change in (
        lambda: vectors.write_text("apple 0 1\n"),
        lambda: register_edge_type("custom")(lambda document: Edges([0], [0])),
        lambda: register_node_feature("custom")(lambda document: [2.0] * len(document)),
        lambda: monkeypatch.setitem(presets.DEFAULT, "dropout", 0.123),
    ):
        change()
        fingerprints.append(compute_fingerprint())
    assert len(set(fingerprints)) == len(fingerprints)


def test_unhashable_code_is_never_reused(caplog):
    lock = threading.Lock()
    models = variants.make_variants([{"tokenizer": lambda text: [str(lock)]}] * 2, [], {})
    assert models[0].fingerprint != models[1].fingerprint
    assert "retrained on every call" in caplog.text


def test_concurrent_calls_train_each_run_once(make_documents, trained_runs, tmp_path):
    def run_compare():
        compare(*make_documents(40), [PIPELINE], test_data=make_documents(20, 1), seeds=3, out=tmp_path)

    thread = threading.Thread(target=run_compare)
    thread.start()
    run_compare()
    thread.join()
    assert sorted(seed for _, seed in trained_runs) == [0, 1, 2]


def test_folds_partition_data_and_keep_groups_and_near_duplicates():
    rng = random.Random(0)
    originals = [" ".join(f"w{rng.randrange(10**6)}" for _ in range(30)) for _ in range(20)]
    near_duplicates = [f"{text} again" for text in originals[:10]]
    group_members = [f"{text.split()[0]} and nothing else {i}" for i, text in enumerate(originals[10:])]
    groups = [*[None] * 10, *range(10), *[None] * 10, *range(10)]
    labels = ["seen", "new"] * 20
    result = compare(
        originals + near_duplicates + group_members,
        labels,
        {"m": FirstWordMemorizer()},
        folds=4,
        groups=groups,
        seeds=2,
    )
    fold_rows = [[run.rows.tolist() for run in runs] for runs in result.runs["m"].values()]
    assert sorted(np.concatenate(fold_rows[0])) == list(range(40))
    assert fold_rows[0] != fold_rows[1]
    assert set(result.predictions("m", 0)) == {"new"}


def test_test_group_counts_as_one_sample(make_documents):
    texts = [f"{'w1' if i < 40 else 'x'} {i}" for i in range(200)]
    models = {"a": make_pipeline(CountVectorizer(), SGDClassifier()), "b": FirstWordMemorizer()}

    def compute_interval_width(test_groups):
        options = {"test_data": (texts, ["seen"] * 200), "test_groups": test_groups, "seeds": 1}
        result = compare(["w1 a", "w1 b", "w1 x", "w1 x x"], ["seen", "new"] * 2, models, **options)
        assert "exclude training variance" in result.to_markdown()
        return np.ptp(result.difference("b", "a").interval)

    assert compute_interval_width(np.arange(200) // 20) > 3 * compute_interval_width(None)


@pytest.mark.parametrize("form", ["lists", "matrix", "frame"])
@pytest.mark.parametrize("metric", [None, "macro_f1"])
def test_multilabel_scores_match_scikit_learn(make_documents, form, metric):
    texts, _ = make_documents(40)
    matrix = np.array([[word in text for word in ("apple", "goal", "w1")] for text in texts], int)
    lists = [np.flatnonzero(row).astype(str).tolist() for row in matrix]
    labels = {"lists": lists, "matrix": matrix, "frame": pd.DataFrame(matrix, columns=list("abc"))}[form]
    result = compare(texts, labels, baselines=["svm"], folds=2, seeds=1, metric=metric)
    predicted = result.data.scorer._encode_labels(result.predictions("svm", 0))
    assert result.scores("svm") == [
        pytest.approx(f1_score(matrix, predicted, average=(metric or "micro")[:5]))
    ]
    assert result.scores("svm")[0] > 0.5


def test_custom_metric_with_test_only_class(make_documents):
    def compute_recall(counts, classes):
        return counts.found.sum() / counts.true[[classes.index("fruit"), classes.index("tool")]].sum()

    test = ["plum pear", "apple", "hammer", "saw"], ["fruit", "fruit", "tool", "tool"]
    result = compare(*make_documents(40), ["svm"], test_data=test, metric=Metric("recall", compute_recall))
    assert result.scores("svm") == [0.5]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_variant_names_are_escaped(make_documents, tmp_path, monkeypatch):
    monkeypatch.undo()  # This test draws the plot.
    name = "=[a](b)|<i>_50%_&$\\x{$ --y"
    result = compare(*make_documents(20), {name: "svm", "b": PIPELINE}, folds=2, seeds=1, out=tmp_path)
    assert r"=[a\](b)\|\<i>\_50%\_&\$\\x{\$ --y" in result.to_markdown()
    assert r"\_50\%\_\&\$\textbackslash{}x\{\$ -{}-y" in result.to_latex()
    assert f"\n'{name}," in (tmp_path / "comparison.csv").read_text()
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert plots.plot_comparison(result.to_dict()).axes[0].get_yticklabels()[0].get_text() == name


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"variants": []}, "nothing to compare"),
        ({"variants": [{"num_step": 1}]}, "does not accept num_step"),
        ({"variants": [{}, {"edges": ["absent"]}]}, "variant .*absent"),
        ({"variants": [{"random_state": 1}]}, "same seeds"),
        ({"variants": [3]}, "dict of settings"),
        ({"baselines": ["bert"]}, "svm, han"),
        ({"settings": {"num_steps": 2}}, "no variant accepts num_steps"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"folds": 50}, "for 50 folds"),
        ({"folds": 2, "test_data": (["a", "b"], ["fruit"] * 2)}, "not on both"),
        ({"test_data": (["a", "b"], ["fruit"])}, "2 texts but 1 labels"),
        ({"test_data": (["a", "b"], ["x", "y"])}, "same spelling"),
        ({"test_data": (["a", "b"], ["fruit"] * 2), "test_groups": [1, 1]}, "different groups"),
        ({"metric": "auc"}, "macro_f1"),
        ({"train": False}, "out"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(make_documents, trained_runs, options, cause):
    with pytest.raises(InputError, match=cause):
        compare(*make_documents(20), **{"variants": ["svm"]} | options)
    assert trained_runs == []


def test_explicit_label_smoothing_differs_from_preset_value(make_documents):
    texts, labels = make_documents(12)
    tags = [[label] for label in labels]
    smoothing = presets.DEFAULT["label_smoothing"]
    models = {"default": {}, "smoothed": {"label_smoothing": smoothing}}
    comparison = compare(texts, tags, models, test_data=(texts, tags), settings=FAST_SETTINGS, seeds=1)
    assert comparison.find_differing_settings() == {
        "label_smoothing": {"default": [0], "smoothed": [smoothing]}
    }


def test_subclass_with_custom_constructor_is_accepted(make_documents):
    class Narrow(TextGNNClassifier):
        def __init__(self, random_state=0):
            super().__init__(epochs=1, hidden_channels=4, random_state=random_state)

    data = make_documents(12)
    (run,) = compare(*data, {"narrow": Narrow()}, test_data=data, seeds=1).runs["narrow"][0]
    assert run.settings["hidden_channels"] == 4


def test_instances_with_equal_names_are_listed_as_differing(make_documents):
    data = make_documents(12)
    models = {f"size {size}": {"edges": [Window(size)], "tokenizer": str.split} for size in (2, 5)}
    comparison = compare(*data, models, test_data=data, settings=FAST_SETTINGS, seeds=1)
    assert list(comparison.find_differing_settings()) == ["edges"]
    with pytest.raises(InputError, match="no seed 1: choose from 0"):
        comparison.predictions("size 2", seed=1)


def test_nested_classifier_fingerprint_covers_code_and_files(tmp_path):
    search = GridSearchCV(TextGNNClassifier(vectors=tmp_path / "vectors.txt"), {"edges": [["custom"]]})

    def compute_fingerprint(target, vector):
        register_edge_type("custom")(lambda document: Edges([0], [target]))
        search.estimator.vectors.write_text(f"word {vector}")
        return variants.Variant("search", search, {}).fingerprint

    assert compute_fingerprint(1, 0.5) == compute_fingerprint(1, 0.5)
    assert len({compute_fingerprint(1, 0.5), compute_fingerprint(2, 0.5), compute_fingerprint(1, 0.7)}) == 3


def test_report_only_call_warns_about_omitted_variants(make_documents, tmp_path, caplog):
    data = make_documents(12)
    options = {"test_data": data, "seeds": 1, "out": tmp_path}
    compare(*data, {"old": PIPELINE}, **options)
    assert compare(*data, {"new": "svm", "old": PIPELINE}, train=False, **options).reference == "old"
    assert "omitted: 'new'" in caplog.text


class RandomGuesser(BaseEstimator):
    """Guesses from the start of a text, so near-duplicates get one answer and all salts are equally good."""

    def __init__(self, salt=0):
        self.salt = salt

    def fit(self, texts, labels):
        return self

    def predict(self, texts):
        return [random.Random(f"{self.salt}{text[:40]}").choice("ab") for text in texts]


@pytest.mark.slow
def test_near_duplicates_in_test_set_keep_false_positive_rate():
    rng = random.Random(0)
    originals = [" ".join(f"w{rng.randrange(10**6):x}" for _ in range(25)) for _ in range(60)]
    texts = [f"{text} ticket {rng.randrange(10**6)}" for text in originals for _ in range(5)]
    labels = np.repeat(rng.choices("ab", k=60), 5)
    models = {str(salt): RandomGuesser(salt) for salt in range(200)}
    result = compare(["x y", "y z"], ["a", "b"], models, test_data=(texts, labels), seeds=1)
    pairs = [rng.sample(list(models), 2) for _ in range(500)]
    assert 0.02 <= np.mean([result.difference(*pair).p_value < 0.05 for pair in pairs]) <= 0.08


class FileReader(BaseEstimator):
    """Predicts the label in a file, which no digest covers. `stop-SEED` beside it interrupts that seed."""

    def __init__(self, path, random_state=0):
        self.path, self.random_state = path, random_state

    def fit(self, texts, labels):
        if self.path.with_name(f"stop-{self.random_state}").exists():
            raise KeyboardInterrupt
        return self

    def predict(self, texts):
        return [self.path.read_text()] * len(texts)


@pytest.mark.parametrize("redo_seeds", [1, 3], ids=["fewer seeds", "interrupted"])
def test_partial_redo_leaves_no_stale_seed(make_documents, trained_runs, tmp_path, redo_seeds):
    model, data = FileReader(tmp_path / "label"), make_documents(10)
    run_compare = functools.partial(compare, *data, {"model": model}, test_data=data, out=tmp_path)
    model.path.write_text("fruit")
    run_compare(seeds=3)
    model.path.write_text("sport")
    (tmp_path / "stop-1").touch()
    with contextlib.suppress(KeyboardInterrupt):
        run_compare(seeds=redo_seeds, redo=True)
    (tmp_path / "stop-1").unlink()
    assert list(run_compare(seeds=3, train=False).runs["model"]) == [0]
    trained_runs.clear()
    result = run_compare(seeds=3)
    assert trained_runs == [("model", 1), ("model", 2)]
    assert [result.predictions("model", seed)[0] for seed in range(3)] == ["sport"] * 3


@pytest.mark.parametrize("size", [0, 100, -10])
def test_truncated_run_file_is_trained_again(make_documents, trained_runs, tmp_path, caplog, size):
    data = make_documents(10)
    run_compare = functools.partial(
        compare, *data, {"model": PIPELINE}, test_data=data, seeds=2, out=tmp_path
    )
    expected = run_compare().scores("model")
    path = next(tmp_path.glob("runs/*.npz"))
    path.write_bytes(path.read_bytes()[:size])
    assert run_compare().scores("model") == expected
    assert len(trained_runs) == 3
    assert f"{path} is unreadable" in caplog.text


def test_label_spellings_are_merged_unless_keep_labels(make_documents, trained_runs, tmp_path):
    texts, labels = make_documents(40)
    labels = [label.title() if row % 5 == 0 else label for row, label in enumerate(labels)]
    arguments = {"test_data": (texts, labels), "seeds": 1, "out": tmp_path}
    models = {"merged": "svm", "kept": {"model": "svm", "keep_labels": True}, "pipeline": PIPELINE}
    merged = compare(texts, labels, models, **arguments)
    assert set(merged.predictions("pipeline", 0)) == {"fruit", "sport"}
    assert merged.scores("merged") == [1]
    kept = compare(texts, labels, {"pipeline": PIPELINE}, settings={"keep_labels": True}, **arguments)
    assert set(kept.predictions("pipeline", 0)) == {"fruit", "sport", "Fruit", "Sport"}
    assert len(trained_runs) == 4


@pytest.mark.parametrize(
    ("has_pairs", "name", "value"),
    [
        (False, "hidden_channels", 64),
        (True, "edges", ["sequential"]),
        (True, "num_steps", 1),
        (True, "positions", True),
    ],
)
def test_explicit_value_differs_from_an_adapted_one(has_pairs, name, value, make_documents, monkeypatch):
    monkeypatch.setattr("pyg_textgnn.settings.presets.LARGE_CORPUS_TOKENS", 10)
    texts, labels = make_documents(12)
    records = [{"text": text, "text_pair": text[::-1]} for text in texts] if has_pairs else texts
    specs = {"adapted": {}, "explicit": {name: value}}
    settings = {"epochs": 1, "lexical": False}
    runs = compare(records, labels, specs, test_data=(records, labels), settings=settings, seeds=1).runs
    assert runs["adapted"][0][0].settings[name] != runs["explicit"][0][0].settings[name] == value
