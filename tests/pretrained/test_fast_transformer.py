import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from pyg_textgnn.pretrained.fast_transformer import FastTransformerMode, SharedLookup

MASKS = {"none": None, "bool": torch.arange(40).expand(2, 1, 40, 40) < 31, "bias": torch.eye(40) * 2}


def compute_output_and_gradients(function, *shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    out = function(*inputs).float()
    return out, torch.autograd.grad(out, inputs, torch.randn(out.shape))


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "options", [*({"attn_mask": mask} for mask in MASKS.values()), {"is_causal": True}, {"scale": 0.1}]
)
def test_attention_matches_torch_without_dropout(options, bf16):
    def run_fast_mode(*inputs):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16), FastTransformerMode():
            return F.scaled_dot_product_attention(*inputs, dropout_p=0.5, **options)

    shapes = [(2, 3, 40, 8)] * 3
    expected = compute_output_and_gradients(
        lambda *inputs: F.scaled_dot_product_attention(*inputs, **options), *shapes
    )
    assert_close(
        compute_output_and_gradients(run_fast_mode, *shapes), expected, atol=0.06 if bf16 else 1e-5, rtol=0
    )


def test_linear_matches_torch(monkeypatch):
    monkeypatch.setattr("pyg_textgnn.pretrained.fast_transformer.HAS_ONEDNN", True)

    def run_fast_mode(*inputs):
        with FastTransformerMode():
            return F.linear(*inputs)

    shapes = [(3, 50, 24), (40, 24), (40,)]
    assert_close(
        compute_output_and_gradients(run_fast_mode, *shapes),
        compute_output_and_gradients(F.linear, *shapes),
        atol=1e-4,
        rtol=1e-4,
    )


def test_dropout_preserves_rate_and_mean():
    layer = torch.nn.Dropout(0.2)
    with FastTransformerMode():
        out = layer(torch.ones(100_000))
        assert layer.eval()(torch.ones(9)).tolist() == [1] * 9
    assert (out == 0).float().mean().item() == pytest.approx(0.2, abs=0.01)
    assert out.mean().item() == pytest.approx(1, abs=0.01)


def test_shared_lookup_matches_embedding_values_and_gradient():
    table = torch.nn.Embedding(10, 3, padding_idx=0)
    other = torch.nn.Embedding(10, 3)

    def run_two_lookups():
        out = table(torch.tensor([[7, 0], [2, 7]])) * table(torch.tensor([9, 2])) * other(torch.tensor(7))
        return out, torch.autograd.grad(out.sum(), table.weight)

    with SharedLookup(table, torch.tensor([0, 2, 7, 9])):
        shared = run_two_lookups()
    assert_close(shared, run_two_lookups())
