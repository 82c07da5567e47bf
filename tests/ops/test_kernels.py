"""Each Triton kernel against the torch operator: outputs, gradients and second derivatives."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pyg_textgnn.ops import reference
from tests.nn.graphs import assert_all_close, compute_outputs_and_gradients

cuda = pytest.importorskip("pyg_textgnn.ops.cuda", exc_type=ImportError)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def assert_kernel_matches(name, inputs, constants, device):
    def evaluate(module, device, dtype):
        tensors = [x.to(device, dtype).detach().requires_grad_() for x in inputs]
        arguments = [x.to(device) if torch.is_tensor(x) else x for x in constants]
        results = compute_outputs_and_gradients(lambda: getattr(module, name)(*tensors, *arguments), tensors)
        return [result.float() for result in results]

    expected = evaluate(reference, "cpu", torch.float64)
    assert_all_close(evaluate(cuda, device, torch.float32), expected, 2e-5)
    if device.type == "cuda":  # The interpreter has no bf16.
        assert_all_close(evaluate(cuda, device, torch.bfloat16), expected, 6e-2)


@pytest.mark.parametrize(("num_edges", "channels"), [(0, 4), (1, 1), (33, 21), (200, 130)])
def test_scatter_rows_matches_reference(num_edges, channels, triton_device):
    source, target = torch.randint(9, (num_edges,)), torch.randint(-1, 7, (num_edges,))
    target[64:160] = 3  # Complete edge blocks with one target node.
    target[70:128] = -1
    constants = source, target, torch.randn(num_edges), 7
    assert_kernel_matches("scatter_rows", [torch.randn(9, channels)], constants, triton_device)


@pytest.mark.parametrize(
    ("num_nodes", "channels", "max_hop"),
    [(1, 2, 1), (65, 1, 1), (130, 21, 1), (70, 67, 1), (1100, 2, 1), (3, 1, 2), (140, 5, 3), (70, 67, 9)],
)
def test_gated_scan_matches_reference(num_nodes, channels, max_hop, triton_device):
    node = torch.arange(num_nodes)[:, None]
    predecessor = node + torch.tensor([-1, 1]) * torch.randint(1, max_hop + 1, (num_nodes, 2))
    # The first 10 nodes are a separate graph, and the rest span chunks.
    has_edge = (predecessor >= 0) & (predecessor < num_nodes) & ((predecessor < 10) == (node < 10))
    link = has_edge * (1 if num_nodes > 1000 else torch.rand(num_nodes, 2) / 5 + 0.9)
    inputs = torch.randn(num_nodes, 2 * channels)
    inputs[:, channels:] += 7 if num_nodes > 1000 else 3  # Open gates carry values across chunks.
    constants = torch.where(has_edge, predecessor, node), link.float()
    assert_kernel_matches("gated_scan", [inputs], constants, triton_device)


@pytest.mark.parametrize(("num_rows", "channels"), [(1, 1), (65, 21), (3, 50)])
def test_gru_cell_matches_reference(num_rows, channels, triton_device):
    parameters = [parameter.detach() for parameter in torch.nn.GRUCell(channels, channels).parameters()]
    assert_kernel_matches("gru_cell", [*torch.randn(2, num_rows, channels), *parameters], [], triton_device)


@pytest.mark.parametrize(
    ("lengths", "num_scores", "num_values"),
    [([1], 1, 2), ([5, 1, 150, 33], 21, 42), ([40, 2], 70, 70), ([1200], 2, 4)],
)
def test_softmax_pool_matches_reference(lengths, num_scores, num_values, triton_device):
    last_nodes = torch.tensor(lengths).cumsum(0) - 1
    graph = torch.repeat_interleave(torch.tensor(lengths))
    mask = (torch.rand(len(graph)) < 0.9).index_fill(0, last_nodes, False)
    inputs = torch.randn(len(graph), num_scores + num_values)
    assert_kernel_matches("softmax_pool", [inputs], (num_scores, mask, graph, last_nodes), triton_device)


def test_softmax_pool_does_not_overflow(triton_device):
    inputs = torch.tensor([[500.0, 1], [-500, 2], [500, 4]], device=triton_device)
    graph = torch.zeros(3, dtype=torch.long, device=triton_device)
    assert cuda.softmax_pool(inputs, 1, graph == 0, graph, graph[:1] + 2).item() == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("name", "widths"),
    [("scatter_rows", (3,)), ("gated_scan", (3,)), ("gru_cell", (3,)), ("softmax_pool", (3, 6))],
)
def test_second_derivatives_match_reference(name, widths, triton_device):
    inputs, constants = cuda._make_samples(name, torch.float32, widths, torch.Generator().manual_seed(0))[0]
    inputs = [x.to(triton_device).requires_grad_() for x in inputs]
    constants = [x.to(triton_device) if torch.is_tensor(x) else x for x in constants]

    def differentiate_twice(module):
        output = getattr(module, name)(*inputs, *constants)
        (grad,) = torch.autograd.grad(output.square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), inputs)

    assert_all_close(differentiate_twice(cuda), differentiate_twice(reference))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_every_kernel_compiles(architecture):
    script = Path(__file__).with_name("compile_kernels.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(
        [sys.executable, script, str(architecture)], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    modules = [cuda.gru, cuda.pooling, cuda.scan, cuda.scatter]
    assert set(result.stdout.split()) == {
        name for module in modules for name in vars(module) if name.endswith("_kernel")
    }
