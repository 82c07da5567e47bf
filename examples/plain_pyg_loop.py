"""Train the network with PyG's `DataLoader` and a custom loop. This takes seconds, with no download.

The generated reports of a match differ in word order only, so the model depends on the directed edges.
"""

import random

import torch
import torch.nn.functional as F
from torch_geometric.loader import DataLoader

from pyg_textgnn import TextGNNClassifier

OPPONENTS = ["leeds", "porto", "lyon", "ajax", "genoa", "basel"]
VERBS = ["beat", "defeated", "outplayed", "routed"]
FILLERS = ["on", "sunday", "at", "home", "again", "in", "the", "rain", "last", "night"]


def generate_report(won, rng):
    sides = ["united", rng.choice(OPPONENTS)]
    winner, loser = sides if won else reversed(sides)
    before, after = (rng.sample(FILLERS, rng.randint(0, 5)) for _ in range(2))
    return " ".join([*before, winner, rng.choice(VERBS), loser, *after])


rng = random.Random(0)
labels = rng.choices(["won", "lost"], k=800)
texts = [generate_report(label == "won", rng) for label in labels]

# `build` trains nothing. It returns the untrained network and graphs with its input features.
clf = TextGNNClassifier(edges=["sequential:directed", "passage"], hidden_channels=32, positions=False)
parts = clf.build(texts[:600], labels[:600])
train_loader = DataLoader(parts.dataset, batch_size=32, shuffle=True)
test_loader = DataLoader(parts.graphs(texts[600:], labels[600:]), batch_size=100)

torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = parts.network.to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for epoch in range(1, 6):
    model.train()
    for batch in train_loader:
        optimizer.zero_grad()
        # The model moves the batch to its device.
        F.cross_entropy(model(batch), batch.y.to(device)).backward()
        optimizer.step()

    model.eval()
    with torch.no_grad():
        correct = torch.cat([model(batch).argmax(dim=1).cpu() == batch.y for batch in test_loader])
    print(f"accuracy after epoch {epoch}: {correct.float().mean():.2f}")
