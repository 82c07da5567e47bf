"""The gradients that training computes. Run as a module, this is one rank of a real process group."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from pyg_textgnn.training.optimizer import Optimizer
from pyg_textgnn.utils import distributed
from tests.estimators.tasks import CLASSIFIER_FACTORIES, make_gnn_classifier, make_task

# Batches of 8, 8 and 1, so that one of two ranks gets an empty shard of the last.
TEXTS, LABELS = make_task(17)


def compute_step_gradients(kind, **settings):
    """Return each step's flattened gradients and the losses, without updating the weights."""
    rows = []

    def record_gradients(optimizer, step):
        weights = [
            weight
            for inner_optimizer in optimizer.optimizers
            for weight in inner_optimizer.param_groups[0]["params"]
        ]
        rows.append(torch.cat([weight.grad.to_dense().flatten() for weight in weights]))
        for inner_optimizer in optimizer.optimizers:
            inner_optimizer.zero_grad(set_to_none=False)

    model = CLASSIFIER_FACTORIES[kind](dropout=0, precision="fp32", class_weight={"food": 3}, **settings)
    with patch.object(Optimizer, "step", record_gradients), patch("pyg_textgnn.ops.dropout", lambda x, *_: x):
        (entry,) = model.fit(TEXTS, LABELS, make_task(1, seed=1)).history_
    return {
        f"{kind} gradients": torch.stack(rows),
        f"{kind} losses": torch.tensor([entry["loss"], entry["val_loss"]]),
    }


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    with distributed.join_process_group("cpu"):
        results = compute_step_gradients("default") | compute_step_gradients("han")
        with patch("pyg_textgnn.training.step_runner.get_node_budget", lambda device: 25):
            results |= compute_step_gradients("passage")
        model = make_gnn_classifier(random_state=None).fit(
            TEXTS, LABELS, checkpoint=output_directory / f"checkpoint-{distributed.get_rank()}"
        )
        model.save(output_directory / f"model-{distributed.get_rank()}")
        results["probabilities"] = torch.from_numpy(model.predict_proba(TEXTS))
        save_file(results, output_directory / f"results-{distributed.get_rank()}")
