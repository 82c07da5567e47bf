"""Adapts a user's layer or readout to the sizes and arguments of the network."""

import inspect
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn.inits import reset

from pyg_textgnn.utils.errors import InputError, Option


class ResidualStep(torch.nn.Module):
    """Lets any PyG layer replace :class:`TypedGGNNConv`, as `x + elu(layer(x, edge_index))`.

    The layer also gets `edge_type`, `edge_weight`, `edge_attr` and `batch` if its `forward` names them.
    One without `edge_type` treats all types alike.
    An unsupported `edge_weight` causes a warning, and an unsupported `edge_attr` an error.

    Args:
        factory: A layer's class, or a function that returns a layer. It is given whichever of `channels`,
            `in_channels`, `out_channels`, `num_relations` and `num_edge_types` it names, and `edge_dim`,
            `edge_channels` or `in_edge_channels` if edges have vectors.
        edge_channels: The size of an edge's vector, or 0 if edges have none.
    """

    def __init__(
        self,
        factory: Callable[..., torch.nn.Module],
        channels: int,
        num_edge_types: int,
        edge_channels: int = 0,
    ) -> None:
        super().__init__()
        if isinstance(factory, torch.nn.Module):
            raise InputError(
                Option("conv"), " makes a layer for each step: give a class or a function, not a layer"
            )
        sizes = dict.fromkeys(("num_relations", "num_edge_types"), num_edge_types)
        if edge_channels:
            sizes |= dict.fromkeys(("edge_dim", "edge_channels", "in_edge_channels"), edge_channels)
        self.layer = instantiate_module(factory, "conv", channels, **sizes)
        self.argument_names = set(inspect.signature(self.layer.forward).parameters)
        self._check_edge_vectors(edge_channels)
        self._run_sample(channels, edge_channels)

    def _check_edge_vectors(self, edge_channels: int) -> None:
        name = type(self.layer).__name__
        # PyG's attention layers take `edge_attr`, but drop it unless they were constructed with an
        # `edge_dim`.
        edge_dim = getattr(self.layer, "edge_dim", edge_channels)
        if not edge_channels:
            if edge_dim:
                warnings.warn(f"{name} has edge_dim={edge_dim}, but the edges have no vectors", stacklevel=2)
        elif "edge_attr" not in self.argument_names:
            raise InputError(
                f"the edges have labels or feature vectors, which {name} cannot read: use ",
                Option("conv", "GATv2Conv"),
                " or another layer that takes edge_attr, or omit them, as spans:FIELD:unlabelled does",
            )
        elif edge_dim not in (edge_channels, -1):  # In PyG, -1 is a lazily inferred size.
            raise InputError(
                Option("conv"),
                f" has edge_dim={edge_dim}, but the edges' vectors have {edge_channels} numbers: "
                f"construct it with edge_dim={edge_channels}",
            )

    @torch.no_grad()
    def _run_sample(self, channels: int, edge_channels: int) -> None:
        """Validate the layer on two nodes. This also materializes lazy parameters for the optimizer."""
        x = torch.ones(2, channels)
        zeros = torch.zeros(2, dtype=torch.long)
        arguments = {"edge_type": zeros, "batch": zeros, "edge_weight": torch.ones(2)}
        if edge_channels:
            arguments["edge_attr"] = torch.ones(2, edge_channels)
        accepted = {name: arguments[name] for name in arguments.keys() & self.argument_names}
        try:
            shape = self.layer.to(x.device).eval()(x, torch.tensor([[0, 1], [1, 0]]), **accepted).shape
            if shape != x.shape:
                raise ValueError(f"it gave the shape {tuple(shape)} for 2 nodes")
        except Exception as error:
            raise InputError(
                Option("conv"),
                f" is called as layer(x, edge_index) with x of shape (nodes, {channels}), "
                f"and must keep that shape, but: {error}",
            ) from error
        self.layer.train()

    def reset_parameters(self) -> None:
        reset(self.layer)

    def forward(self, x: Tensor, edge_index: Tensor, **arguments: Tensor) -> Tensor:
        if "edge_weight" in arguments and "edge_weight" not in self.argument_names:
            name = type(self.layer).__name__
            warnings.warn(f"{name} takes no edge_weight, so the edges' weights are not used", stacklevel=1)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        accepted = {name: arguments[name] for name in arguments.keys() & self.argument_names}
        with torch.autocast(x.device.type, enabled=False):  # Most layers would sum a hub's messages in bf16.
            return x + F.elu(self.layer(x, edge_index, **accepted))


def instantiate_module(
    factory: Callable[..., torch.nn.Module], setting: str, channels: int, **sizes: int
) -> torch.nn.Module:
    """Call `factory` with whichever of `channels`, `in_channels`, `out_channels` and `sizes` it names.

    A function of one argument, such as `lambda c: ...`, gets `channels` regardless of the parameter's name.
    """
    sizes |= dict.fromkeys(("channels", "in_channels", "out_channels"), channels)
    signature = inspect.signature(factory)
    arguments = {name: sizes[name] for name in signature.parameters if name in sizes}
    if (
        inspect.isfunction(factory)
        and not arguments
        and factory.__code__.co_argcount == 1
        and not factory.__defaults__
    ):
        return factory(channels)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            Option(setting), f" needs more than sizes ({error}): give a function of `channels` that makes it"
        ) from None
    return factory(**arguments)
