import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.nn import aggr
from torch_geometric.utils import scatter

from pyg_textgnn.nn import Readout, TextGNN
from pyg_textgnn.utils.errors import InputError
from tests.nn.graphs import NUM_WORDS, assert_all_close, compute_outputs_and_gradients, make_batch, make_graph


def make_network(readout, **options):
    torch.manual_seed(0)
    return TextGNN(
        NUM_WORDS, 3, in_channels=6, hidden_channels=8, num_steps=1, readout=readout, **options
    ).eval()


class GatedSum(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.linear = torch.nn.Linear(channels, 5)

    def forward(self, x, index, dim_size):
        return scatter(self.linear(x).sigmoid(), index, dim_size=dim_size)


@pytest.mark.parametrize(
    ("name", "heads"), [("attention", None), *(("sharp_attention", heads) for heads in (None, 1, 4, 16))]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_attention_matches_pyg_attentional_aggregation(name, heads, dtype):
    model, batch = make_network(name, attention_heads=heads).to(dtype), make_batch([0, 1, 300, 7])
    is_word = batch.x < NUM_WORDS
    h = 3 * torch.randn(batch.num_nodes, 8, dtype=dtype, requires_grad=True)
    reference = aggr.AttentionalAggregation(model.readout.score, model.readout.value)
    if name == "sharp_attention":
        reference.gate_nn = torch.nn.Sequential(reference.gate_nn)
        reference.gate_nn.register_forward_hook(
            lambda module, x, scores: 3 * scores.repeat(1, 16 // scores.size(1))
        )
    inputs = [h, *model.readout.parameters()]
    assert_all_close(
        compute_outputs_and_gradients(lambda: model.readout([h], model.prepare(batch))[:, :16], inputs),
        compute_outputs_and_gradients(
            lambda: reference(h[is_word], batch.batch[is_word], dim_size=4), inputs
        ),
        2e-5,
    )


def test_attention_output_is_rounded_up_to_a_multiple_of_the_heads():
    assert make_network("sharp_attention", attention_heads=3).encode(make_batch([4, 2])).shape == (2, 18)


def test_attention_heads_require_sharp_attention():
    with pytest.raises(InputError, match="attention_heads requires readout"):
        make_network("mean", attention_heads=2)


@pytest.mark.parametrize(("name", "reduce"), [("max", torch.amax), ("MeanAggregation", torch.mean)])
def test_aggregation_pools_final_word_states(name, reduce):
    model, data = make_network(name), make_graph(9)
    torch.testing.assert_close(model.encode(data)[0], reduce(model.node_states(data)[-1][:-1], 0))


@pytest.mark.parametrize(
    ("readout", "width"),
    [
        ("add", 8),
        ("median", 8),
        ("softmax", 8),
        ("lstm", 8),
        ("set_transformer", 8),
        (aggr.Set2Set(8, processing_steps=2), 16),
        (aggr.SortAggregation(k=3), 24),
        (aggr.MultiAggregation(["mean", "max", "std"]), 24),
        (aggr.AttentionalAggregation(torch.nn.Linear(8, 1)), 8),
        (GatedSum(8), 5),
        (GatedSum, 5),
        (lambda c: GatedSum(c), 5),
    ],
    ids=lambda value: str(value)[:20],
)
def test_aggregations_are_differentiable_and_batch_independent(readout, width):
    model, graphs = make_network(readout), [make_graph(length) for length in (0, 2, 0, 30, 0)]
    assert model.readout.out_channels == width
    batched = model(Batch.from_data_list(graphs))
    torch.testing.assert_close(batched, torch.cat([model(graph) for graph in graphs]))
    batched.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_aggregation_instance_is_copied_and_seeded():
    aggregation = GatedSum(8)
    initial_weight = aggregation.linear.weight.clone()
    first, second = make_network(aggregation), make_network(GatedSum(8))
    assert torch.equal(first.readout.aggregation.linear.weight, second.readout.aggregation.linear.weight)
    first.readout.aggregation.linear.weight.data.zero_()
    assert torch.equal(aggregation.linear.weight, initial_weight)


def test_custom_readout_can_select_any_node():
    class FirstWordReadout(Readout):
        def __init__(self, channels):
            super().__init__()
            self.out_channels = channels

        def forward(self, steps, batch):
            return list(steps)[-1][batch.word_nodes[:1]]

    model, data = make_network(FirstWordReadout), make_graph(4)
    torch.testing.assert_close(model.encode(data), model.node_states(data)[-1][:1])


@pytest.mark.parametrize(
    ("readout", "message"),
    [
        ("atention", "one of passage, attention"),
        ("set2set", "processing_steps"),
        (torch.nn.Linear(8, 2), r"readout\(x, index, dim_size=graphs\)"),
        (GatedSum(7), r"\(words, 8\)"),
        (3, "a name or a torch module"),
    ],
)
def test_invalid_readout_raises(readout, message):
    with pytest.raises(InputError, match=message):
        make_network(readout)
