import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pyg_textgnn import InputError
from pyg_textgnn.labels.multiclass import MulticlassTarget
from pyg_textgnn.training import step_runner
from pyg_textgnn.training.optimizer import Schedule
from pyg_textgnn.training.trainer import LabeledBatchSource, Trainer
from pyg_textgnn.utils.batching import BatchSource
from tests.estimators.tasks import CLASSIFIER_FACTORIES
from tests.training.gradients import compute_step_gradients

X = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))
Y = np.arange(10) % 2


def make_trainer(network, collate=X.__getitem__, **schedule):
    data = LabeledBatchSource(BatchSource(np.ones(10, int), collate), Y)
    schedule = Schedule(**{"lr": 0.1, "epochs": 3, "batch_size": 10, "patience": None} | schedule)
    return Trainer(network, MulticlassTarget([0, 1]), data, data, schedule, torch.float32, seed=0)


def test_training_equals_adam_with_cosine_decay():
    network = torch.nn.Linear(4, 2)
    reference = copy.deepcopy(network)
    adam = torch.optim.Adam(reference.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 3)
    for entry in make_trainer(network).run():
        adam.zero_grad()
        loss = F.cross_entropy(reference(X), torch.from_numpy(Y))
        loss.backward()
        adam.step()
        scheduler.step()
        assert entry["loss"] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(network.weight, reference.weight, atol=1e-3, rtol=0)


def test_each_epoch_is_a_new_permutation():
    network, visited_indices = torch.nn.Linear(4, 2), []

    def collate(indices):
        visited_indices.extend(indices.tolist() * network.training)
        return X[indices]

    make_trainer(network, collate, epochs=2, batch_size=3).run()
    assert sorted(visited_indices[:10]) == sorted(visited_indices[10:]) == list(range(10))
    assert visited_indices[:10] != visited_indices[10:]


@pytest.mark.parametrize("kind", CLASSIFIER_FACTORIES)
def test_accumulated_gradients_match_full_batch(kind, monkeypatch):
    expected = compute_step_gradients(kind)
    monkeypatch.setattr(step_runner, "get_node_budget", lambda device: 25)
    torch.testing.assert_close(compute_step_gradients(kind), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("patience", "epochs_run", "best_epoch"), [(2, 5, 3), (3, 6, 6), (None, 6, 6)])
def test_early_stopping_keeps_the_best_epoch(patience, epochs_run, best_epoch, monkeypatch):
    # The third epoch ties with the second on the score, and wins on the loss.
    results = iter([(0.5, 1.0), (0.8, 0.9), (0.8, 0.7), (0.8, 0.8), (0.6, 0.1), (0.9, 0.5)])
    monkeypatch.setattr(
        Trainer, "_validate", lambda *_: dict(zip(("val_score", "val_loss"), next(results), strict=True))
    )
    network, states = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)), []
    history = make_trainer(network, epochs=6, patience=patience).run(
        on_epoch=lambda _: states.append(copy.deepcopy(network.state_dict()))
    )
    assert len(history) == epochs_run and not network.training
    torch.testing.assert_close(network.state_dict(), states[best_epoch - 1], rtol=0, atol=0)


def test_non_finite_loss_raises():
    with pytest.raises(InputError, match="loss stopped being finite in epoch 1"):
        make_trainer(torch.nn.Linear(4, 2), lambda indices: X[indices] * torch.nan).run()


def test_progress_goes_to_stderr(capsys):
    make_trainer(torch.nn.Linear(4, 2)).run(verbose=False)
    assert capsys.readouterr() == ("", "")
    make_trainer(torch.nn.Linear(4, 2)).run(verbose=True)
    out, err = capsys.readouterr()
    assert out == "" and "epoch 3" in err
