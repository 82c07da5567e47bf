import pytest
import torch

from pyg_textgnn.training.optimizer import Optimizer, Schedule


def test_encoder_uses_adam_with_encoder_lr():
    encoder = torch.nn.Sequential(torch.nn.Embedding(40, 32), torch.nn.Linear(32, 32))
    network = torch.nn.ModuleDict({"encoder": encoder, "classify": torch.nn.Linear(32, 2)})
    optimizer = Optimizer(network, Schedule(0.1, 1, 1, None, "muon", encoder_lr=0.001), num_steps=10)
    initial_weights = {name: weight.detach().clone() for name, weight in network.named_parameters()}
    for weight in network.parameters():
        weight.grad = torch.rand_like(weight) + 1
    optimizer.step(0)
    for name, weight in network.named_parameters():  # Adam's first step has the size of the learning rate.
        learning_rate = 0.001 if name.startswith("encoder") else 0.1
        assert (initial_weights[name] - weight.detach()).numpy() == pytest.approx(learning_rate, rel=1e-3)
