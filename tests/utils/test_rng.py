import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from pyg_textgnn.utils.rng import isolate_rng
from tests.estimators.tasks import CLASSIFIER_FACTORIES, have_equal_weights, make_task


def test_isolate_rng_restores_global_state():
    rng_state = torch.get_rng_state()
    with torch.inference_mode(), isolate_rng(3, deterministic=True):
        assert torch.is_grad_enabled() and torch.are_deterministic_algorithms_enabled()
        assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(3)))
    assert torch.equal(torch.get_rng_state(), rng_state) and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
def test_concurrent_seeded_fits_match_sequential_fits():
    kinds = ["default", "passage", "han"]
    epoch_barrier = threading.Barrier(len(kinds), timeout=120)

    def fit_model(seed, on_epoch=None):
        model = CLASSIFIER_FACTORIES[kinds[seed]](
            random_state=seed, epochs=3, batch_size=4, deterministic=seed == 1
        )
        return model.fit(*make_task(), on_epoch=on_epoch)

    sequential_models = list(map(fit_model, range(len(kinds))))
    rng_state = torch.get_rng_state()
    with ThreadPoolExecutor(len(kinds)) as pool:
        concurrent_models = list(
            pool.map(lambda seed: fit_model(seed, lambda _: epoch_barrier.wait()), range(len(kinds)))
        )
    assert all(map(have_equal_weights, concurrent_models, sequential_models))
    assert torch.equal(torch.get_rng_state(), rng_state) and not torch.are_deterministic_algorithms_enabled()


FORK_SCRIPT = """
import os, signal, torch
from pyg_textgnn import HANClassifier

torch.set_num_threads(2)
model = HANClassifier.load("tests/stored/v1/han", device="cpu")
texts = ["soup and team " * 5000]
expected = model.predict_proba(texts)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(abs(model.predict_proba(texts) - expected).max() > 1e-5))
assert os.wait()[1] == 0 and torch.get_num_threads() == 2
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_forked_worker_predicts_after_parent_prediction():
    subprocess.run([sys.executable, "-c", FORK_SCRIPT], cwd=Path(__file__).parents[2], check=True)
