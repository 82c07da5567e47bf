from collections import defaultdict
from itertools import product

from pyg_textgnn.graph.edge_type import Edges, EdgeType, register_edge_type
from pyg_textgnn.text import Document

MAX_UNSHARED_TOKENS = 8  # Per text. The bound keeps the number of substitution edges constant.


@register_edge_type
class SharedWord(EdgeType):
    """Links the two texts of a pair, in both directions. The cost is linear.

    `shared_word` links the k-th occurrence of a word in one text to its k-th occurrence in the other, or to
    the last one if there are fewer. If the texts differ in only a few tokens, `substitution` links each of
    those to each of the other text.
    """

    names = ("shared_word", "substitution")

    def __call__(self, document: Document) -> dict[str, Edges]:
        tokens = document.tokens
        shared_words = set(tokens[: document.pair_start]).intersection(tokens[document.pair_start :])
        # The token indices in each text, by word. All unshared words have the key None.
        occurrences: dict[str | None, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for index, token in enumerate(tokens):
            occurrences[token if token in shared_words else None][index >= document.pair_start].append(index)
        unshared = occurrences.pop(None, ([], []))
        source = []
        target = []
        for first, second in occurrences.values():
            source += first + first[-1:] * (len(second) - len(first))
            target += second + second[-1:] * (len(first) - len(second))
        edges = {"shared_word": Edges(source, target, both_ways=True)}
        if max(map(len, unshared)) <= MAX_UNSHARED_TOKENS:
            edges["substitution"] = Edges.from_pairs(product(*unshared), both_ways=True)
        return edges
