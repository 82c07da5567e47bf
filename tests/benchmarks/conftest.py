import gzip
import json

import pytest

from benchmarks.corpora import generate_documents


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    """Tiny corpora, in which the last words determine the label."""
    directory = tmp_path_factory.mktemp("corpora")
    factories = {
        "binary": lambda i, text, y: (text + [" apple", " pear"][y] * 5, "ab"[y]),
        "tags": lambda i, text, y: (
            text + [" apple", " pear"][y] * 5 + " plum" * 5 * (i % 3 == 0),
            ["ab"[y], *["c"] * (i % 3 == 0)],
        ),
        "titles": lambda i, text, y: (["足球比赛", "股票市场"][y] + f"新闻 {i}", "ab"[y]),
    }
    for name, make_row in factories.items():
        (directory / name).mkdir()
        for seed, split in enumerate(["train", "test", "val"][: 3 if name == "binary" else 2]):
            with gzip.open(directory / name / f"{split}.jsonl.gz", "wt", encoding="utf-8") as file:
                for i, document in enumerate(generate_documents(24 if seed else 160, 10, seed)):
                    text, label = make_row(i, *document)
                    print(json.dumps({"text": text, "label": label}), file=file)
    return directory


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    """The default schedule would give these tiny corpora hundreds of steps."""
    monkeypatch.setattr("pyg_textgnn.settings.presets.choose_epochs", lambda num_documents, num_tokens: 2)


@pytest.fixture
def read_recorded(tmp_path):
    def read_records(name):
        entries = map(json.loads, (tmp_path / f"{name}.jsonl").read_text().splitlines())
        return [entry["key"] | entry["figures"] for entry in entries]

    return read_records
