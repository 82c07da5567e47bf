import copy

import pytest
import torch

from pyg_textgnn import TextGNNSpanClassifier
from pyg_textgnn.ops import backend

RECORDS = [
    {"text": "a b c a. b c", "spans": [[9, 12], [0, 8], [2, 3], [3, 4]]},
    {"text": "c a b", "spans": []},
    {"text": "b b a c", "spans": [[0, 3], [4, 7]]},
]


@pytest.fixture(scope="module")
def network_and_batch():
    tagger = TextGNNSpanClassifier(hidden_channels=8, device="cpu")
    parts = tagger.build(RECORDS, [["x", "y", "x", None], [], ["y", "x"]])
    return parts.network.eval(), parts.graphs(RECORDS).collate(slice(None))


def compute_results(network, *args, **kwargs):
    logits = network(*args, **kwargs)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    return logits, torch.autograd.grad(logits.square().sum(), weights, materialize_grads=True)


def test_all_paths_match_the_reference(network_and_batch, request):
    network, batch = network_and_batch
    expected = compute_results(network, **network.get_forward_inputs(batch))
    assert expected[0].shape == (6, 2)
    torch.testing.assert_close(compute_results(network, batch), expected, atol=1e-4, rtol=1e-3)
    request.getfixturevalue("simulated_device")
    torch.testing.assert_close(compute_results(network, batch), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_triton_kernels_match_the_reference(network_and_batch, triton_device):
    network, batch = network_and_batch
    expected = compute_results(network, **network.get_forward_inputs(batch))
    actual = compute_results(copy.deepcopy(network).to(triton_device), batch)
    assert backend.fallback_reason is None
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("batch_device", ["cpu", "meta"])
def test_no_value_is_read_from_the_device(network_and_batch, batch_device):
    """A meta tensor has no values, so any synchronization raises."""
    network, batch = network_and_batch
    logits, _ = compute_results(copy.deepcopy(network).to("meta"), batch.clone().to(batch_device))
    assert logits.is_meta
    assert logits.shape == (6, 2)
