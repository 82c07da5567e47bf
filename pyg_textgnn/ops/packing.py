"""Packing indices for running a recurrent network over unpadded sequences."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyg_textgnn.utils.device import move_to_device


@dataclass(frozen=True, eq=False)
class Packing:
    """Sequences of N items in all, in *flat* order (one after another) and in *packed* order.

    Packed order is that of `PackedSequence`: every first item, longest sequence first, then every second
    item, and so on. A reversed sequence packs into the same slots, so both directions share each step.
    """

    step_sizes: list[int]  # The sequences still running at each step.
    lengths: Tensor  # (sequences,), zeros allowed.
    sequence: Tensor  # (N,): the sequence of each flat item.
    items: Tensor  # (N, 2): the flat item in each slot, reading forwards and backwards.
    slots: Tensor  # (N, 2): the slot of each flat item, reading forwards and backwards.
    previous: Tensor  # For each slot after the first step, its sequence's slot one step earlier.

    @classmethod
    def build(cls, lengths: np.ndarray) -> Self:
        count = len(lengths)
        sequence = np.repeat(np.arange(count), lengths)
        flat = np.arange(len(sequence))
        steps_left = np.cumsum(lengths)[sequence] - 1 - flat
        step = lengths[sequence] - 1 - steps_left
        rank = np.empty(count, np.int64)
        rank[np.argsort(-lengths, kind="stable")] = np.arange(count)

        sizes = np.bincount(step)
        slots = (np.cumsum(sizes) - sizes)[np.stack([step, steps_left], 1)] + rank[sequence, None]
        items = np.empty_like(slots)
        items[slots[:, 0], 0] = items[slots[:, 1], 1] = flat
        previous = flat[sizes[:1].sum() :] - np.repeat(sizes[:-1], sizes[1:])
        return cls(sizes.tolist(), *map(torch.from_numpy, (lengths, sequence, items, slots, previous)))

    def to(self, device: torch.device | str) -> Self:
        return move_fields(self, device)


def move_fields(record: Any, device: torch.device | str) -> Any:
    """Return a copy of a dataclass, with its tensors and its packings on `device`."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    for name, value in values.items():
        if isinstance(value, Tensor):
            values[name] = move_to_device(value, torch.device(device))
        elif isinstance(value, Packing):
            values[name] = value.to(device)
    return replace(record, **values)
