import copy

import pytest
import torch

from pyg_textgnn.training import lazy_adamw, optimizer
from pyg_textgnn.training.optimizer import Optimizer, Schedule

NUM_STEPS = 60


@pytest.fixture(autouse=True)
def force_lazy_updates(monkeypatch):
    monkeypatch.setattr(optimizer, "LAZY_MIN_ENTRIES", 0)


class EmbeddingNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.classify = torch.nn.Embedding(200, 4), torch.nn.Linear(4, 1)

    def forward(self, rows):
        return self.classify(self.embedding(rows)).sub(1).square().sum()


def make_optimizer(network, weight_decay):
    return Optimizer(network, Schedule(0.01, 1, 1, None, warmup=0.1, weight_decay=weight_decay), NUM_STEPS)


def run_steps(network, optimizer, step_indices, scale=1.0):
    for step in step_indices:
        chunks = torch.randint(150, (2, 4), generator=torch.Generator().manual_seed(step))
        for rows in chunks[:1].unique()[None] if step % 2 else chunks:
            (scale * network(rows)).backward()
        optimizer.step(step)


@pytest.mark.parametrize("weight_decay", [0.0, 0.05])
@pytest.mark.parametrize(("scale", "tolerance"), [(1.0, 1e-4), (1e-12, 1e-4), (1e-7, 0.02)])
def test_updates_match_dense_adamw(weight_decay, scale, tolerance, monkeypatch):
    """Gradients of about 1e-7 are the worst case: the root of their second moment is near epsilon."""
    monkeypatch.setattr(lazy_adamw, "BLOCK_ENTRIES", 4 * 7)
    torch.manual_seed(0)
    initial_network = EmbeddingNetwork().double()
    lazy_network, dense_network = copy.deepcopy(initial_network), copy.deepcopy(initial_network)
    dense, lazy = make_optimizer(dense_network, weight_decay), make_optimizer(lazy_network, weight_decay)
    dense.optimizers = [torch.optim.AdamW(dense_network.parameters(), 0.01, weight_decay=weight_decay)]
    run_steps(dense_network, dense, range(NUM_STEPS), scale)
    with lazy.use_sparse_embeddings():
        run_steps(lazy_network, lazy, range(NUM_STEPS), scale)
    expected_update = dense_network.embedding.weight - initial_network.embedding.weight
    assert (
        lazy_network.embedding.weight - dense_network.embedding.weight
    ).norm() < tolerance * expected_update.norm()
    assert not lazy_network.embedding.sparse and not lazy_network.embedding._forward_pre_hooks


@pytest.mark.parametrize("sparse", [True, False])
def test_mid_epoch_state_resumes_exactly(sparse):
    torch.manual_seed(0)
    uninterrupted, resumed = EmbeddingNetwork(), EmbeddingNetwork()
    first, second = make_optimizer(uninterrupted, 0.05), make_optimizer(resumed, 0.05)
    with first.use_sparse_embeddings():
        run_steps(uninterrupted, first, range(20))
        resumed.load_state_dict(uninterrupted.state_dict())
        second.load_state_tensors(copy.deepcopy(first.get_state_tensors()))
        run_steps(uninterrupted, first, range(20, NUM_STEPS))
    with second.use_sparse_embeddings(sparse):
        run_steps(resumed, second, range(20, NUM_STEPS))
    torch.testing.assert_close(
        resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0 if sparse else 1e-5
    )
