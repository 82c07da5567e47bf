import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pyg_textgnn.training import muon
from pyg_textgnn.training.muon import Muon


@pytest.fixture(autouse=True, params=["compiled", "batched"])
def implementation(request, monkeypatch):
    if request.param == "batched":  # As on a GPU.
        monkeypatch.setattr(muon, "uses_numba", lambda *directions: False)


def compute_update(optimizer_class, initial_weight, gradients):
    weight = torch.nn.Parameter(initial_weight.clone())
    optimizer = optimizer_class([weight], lr=0.02, weight_decay=0.1, momentum=0.9)
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach() - initial_weight


@pytest.mark.parametrize("shape", [(32, 32), (96, 32), (32, 96), (50, 32), (32, 75)])
def test_update_matches_torch_muon_within_bf16_rounding(shape):
    initial_weight, *gradients = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0))
    actual, expected = (
        compute_update(optimizer_class, initial_weight, gradients)
        for optimizer_class in (Muon, torch.optim.Muon)
    )
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_stacked_matrices_update_independently():
    initial_weight, *gradients = torch.randn(3, 2, 12, 8, generator=torch.Generator().manual_seed(0))
    separate_updates = [
        compute_update(Muon, initial_weight[i], [gradient[i] for gradient in gradients]) for i in range(2)
    ]
    torch.testing.assert_close(compute_update(Muon, initial_weight, gradients), torch.stack(separate_updates))


def test_zero_gradient_applies_only_weight_decay():
    initial_weight = torch.ones(4, 4)
    torch.testing.assert_close(
        compute_update(Muon, initial_weight, [0 * initial_weight]), -0.002 * initial_weight
    )


def test_batched_updates_match_separate_updates():
    torch.manual_seed(0)
    shapes = [(8, 20), (24, 8), (2, 8, 8), (5, 9)]
    weights = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    expected = [weight.detach() + compute_update(Muon, weight.detach(), [weight.grad]) for weight in weights]
    Muon(weights, lr=0.02, weight_decay=0.1).step()
    torch.testing.assert_close([weight.detach() for weight in weights], expected)


def test_update_preserves_gradient_rank():
    torch.manual_seed(0)
    update = compute_update(Muon, torch.zeros(64, 300), [torch.randn(64, 2) @ torch.randn(2, 300)]) / 0.02
    singular_values = torch.linalg.svdvals(update)
    assert 0.6 < singular_values[1] <= singular_values[0] < 1.25 and singular_values[2] < 1e-2


def make_ill_conditioned_gradient():
    """Return a matrix whose singular values decay from 1 to 1e-5, like those of real gradients."""
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(64, 200), full_matrices=False)
    return left * torch.logspace(0, -5, 64) @ right


def test_update_is_independent_of_autocast():
    initial_weight, gradients = torch.zeros(64, 200), [make_ill_conditioned_gradient()]
    with torch.autocast("cpu", torch.bfloat16):
        autocast_update = compute_update(Muon, initial_weight, gradients)
    assert torch.equal(autocast_update, compute_update(Muon, initial_weight, gradients))


class SimulatedTF32Mode(TorchDispatchMode):
    """Rounds matmul operands to a 10-bit mantissa."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "baddbmm"):
            rounded = [((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for x in args[-2:]]
            args = (*args[:-2], *rounded)
        return func(*args, **(kwargs or {}))


def test_fp32_update_matches_fp64():
    initial_weight, gradient = torch.zeros(64, 200), make_ill_conditioned_gradient()
    expected = compute_update(Muon, initial_weight.double(), [gradient.double()])
    assert (compute_update(Muon, initial_weight, [gradient]) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("implementation", ["batched"], indirect=True)
def test_tf32_error_is_bounded():
    initial_weight, gradients = torch.zeros(64, 200), [make_ill_conditioned_gradient()]
    with SimulatedTF32Mode():
        rounded = compute_update(Muon, initial_weight, gradients)
    expected = compute_update(Muon, initial_weight, gradients)
    assert 0 < (rounded - expected).norm() < 0.05 * expected.norm()
