"""The optimizers of a network, and their learning-rate schedule."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_textgnn.training.lazy_adamw import LazyAdamW
from pyg_textgnn.training.muon import Muon

MUON_LR_RATIO = 4.0
MUON_MIN_WIDTH = 32  # Narrower matrices are trained with AdamW.
# For smaller embeddings, dense updates are faster than lazy ones. With 50,000 x 300 entries, lazy updates
# halve the step time on short texts.
LAZY_MIN_ENTRIES = 3_000_000


@dataclass(frozen=True)
class Schedule:
    """The learning rate rises over the fraction `warmup` of all steps, and follows a cosine to 0.

    With a `patience`, training stops after that many epochs without a better validation score, and keeps the
    best epoch. With None it runs all epochs and keeps the last. `optimizer` is `"adam"`, or `"muon"` to train
    the hidden matrices with :class:`Muon` and the rest with Adam. A pretrained encoder always has Adam, at
    `encoder_lr`.
    """

    lr: float
    epochs: int
    batch_size: int
    patience: int | None
    optimizer: str = "adam"
    warmup: float = 0.0
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    encoder_lr: float | None = None


class Optimizer:
    """Updates `network`, whose last layer is named `classify`, for `num_steps` steps."""

    def __init__(self, network: torch.nn.Module, schedule: Schedule, num_steps: int) -> None:
        self.schedule = schedule
        self.num_steps = num_steps
        self.embeddings: list[torch.nn.Embedding] = []
        encoder_weights: list[Tensor] = []
        muon_weights: list[Tensor] = []
        adam_weights: list[Tensor] = []
        for name, weight in network.named_parameters():
            if not weight.requires_grad:
                continue
            parent = network.get_submodule(name.rpartition(".")[0])
            is_matrix = weight.dim() > 1 and min(weight.shape[-2:]) >= MUON_MIN_WIDTH
            if name.startswith("encoder."):
                encoder_weights.append(weight)
            elif isinstance(parent, torch.nn.Embedding):
                self.embeddings.append(parent)
            elif schedule.optimizer == "muon" and is_matrix and not name.startswith("classify."):
                muon_weights.append(weight)
            else:
                adam_weights.append(weight)

        # A checkpoint identifies the optimizers by their order.
        decay = schedule.weight_decay
        adam = torch.optim.AdamW(adam_weights, schedule.lr, weight_decay=decay, fused=True)
        self.tables = [LazyAdamW(module.weight, schedule.lr, decay) for module in self.embeddings]
        self.optimizers: list[torch.optim.Optimizer] = [adam, *self.tables]
        if muon_weights:
            self.optimizers.append(Muon(muon_weights, MUON_LR_RATIO * schedule.lr, decay))
        if encoder_weights:
            self.optimizers.append(
                torch.optim.AdamW(
                    encoder_weights, schedule.encoder_lr or schedule.lr, weight_decay=decay, fused=True
                )
            )

    def get_lr_factor(self, step: int) -> float:
        """Return the fraction of the peak learning rate at step `step`."""
        warmup_factor = min(1.0, (step + 1) / max(1.0, self.schedule.warmup * self.num_steps))
        return warmup_factor * (1 + math.cos(math.pi * step / self.num_steps)) / 2

    def step(self, step: int) -> None:
        self.apply_gradients(self.get_lr_factor(step))

    def apply_gradients(self, lr_factor: float | Tensor) -> None:
        """Update the weights and clear the gradients. With a device tensor, a CUDA graph can capture this."""
        is_cuda = isinstance(lr_factor, Tensor) and lr_factor.is_cuda and torch.backends.cuda.is_built()
        is_capturing = is_cuda and torch.cuda.is_current_stream_capturing()
        for optimizer in self.optimizers:
            group = optimizer.param_groups[0]
            group["lr"] = lr_factor * optimizer.defaults["lr"]
            group["capturable"] = is_capturing  # torch warns if this is set outside a capture.
            optimizer.step()
            optimizer.zero_grad()

    @contextmanager
    def use_sparse_embeddings(self, enabled: bool = True) -> Iterator[None]:
        """On the CPU, update only the rows of each large embedding that a batch uses.

        Deferred updates of the other rows are applied at lookup, and when the context exits.
        """
        with ExitStack() as stack:
            for module, adam in zip(self.embeddings, self.tables, strict=True):
                if not (enabled and module.weight.is_cpu and module.weight.numel() >= LAZY_MIN_ENTRIES):
                    adam.apply_deferred_updates()  # The run may have been resumed from one on a CPU.
                    continue
                stack.callback(setattr, module, "sparse", module.sparse)
                module.sparse = True
                stack.enter_context(module.register_forward_pre_hook(adam.update_before_lookup))
                stack.callback(adam.apply_deferred_updates)
            yield

    def get_state_tensors(self) -> dict[str, Tensor]:
        return {
            f"{i}.{weight}.{name}": tensor
            for i, optimizer in enumerate(self.optimizers)
            for weight, state in optimizer.state_dict()["state"].items()
            for name, tensor in state.items()
        }

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        for key, tensor in tensors.items():
            i, weight, name = key.split(".")
            states[int(i)]["state"].setdefault(int(weight), {})[name] = tensor
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
