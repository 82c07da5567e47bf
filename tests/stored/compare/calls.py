"""The `compare` calls whose runs version 0.2.0 stored in this directory. They are never regenerated.

Version 0.2.0 ran `compare(**arguments, out=NAME)` for each call and wrote `NAME/comparison.json`. It did so
on Python 3.13 and 3.15 for `custom_code`, since the key of a user's function depends on its bytecode.
"""

import json
from pathlib import Path

from pyg_textgnn import Edges

DIRECTORY = Path(__file__).parent
INPUTS = Path("../v1/inputs")  # Relative to DIRECTORY, since each run stores these paths.
NUMPY_VERSION = "2.5.5"  # Part of every run key.

DATA = json.loads((DIRECTORY / "data.json").read_text())
SETTINGS = {"epochs": 1, "hidden_channels": 8, "device": "cpu", "precision": "fp32"}
TEXTS, LABELS = DATA["texts"], DATA["labels"]
HOLDOUT = {"texts": TEXTS[:40], "labels": LABELS[:40], "test_data": (TEXTS[40:], LABELS[40:])}


def link_first_to_last(document):
    return Edges([0], [len(document) - 1])


CALLS = {
    "test_set": {
        **HOLDOUT,
        "variants": {
            "default": {},
            "edges": {"edges": ["sequential", "window:2", "sentence"], "vectors": INPUTS / "vectors.txt"},
            "passage": {"preset": "passage"},
            "encoder": {"encoder": INPUTS / "encoder"},
        },
        "baselines": ["svm", "han"],
        "settings": SETTINGS,
        "seeds": 2,
    },
    "folds": {
        "texts": TEXTS,
        "labels": [
            [label, *(["long"] if len(text) > 40 else [])] for text, label in zip(TEXTS, LABELS, strict=True)
        ],
        "variants": {"default": {}, "svm": "svm"},
        "groups": [row // 2 for row in range(len(TEXTS))],
        "settings": SETTINGS,
        "metric": "macro_f1",
        "folds": 2,
        "seeds": 1,
    },
    "custom_code": {
        **HOLDOUT,
        "variants": {"custom": {"edges": ["sequential", link_first_to_last]}},
        "settings": SETTINGS,
        "seeds": 1,
    },
}
