import pytest
import torch
import torch.nn.functional as F

from pyg_textgnn.ops import Int16Linear

pytestmark = pytest.mark.skipif(
    not Int16Linear.is_faster(torch.device("cpu"), torch.float32), reason="requires AVX2 without AVX-512"
)


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 33, 21), (130, 3072, 40), (0, 8, 8)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_product_matches_fp64(shape, has_bias):
    torch.manual_seed(0)
    rows, inputs, outputs = shape
    x = torch.randn(2, rows, inputs) * 10 ** torch.linspace(-6, 6, rows)[:, None]
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs) if has_bias else None
    expected = F.linear(x.double(), weight.double(), bias.double() if has_bias else None)
    tolerance = 2e-4 * x.norm(dim=-1, keepdim=True) * weight.norm(dim=-1) + 1e-6 * expected.abs()
    actual = Int16Linear()(x, weight, bias)
    assert actual.shape == expected.shape
    assert ((actual - expected).abs() <= tolerance).all()


def test_parallel_and_one_hot_rows_do_not_overflow():
    x = torch.stack([torch.ones(4096), -torch.ones(4096), 5 * torch.eye(4096)[7], torch.zeros(4096)])
    torch.testing.assert_close(Int16Linear()(x, x), x @ x.T, rtol=2e-3, atol=0)


def test_row_does_not_depend_on_the_batch_and_nan_propagates():
    x, weight, linear = torch.randn(20, 64), torch.randn(48, 64), Int16Linear()
    x[3, 5] = torch.nan
    output = linear(x, weight)
    assert torch.equal(output[9:10], linear(x[9:10], weight))
    assert output[3].isnan().all()


def test_wrong_input_width_raises():
    with pytest.raises(ValueError, match="5 channels, but weight reads 4"):
        Int16Linear()(torch.ones(2, 5), torch.ones(3, 4))
