"""TextING (Zhang et al., 2020) with the public API: python examples/texting.py CORPUS_DIR VECTORS [EPOCHS]

CORPUS_DIR has a train and a test file. A 10% validation split selects the best epoch. Unlike in the
authors' code, edges have no weights, stop words are kept, and the run is short, with cosine decay.
"""

import copy
import sys

import torch
from sklearn.model_selection import train_test_split
from torch_geometric.utils import scatter

from pyg_textgnn import TextGNNClassifier
from pyg_textgnn.io import read_labelled


class GatedMeanAndMax(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = torch.nn.Linear(channels, 1)
        self.value = torch.nn.Linear(channels, channels)

    def forward(self, x, index, dim_size):
        x = self.gate(x).sigmoid() * self.value(x).tanh()
        return scatter(x, index, 0, dim_size, "mean") + scatter(x, index, 0, dim_size, "max")


@torch.no_grad()
def compute_accuracy(network, dataset):
    batches = map(dataset.collate, torch.arange(len(dataset)).split(128))
    return sum((network(batch).argmax(1).cpu() == batch.y).sum().item() for batch in batches) / len(dataset)


train, test = (read_labelled(sys.argv[1], split=split) for split in ("train", "test"))
texts, validation_texts, y, validation_y = train_test_split(
    train.records, train.labels, test_size=0.1, random_state=0
)
graph_settings = {
    "edges": ["window:2"],
    "merge_words": True,
    "vectors": sys.argv[2],
    "freeze_embeddings": True,
}
network_settings = {"hidden_channels": 96, "num_steps": 2, "share_steps": True, "readout": GatedMeanAndMax}
parts = TextGNNClassifier("passage", input_dropout=0.5, **graph_settings, **network_settings).build(texts, y)

torch.manual_seed(0)
epochs = int(sys.argv[3]) if len(sys.argv) > 3 else 12
optimizer = torch.optim.Adam(parts.network.parameters(), lr=0.003)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
scores = []
for epoch in range(1, epochs + 1):
    parts.network.train()
    for batch in map(parts.dataset.collate, torch.randperm(len(texts)).split(64)):
        optimizer.zero_grad()
        logits = parts.network(batch)
        torch.nn.functional.cross_entropy(logits, batch.y.to(logits.device)).backward()
        optimizer.step()
    schedule.step()
    scores.append(compute_accuracy(parts.network.eval(), parts.graphs(validation_texts, validation_y)))
    print(f"validation accuracy after epoch {epoch}: {scores[-1]:.4f}", file=sys.stderr)
    if scores[-1] == max(scores):
        best_network = copy.deepcopy(parts.network)
test_accuracy = compute_accuracy(best_network, parts.graphs(test.records, test.labels))
print(f"test accuracy of the best epoch: {test_accuracy:.4f}")
