import numpy as np
import pytest
import torch

from pyg_textgnn.nn.han import BidirectionalGRU
from pyg_textgnn.ops import Packing, reference
from pyg_textgnn.ops.cpu import recurrent


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["numba", "reference"])
@pytest.mark.parametrize("lengths", [[1], [1, 1], [6], [2, 0, 5, 1, 5, 3, 0]])
def test_equals_torch_gru_on_each_sequence(dtype, lengths):
    torch.manual_seed(0)
    layer = BidirectionalGRU(5, 3).to(dtype)
    x = torch.randn(4, 5, dtype=dtype, requires_grad=True)
    index = torch.randint(4, (sum(lengths),))
    packing = Packing.build(np.array(lengths))

    out = layer(x, packing, index)
    expected = torch.cat([layer.gru(sequence)[0] for sequence in x[index].split(lengths) if len(sequence)])
    torch.testing.assert_close(out, expected)

    inputs, grad = [x, *layer.parameters()], torch.randn_like(out)
    expected_grads = torch.autograd.grad(expected, inputs, grad)
    for _ in range(2):  # A backward pass must not modify its saved tensors.
        torch.testing.assert_close(torch.autograd.grad(out, inputs, grad, retain_graph=True), expected_grads)


@pytest.mark.parametrize("size", [3, 16, 50])
@pytest.mark.parametrize("num_threads", [1, 3])
def test_inference_kernel_matches_torch_gru(size, num_threads, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: num_threads)
    monkeypatch.delattr(recurrent, "_Recurrence")
    layer, lengths = BidirectionalGRU(5, size), [2, 0, 300, 1, 5, 0]
    x, index = 3 * torch.randn(9, 5), torch.randint(9, (sum(lengths),))
    packing = Packing.build(np.array(lengths))
    with torch.no_grad():
        expected = torch.cat([layer.gru(part)[0] for part in x[index].split(lengths) if len(part)])
        torch.testing.assert_close(layer(x, packing, index), expected)
        torch.testing.assert_close(layer(x[index], packing), expected)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize(
    ("lengths", "requires_grad", "uses_cudnn"),
    [([3] * 9, False, True), ([4], False, False), ([3], True, False)],
)
def test_cudnn_uses_fp32_and_only_supported_inputs(
    precision, lengths, requires_grad, uses_cudnn, monkeypatch
):
    cudnn, observed_precisions = torch.backends.cudnn, []
    monkeypatch.setattr(reference, "CUDNN_MAX_LENGTH", 3)
    monkeypatch.setattr(cudnn.rnn, "fp32_precision", precision)  # With "ieee", reading allow_tf32 raises.
    layer, packing = BidirectionalGRU(5, 3).eval(), Packing.build(np.array(lengths))
    layer.gru.register_forward_pre_hook(
        lambda *_: observed_precisions.append(cudnn.enabled and cudnn.rnn.fp32_precision)
    )
    x = torch.randn(sum(lengths), 5, requires_grad=requires_grad)
    reference.bidirectional_gru(x, layer.gru, packing, packing.items)
    assert observed_precisions == ["ieee" if uses_cudnn else False]
    assert cudnn.enabled and cudnn.rnn.fp32_precision == precision
