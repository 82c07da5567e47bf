import pytest
import torch

from pyg_textgnn.ops import dropout


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_entries_are_dropped_independently_with_probability_p(p):
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(1000, 300), p, True) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    dropped = (first == 0).double()
    assert dropped.mean() == pytest.approx(p, abs=0.004)
    for other in (dropped.roll(1, 0), dropped.roll(1, 1), dropped.roll(16, 1), second == 0):
        assert (dropped * other).mean() == pytest.approx(p * p, abs=0.004)
    # Row and column means have binomial variance.
    assert dropped.mean(dim=0).var() == pytest.approx(p * (1 - p) / 1000, rel=0.3)
    assert dropped.mean(dim=1).var() == pytest.approx(p * (1 - p) / 300, rel=0.2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_backward_reuses_forward_mask(dtype):
    x = torch.ones(30, 20, dtype=dtype).t().requires_grad_()
    output_gradient = torch.randn(30, 20, dtype=dtype).t()
    out = dropout(x, 0.5, True)
    assert torch.equal(torch.autograd.grad(out, x, output_gradient)[0], output_gradient * out)


def test_mask_is_seeded_and_disabled_in_evaluation():
    x, outputs = torch.ones(100), []
    for _ in range(2):
        torch.manual_seed(1)
        outputs.append(dropout(x, 0.5, True))
    assert torch.equal(*outputs)
    assert dropout(x, 0.5, False) is x
