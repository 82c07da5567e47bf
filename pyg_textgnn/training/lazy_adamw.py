import torch
from torch import Tensor
from torch.optim.adamw import adamw

BETAS = (0.9, 0.999)
EPS = 1e-8
BLOCK_ENTRIES = 2**20
_MIN_FACTOR = 1e-20  # Smaller factors are negligible, and denormal ones are slow.


class LazyAdamW(torch.optim.Optimizer):
    """AdamW for an embedding table. With sparse gradients, a step computes only on the rows that have one.

    Unlike under `SparseAdam`, a row without a gradient still gets momentum updates. They are
    accumulated in a few scalars for each row, and applied by :meth:`apply_deferred_updates`, which must be
    called before the row is read. The sum is exact where the root of the second moment is far above or below
    Adam's epsilon, and within about 10% of the update where the two are similar.

    A skipped step moves a row by `rate * a * mean / (sqrt(b * square / correction) + eps)`, where `a` and `b`
    are the decay factors of its two moments. These two are the state's `decay`. Its `owed` is three sums over
    the skipped steps: `relative_decay`, the relative change by weight decay; `unscaled`, of `rate * a`; and
    `scaled`, of `rate * a * sqrt(correction / b)`. Together the steps are `scaled * mean / (sqrt(square) +
    eps * scaled / unscaled)`.
    """

    def __init__(self, table: Tensor, lr: float, weight_decay: float) -> None:
        super().__init__([table], {"lr": lr, "weight_decay": weight_decay})
        self.table = table

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        table = self.table
        state = self.state[self.table]
        if table.grad is None:
            return
        if not state:
            state.update(
                count=table.new_zeros(()), mean=torch.zeros_like(table), square=torch.zeros_like(table)
            )
        if table.grad.is_sparse:
            self._step_rows(*_get_sparse_rows(table.grad))
        else:
            if "owed" in state:  # Sparse gradients have turned dense.
                self.apply_deferred_updates()
                for name, decay in zip(("mean", "square"), state.pop("decay"), strict=True):
                    state[name] *= decay[:, None]
                del state["owed"]
            self._apply_adamw(table, table.grad, state["mean"], state["square"])
        state["count"] += 1

    @torch.no_grad()
    def apply_deferred_updates(self, rows: Tensor | None = None) -> None:
        """Apply the accumulated updates of `rows`, or of all rows if it is None."""
        state = self.state[self.table]
        if "owed" not in state:
            return
        deferred = state["owed"]
        rows = (
            torch.arange(len(self.table), device=deferred.device)
            if rows is None
            else _get_unique(rows.flatten())
        )
        relative_decay, unscaled, _ = deferred
        rows = rows[(unscaled[rows] > 0) | (relative_decay[rows] < 0)]
        for block in rows.split(max(1, BLOCK_ENTRIES // self.table.size(1))):
            relative_decay, unscaled, scaled = deferred[:, block, None]
            denominator = state["square"].index_select(0, block).add_(_MIN_FACTOR**1.5).sqrt_()
            denominator += EPS * scaled / unscaled.clamp(min=_MIN_FACTOR**1.5)
            update = state["mean"].index_select(0, block).mul_(-scaled).div_(denominator)
            if self.param_groups[0]["weight_decay"]:
                update.addcmul_(self.table.index_select(0, block), relative_decay)
            self.table.index_add_(0, block, update)
        deferred[:, rows] = 0

    def update_before_lookup(self, embedding: torch.nn.Module, arguments: tuple[Tensor]) -> None:
        """A forward pre-hook for the table's `Embedding`."""
        self.apply_deferred_updates(*arguments)

    def _step_rows(self, rows: Tensor, grad: Tensor) -> None:
        table = self.table
        state = self.state[self.table]
        if "owed" not in state:
            state.update(decay=table.new_ones(2, len(table)), owed=table.new_zeros(3, len(table)))
        decay = state["decay"]
        deferred = state["owed"]
        full_tensors = (table, state["mean"], state["square"])
        weight, exp_avg, exp_avg_sq = parts = [tensor.index_select(0, rows) for tensor in full_tensors]
        exp_avg_decay, exp_avg_sq_decay = decay[:, rows, None]
        self._apply_adamw(weight, grad, exp_avg.mul_(exp_avg_decay), exp_avg_sq.mul_(exp_avg_sq_decay))
        for tensor, part in zip(full_tensors, parts, strict=True):
            tensor.index_copy_(0, rows, part)

        group = self.param_groups[0]
        count = float(state["count"]) + 1
        decay.mul_(decay.new_tensor(BETAS)[:, None]).clamp_(min=_MIN_FACTOR)
        (relative_decay, unscaled, scaled) = deferred
        (a, b) = decay
        if decay_rate := group["lr"] * group["weight_decay"]:
            deferred.mul_(1 - decay_rate)
            relative_decay -= decay_rate
        step_size = group["lr"] / (1 - BETAS[0] ** count)
        unscaled.add_(a, alpha=step_size)
        scaled.addcmul_(a, b.rsqrt(), value=step_size * (1 - BETAS[1] ** count) ** 0.5)
        decay.index_fill_(1, rows, 1)
        deferred.index_fill_(1, rows, 0)

    def _apply_adamw(self, weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
        adamw(
            params=[weight],
            grads=[grad.contiguous()],
            exp_avgs=[exp_avg],
            exp_avg_sqs=[exp_avg_sq],
            max_exp_avg_sqs=[],
            state_steps=[self.state[self.table]["count"].clone()],
            fused=True,
            lr=self.param_groups[0]["lr"],
            weight_decay=self.param_groups[0]["weight_decay"],
            beta1=BETAS[0],
            beta2=BETAS[1],
            eps=EPS,
            amsgrad=False,
            maximize=False,
        )


def _is_increasing(index: Tensor) -> bool:
    return bool((index[1:] > index[:-1]).all())


def _get_unique(index: Tensor) -> Tensor:
    return index if _is_increasing(index) else index.unique()


def _get_sparse_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse gradient's rows and their values. One lookup of distinct words needs no coalescing."""
    grad = grad if _is_increasing(grad._indices()[0]) else grad.coalesce()
    return grad._indices()[0], grad._values()
