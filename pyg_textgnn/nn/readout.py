"""From node states to one vector for each graph. A new readout is a subclass, and an entry of `READOUTS`."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch_geometric.nn import aggr
from torch_geometric.nn.inits import reset
from torch_geometric.utils import scatter

from pyg_textgnn import ops
from pyg_textgnn.nn.batch import GraphBatch
from pyg_textgnn.nn.conv_adapter import instantiate_module
from pyg_textgnn.utils.errors import InputError, Option

SHARPNESS = 3.0  # States lie between -1 and 1. Unscaled, a short run ends before the softmax has sharpened.


class Readout(torch.nn.Module):
    """The base class of readouts, which compute one vector for each graph: a document, or one of its windows.

    It is constructed with `channels` and `num_steps`, if it has those parameters, and called as
    `readout(steps, batch)`. `steps` lists the nodes' states after each step, or the initial states if there
    are no steps. `batch` is a :class:`GraphBatch`, with the tensors `word_nodes`, `word_graphs` and
    `passage_nodes`.

    Attributes:
        out_channels: The size of the output vector.
        reads_words: If False, `steps` may hold only the PASSAGE nodes' states: use `batch.select_passages`.
    """

    out_channels: int
    reads_words = True

    def reset_parameters(self) -> None:
        for module in self.children():
            reset(module)


class PassageReadout(Readout):
    r"""The PASSAGE node's state after each step, concatenated.

    .. math::
        \mathbf{r} = \mathbf{h}^{(1)}_P \, \Vert \, \dots \, \Vert \, \mathbf{h}^{(L)}_P
    """

    reads_words = False

    def __init__(self, channels: int, num_steps: int) -> None:
        if num_steps == 0:
            raise InputError(
                "with 0 steps PASSAGE reads nothing: use at least 1, or ", Option("readout", "attention")
            )
        super().__init__()
        self.out_channels = channels * num_steps

    def forward(self, steps: Sequence[Tensor], batch: GraphBatch) -> Tensor:
        return torch.cat([batch.select_passages(states) for states in steps], dim=1)


class AttentionReadout(Readout):
    r"""A softmax over a graph's words for each output channel, on the states after the last step,
    concatenated with the PASSAGE node's last state.

    .. math::
        r_k = \sum_i \mathrm{softmax}_i(\mathbf{a}_k^{\top} \mathbf{h}_i) \, \mathbf{v}_k^{\top} \mathbf{h}_i

    Each channel has its own attention, so a few informative words can outweigh thousands of others. A
    graph with no words has :math:`r = 0`.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.out_channels = 3 * channels
        self.score = torch.nn.Linear(channels, 2 * channels, bias=False)
        self.value = torch.nn.Linear(channels, 2 * channels, bias=False)

    def forward(self, steps: Sequence[Tensor], batch: GraphBatch) -> Tensor:
        graphs = batch.is_word, batch.graph, batch.passage_nodes
        pooled = ops.softmax_pool(steps[-1], self.score.weight, self.value.weight, *graphs)
        return torch.cat([pooled, batch.select_passages(steps[-1])], dim=1)


class SharpAttentionReadout(Readout):
    r"""Multi-head attention over a graph's words, on the states after the last step.

    .. math::
        r_k = \mathbf{v}_k^{\top} \sum_i \mathrm{softmax}_i(3 \, \mathbf{a}_{k \bmod H}^{\top} \mathbf{h}_i)
        \, \mathbf{h}_i

    Unlike :class:`AttentionReadout` it does not read PASSAGE. A graph with no words has :math:`r = 0`.

    Args:
        channels: The size of a state. The output has twice as many, rounded up to a multiple of `num_heads`.
        num_heads: The number of softmaxes :math:`H`, by default `channels`. Fewer need less arithmetic.
    """

    def __init__(self, channels: int, num_heads: int | None = None) -> None:
        super().__init__()
        num_heads = num_heads or channels
        self.out_channels = num_heads * math.ceil(2 * channels / num_heads)
        self.score = torch.nn.Linear(channels, num_heads, bias=False)
        self.value = torch.nn.Linear(channels, self.out_channels, bias=False)

    def forward(self, steps: Sequence[Tensor], batch: GraphBatch) -> Tensor:
        graphs = batch.is_word, batch.graph, batch.passage_nodes
        return ops.softmax_pool(steps[-1], SHARPNESS * self.score.weight, self.value.weight, *graphs)


class AggregationReadout(Readout):
    r"""A PyG aggregation, or a module that is called like one, over the words' states after the last step.

    .. math::
        \mathbf{r} = \bigoplus_{i \in \mathrm{words}} \mathbf{h}_i

    A graph with no words has :math:`\mathbf{r} = 0`.

    Args:
        aggregation: Called as `aggregation(x, index, dim_size=graphs)`, never under autocast. `x` holds the
            words' states in reading order, and `index` the graph of each. It returns `(graphs, any width)`.
    """

    def __init__(self, aggregation: torch.nn.Module, channels: int) -> None:
        super().__init__()
        self.aggregation = aggregation
        x = torch.linspace(-1, 1, 5 * channels).view(5, channels)
        index = torch.tensor([0, 0, 1, 1, 1])
        try:
            with torch.no_grad():
                batched = aggregation.eval()(x, index, dim_size=2)
                single = aggregation(x[:2], index[:2], dim_size=1)
            if batched.dim() != 2 or len(batched) != 2:
                raise ValueError(f"it gave the shape {tuple(batched.shape)} for 2 graphs")
        except Exception as error:
            raise InputError(
                Option("readout"),
                f" is called as readout(x, index, dim_size=graphs) with x of shape (words, {channels}), and "
                f"must give one row for each graph, but: {error}",
            ) from error
        try:
            with torch.no_grad():
                aggregation(x, index + 1, dim_size=4)
            self.needs_words = False
        except (IndexError, RuntimeError):  # PyG's quantiles fail if the last graph is empty.
            self.needs_words = True
        aggregation.train()
        self.out_channels = batched.size(1)
        # Some of PyG's aggregations, such as the LSTM, read the padding that a longer graph in the batch
        # causes. A prediction must not depend on its batch, so those get one graph at a time.
        self.reads_padding = not torch.allclose(batched[:1], single, atol=1e-5, equal_nan=True)

    def forward(self, steps: Sequence[Tensor], batch: GraphBatch) -> Tensor:
        h, word_graphs = steps[-1], batch.word_graphs
        words = h[batch.word_nodes].to(torch.promote_types(h.dtype, torch.float32))
        num_graphs = batch.passage_nodes.size(0)
        lengths = scatter(torch.ones_like(word_graphs), word_graphs, dim_size=num_graphs)
        with torch.autocast(h.device.type, enabled=False):  # In bf16, a sum of ones stops growing at 256.
            if self.reads_padding or self._has_unsupported_empty_graph(words, lengths):
                return torch.cat(
                    [self._aggregate_single_graph(part) for part in words.split(lengths.tolist())]
                )
            vectors = self.aggregation(words, word_graphs, dim_size=num_graphs)
        return torch.where(lengths[:, None] > 0, vectors, 0)

    def _has_unsupported_empty_graph(self, words: Tensor, lengths: Tensor) -> bool:
        if torch.compiler.is_exporting():
            return False
        return len(words) == 0 or (self.needs_words and not lengths.all())

    def _aggregate_single_graph(self, words: Tensor) -> Tensor:
        if len(words) == 0:
            return words.sum().expand(1, self.out_channels)  # Zeros, through which a gradient can pass.
        return self.aggregation(words, words.new_zeros(len(words), dtype=torch.long), dim_size=1)


def _normalize_name(name: str) -> str:
    """As in PyG, `set_transformer` and `SetTransformerAggregation` are the same name."""
    return name.lower().replace("_", "").replace("-", "").removesuffix("aggregation")


PYG_AGGREGATIONS: dict[str, type[torch.nn.Module]] = {
    "add": aggr.SumAggregation,
    **{_normalize_name(name): getattr(aggr, name) for name in aggr.__all__ if name != "Aggregation"},
}


READOUTS: dict[str, type[Readout]] = {
    "passage": PassageReadout,
    "attention": AttentionReadout,
    "sharp_attention": SharpAttentionReadout,
}

ReadoutLike = str | torch.nn.Module | Callable[..., torch.nn.Module]


def get_readout_class(name: str) -> type[torch.nn.Module]:
    """Return the class of one of our readouts, or of a PyG aggregation."""
    if name in READOUTS:
        return READOUTS[name]
    if _normalize_name(name) in PYG_AGGREGATIONS:
        return PYG_AGGREGATIONS[_normalize_name(name)]
    raise InputError(
        Option("readout"),
        f" must be one of {', '.join(READOUTS)}, or a PyG aggregation such as mean or max, not {name!r}",
    )


def make_readout(
    readout: ReadoutLike, channels: int, num_steps: int, num_heads: int | None = None
) -> Readout:
    """Build a readout from a name, a module, or a module class or factory."""
    if isinstance(readout, str):
        readout = get_readout_class(readout)
    if readout is SharpAttentionReadout:
        return SharpAttentionReadout(channels, num_heads)
    if num_heads is not None:
        raise InputError(Option("attention_heads"), " requires ", Option("readout", "sharp_attention"))
    if isinstance(readout, torch.nn.Module):
        module = copy.deepcopy(readout)  # Training must not modify the caller's module.
    elif readout in (aggr.SoftmaxAggregation, aggr.PowerMeanAggregation):
        module = readout()  # Their `channels` counts learned temperatures, and is not the states' size.
    elif callable(readout):
        module = instantiate_module(readout, "readout", channels, num_steps=num_steps)
    else:
        raise InputError(Option("readout"), f" must be a name or a torch module, not {readout!r}")
    return module if isinstance(module, Readout) else AggregationReadout(module, channels)
