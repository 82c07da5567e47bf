import random
from unittest.mock import patch

import pytest

from pyg_textgnn.experiments import runner
from pyg_textgnn.features.nodes import NODE_FEATURES
from pyg_textgnn.graph.edge_type import EDGE_TYPES

WORDS = {"fruit": ["apple", "pear", "plum"], "sport": ["goal", "match", "team"]}


@pytest.fixture(autouse=True)
def isolate_registries():
    with patch.dict(EDGE_TYPES), patch.dict(NODE_FEATURES):
        yield


@pytest.fixture(scope="session")
def make_documents():
    """A factory of texts that consist of noise tokens, followed by two tokens that determine the label."""

    def generate_documents(count, seed=0):
        rng = random.Random(seed)
        labels = [list(WORDS)[i % 2] for i in range(count)]
        prefixes = [[f"w{rng.randrange(60)}" for _ in range(rng.randint(4, 12))] for _ in labels]
        words = [
            prefix + rng.choices(WORDS[label], k=2) for prefix, label in zip(prefixes, labels, strict=True)
        ]
        return list(map(" ".join, words)), labels

    return generate_documents


@pytest.fixture
def trained_runs(monkeypatch):
    """The variant name and seed of each run that this process trains."""
    calls, run_trial = [], runner.run_trial

    def record_trial(trial, *arguments):
        calls.append((trial.variant.name, trial.seed))
        return run_trial(trial, *arguments)

    monkeypatch.setattr(runner, "run_trial", record_trial)
    return calls
