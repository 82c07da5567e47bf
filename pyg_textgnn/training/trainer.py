"""The training loop of every network."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from tqdm.auto import tqdm

from pyg_textgnn.labels.target import Target
from pyg_textgnn.storage.checkpoint import Checkpoint
from pyg_textgnn.training.cuda_graphs import DeviceStepRunner, can_keep_corpus_on_device
from pyg_textgnn.training.optimizer import Optimizer, Schedule
from pyg_textgnn.training.step_runner import LabeledBatchSource, StepRunner
from pyg_textgnn.utils import distributed
from pyg_textgnn.utils.batching import BatchSource, run_inference
from pyg_textgnn.utils.device import enable_autocast
from pyg_textgnn.utils.errors import InputError, Option
from pyg_textgnn.utils.rng import isolate_rng

logger = logging.getLogger("pyg_textgnn")

CHECKPOINT_SECONDS = 60
REPORT_STEPS = 20  # Reading the loss synchronizes the GPU, so it is read once in this many steps.


@dataclass
class _Progress:
    """The non-tensor state for resuming. Each step's seed derives from its index."""

    step: int = 0
    epoch_loss: float = 0.0
    epoch_seconds: float = 0.0
    best_epoch: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


class Trainer:
    """Trains `network` in place, and with early stopping restores the weights of the best epoch."""

    def __init__(
        self,
        network: torch.nn.Module,
        target: Target,
        train: LabeledBatchSource,
        validation: LabeledBatchSource | None,
        schedule: Schedule,
        dtype: torch.dtype,
        seed: int,
        checkpoint: Checkpoint | None = None,
        deterministic: bool = False,
    ) -> None:
        self.network = network
        self.target = target
        self.train = train
        self.validation = validation
        self.schedule = schedule
        self.dtype = dtype
        self.seed = seed
        self.checkpoint = checkpoint
        self.deterministic = deterministic
        self.weights: dict[str, Tensor] = {n: w for n, w in network.named_parameters() if w.requires_grad}
        self.weights |= dict(network.named_buffers())  # Such as a batch norm's averages.
        self.device = next(iter(self.weights.values())).device
        self.steps_per_epoch = math.ceil(len(train.source.sizes) / schedule.batch_size)
        self.optimizer = Optimizer(network, schedule, self.steps_per_epoch * schedule.epochs)
        self.progress = _Progress()
        self.best: dict[str, Tensor] = {}
        if checkpoint is not None and checkpoint.stored is not None:
            self._restore_checkpoint(*checkpoint.stored)
        runner = DeviceStepRunner if can_keep_corpus_on_device(network) else StepRunner
        self.runner = runner(network, target, train, self.optimizer, dtype, seed, deterministic)

    def run(
        self, verbose: bool | None = None, on_epoch: Callable[[dict[str, float]], None] | None = None
    ) -> list[dict[str, float]]:
        """Train, and return one entry for each epoch."""
        history = self.progress.history
        self._save_checkpoint()
        with closing(self.runner):
            while len(history) < self.schedule.epochs and not self._should_stop_early():
                entry = self.train_epoch(verbose)
                history.append(entry | self._validate())
                self._update_best_epoch()
                self._save_checkpoint()
                logger.info("epoch %d: %s", len(history), _format_entry(history[-1]))
                if on_epoch is not None and distributed.get_rank() == 0:
                    on_epoch(dict(history[-1]))
        self.network.load_state_dict(self.best, strict=False)
        self.network.zero_grad()
        self.network.eval()
        return history

    def compute_logits(self, source: BatchSource) -> Tensor:
        """Return the logits of all `source`. They are sharded across ranks."""
        self.network.eval()
        shard = distributed.get_local_shard(np.arange(len(source.sizes)), source.sizes)
        with (
            isolate_rng(self.seed, self.device, self.deterministic),
            enable_autocast(self.dtype, self.device),
        ):
            indices = shard if len(shard) else np.zeros(1, int)
            rows = run_inference(self.network, source, indices, self.device)
        local_rows = source.get_rows(shard)
        out = rows.new_zeros(source.num_rows, rows.size(1))
        out[local_rows] = rows[: len(local_rows)]
        return distributed.all_reduce_sum(out)

    def train_epoch(self, verbose: bool | None) -> dict[str, float]:
        """Run the remaining steps of the current epoch."""
        progress = self.progress
        sizes = self.train.source.sizes
        epoch, completed_steps = divmod(progress.step, self.steps_per_epoch)
        order = np.random.default_rng([self.seed, epoch]).permutation(len(sizes))
        batches = np.split(order, range(self.schedule.batch_size, len(sizes), self.schedule.batch_size))
        cumulative_tokens = np.cumsum([sizes[batch].sum() for batch in batches])
        disable_bar = True if distributed.get_rank() else None if verbose is None else not verbose
        progress_bar = tqdm(
            desc=f"epoch {epoch + 1}",
            total=len(batches),
            initial=completed_steps,
            leave=False,
            disable=disable_bar,
        )
        self.network.train()
        last_report_time = last_checkpoint_time = time.perf_counter()
        with progress_bar, closing(self.runner.run_steps(batches[completed_steps:], progress.step)) as steps:
            for step_number in range(completed_steps + 1, len(batches) + 1):
                self._run_step(steps)
                progress_bar.update()
                if step_number % REPORT_STEPS and step_number < len(batches):
                    continue
                loss_sum = distributed.all_reduce_sum(self.runner.loss_sum)
                progress.epoch_loss += float(loss_sum) / distributed.get_world_size()
                self.runner.loss_sum.zero_()
                if not math.isfinite(progress.epoch_loss):
                    raise InputError(
                        f"the loss stopped being finite in epoch {epoch + 1}", *self._get_lr_advice()
                    )
                progress.epoch_seconds += time.perf_counter() - last_report_time
                last_report_time = time.perf_counter()
                tokens_per_second = cumulative_tokens[step_number - 1] / progress.epoch_seconds
                progress_bar.set_postfix_str(
                    f"loss {progress.epoch_loss / step_number:.3f}, {tokens_per_second:,.0f} tokens/s", False
                )
                if last_report_time - last_checkpoint_time > CHECKPOINT_SECONDS and step_number < len(
                    batches
                ):
                    self._save_checkpoint()
                    last_checkpoint_time = last_report_time
        entry = {"epoch": epoch + 1, "loss": progress.epoch_loss / len(batches)}
        entry |= {"seconds": progress.epoch_seconds, "tokens_per_second": float(tokens_per_second)}
        progress.epoch_loss = progress.epoch_seconds = 0.0
        return entry

    def _run_step(self, steps: Iterator[None]) -> None:
        next(steps)
        self.progress.step += 1

    def _get_lr_advice(self) -> list[str | Option]:
        advice: list[str | Option] = [": try a lower ", Option("lr")]
        if any(name.startswith("encoder.") for name in self.weights):
            advice += [" or ", Option("encoder_lr")]
        return advice

    def _validate(self) -> dict[str, float]:
        if self.validation is None:
            return {}
        source, y, weight = self.validation
        logits = self.compute_logits(source).cpu()
        losses = self.target.compute_losses(logits, torch.from_numpy(y)).numpy()
        return {
            "val_loss": float(np.average(losses, weights=weight)),
            "val_score": self.target.score_outputs(logits.numpy(), y, weight),
        }

    def _update_best_epoch(self) -> None:
        progress = self.progress
        last = progress.history[-1]
        best = progress.history[progress.best_epoch - 1]
        # A single total norm needs only one GPU synchronization.
        trainable_weights = [weight for weight in self.weights.values() if weight.requires_grad]
        if not get_total_norm(trainable_weights).isfinite():
            raise InputError("the weights stopped being finite", *self._get_lr_advice())
        if self.validation is None or self.schedule.patience is None:
            progress.best_epoch = len(progress.history)
        elif (last["val_score"], -last["val_loss"]) >= (best["val_score"], -best["val_loss"]):
            progress.best_epoch = len(progress.history)
            self.best = {name: weight.detach().clone() for name, weight in self.weights.items()}

    def _should_stop_early(self) -> bool:
        patience, progress = self.schedule.patience, self.progress
        return patience is not None and len(progress.history) - progress.best_epoch >= patience

    def _save_checkpoint(self) -> None:
        if self.checkpoint is not None and distributed.get_rank() == 0:
            sections = {
                "weights": self.weights,
                "best": self.best,
                "optimizer": self.optimizer.get_state_tensors(),
            }
            tensors = {
                f"{section}/{name}": t.detach()
                for section, named_tensors in sections.items()
                for name, t in named_tensors.items()
            }
            self.checkpoint.write(asdict(self.progress), tensors)

    def _restore_checkpoint(self, progress: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        sections: dict[str, dict[str, Tensor]] = {"weights": {}, "best": {}, "optimizer": {}}
        for key, tensor in tensors.items():
            section, name = key.split("/")
            sections[section][name] = tensor
        self.progress = _Progress(**progress)
        self.best = sections["best"]
        self.network.load_state_dict(sections["weights"], strict=False)
        self.optimizer.load_state_tensors(sections["optimizer"])
        logger.info("resuming after %d steps", self.progress.step)


def _format_entry(entry: dict[str, float]) -> str:
    text = f"loss {entry['loss']:.3f}, {entry['tokens_per_second']:,.0f} tokens/s"
    if "val_score" in entry:
        text += f", validation loss {entry['val_loss']:.3f} and score {entry['val_score']:.2%}"
    return text
