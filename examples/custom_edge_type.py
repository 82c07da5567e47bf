"""Define an edge type, and train with it and without it. This takes seconds and downloads nothing.

The generated reviews name a good and a bad quality, and negate one of them. Both classes use the same words
equally often, so a model must know which word the "not" belongs to, and that word is never its neighbour.
"""

import random

from pyg_textgnn import Edges, TextGNNClassifier, register_edge_type


@register_edge_type
def negation(document):
    """Link each "not" to the rest of its clause."""
    pairs, negation_index = [], None
    for i, token in enumerate(document.tokens):
        if token in (",", "."):
            negation_index = None
        elif token == "not":
            negation_index = i
        elif negation_index is not None:
            pairs.append((negation_index, i))
    return Edges.from_pairs(pairs)


QUALITIES = {"praise": ["funny", "moving", "clever", "fresh"], "blame": ["dull", "silly", "slow", "stale"]}
FILLERS = ["really", "quite", "truly", "honestly", "always", "exactly"]


def generate_review(label, rng):
    """Generate a review that asserts a quality of class `label` and negates one of the other class."""
    clauses = []
    for kind, qualities in QUALITIES.items():
        subject, modifier = rng.choice(["plot", "cast", "ending"]), "indeed" if kind == label else "not"
        fillers = " ".join(rng.sample(FILLERS, rng.randint(3, 6)))
        clauses.append(f"the {subject} is {modifier} {fillers} {rng.choice(qualities)}")
    rng.shuffle(clauses)
    return ", ".join(clauses) + "."


rng = random.Random(0)
labels = rng.choices(list(QUALITIES), k=800)
texts = [generate_review(label, rng) for label in labels]

for edges in (["sequential"], ["sequential", "negation"]):
    # Disable the scan, the linear model and position features, so that only edges relate the words.
    clf = TextGNNClassifier(edges=edges, num_steps=1, sweep=[], lexical=False, positions=False, epochs=3)
    clf.fit(texts[:600], labels[:600])
    print(f"accuracy with {' + '.join(edges)}: {clf.score(texts[600:], labels[600:]):.2f}")

print(texts[-1])
print(clf.explain(texts[-1:])[0])
