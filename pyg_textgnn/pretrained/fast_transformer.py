"""Faster implementations of a transformer's operations, substituted through `TorchFunctionMode`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyg_textgnn.ops import Int16Linear, dropout, linear
from pyg_textgnn.utils.device import get_autocast_dtype

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


class FastTransformerMode(TorchFunctionMode):
    """A context that dispatches attention, dropout and fp32 linear layers to their fastest implementation.

    Attention dropout is disabled. On a CPU it takes longer than the attention itself, and it is also disabled
    on a GPU so that training is equivalent on both.

    Args:
        int16_linear: If given, it computes the linear layers, whose weights must be constant.
    """

    def __init__(self, int16_linear: Int16Linear | None = None) -> None:
        super().__init__()
        self.replacements = _REPLACEMENTS | {F.linear: int16_linear or _apply_linear}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self.replacements.get(func, func)(*args, **(kwargs or {}))


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.is_cpu or get_autocast_dtype(query) != torch.bfloat16 or is_causal or enable_gqa:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    # The fused CPU kernel gains nothing from bf16, whereas separate matrix products use oneDNN, which does.
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, torch.finfo(scores.dtype).min)
        scores += attn_mask.to(scores.dtype)
    return scores.softmax(dim=-1) @ value


def _apply_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return dropout(input, p, training)


def _apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # With AVX2, torch's matrix product is near the processor's peak and beats both alternatives.
    if not (HAS_ONEDNN and input.is_cpu) or get_autocast_dtype(weight) != torch.float32:
        return F.linear(input, weight, bias)
    if not torch.is_grad_enabled():  # oneDNN reads a large weight without transposing it first.
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return linear(input.reshape(-1, input.size(-1)), weight, bias).view(*input.shape[:-1], len(weight))


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.scaled_dot_product_attention: _compute_attention,
    F.dropout: _apply_dropout,
}


class SharedLookup(TorchFunctionMode):
    """A context in which all lookups in an embedding read from one gathered copy of the required rows.

    The backward pass then materializes the dense gradient of the table once, instead of once per lookup.

    Args:
        table: The embedding.
        rows: The sorted ids that will be looked up, of shape `[num_rows]`.
    """

    def __init__(self, table: torch.nn.Embedding, rows: Tensor) -> None:
        super().__init__()
        self.weight = table.weight
        self.rows = rows
        self.gathered = F.embedding(rows, table.weight, table.padding_idx)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.embedding and args[1] is self.weight:
            return F.embedding(torch.searchsorted(self.rows, args[0].contiguous()), self.gathered)
        return func(*args, **(kwargs or {}))
