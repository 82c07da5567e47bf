from collections.abc import Iterator, Sequence

import numpy as np

from pyg_textgnn.graph.edge_type import Edges, EdgeType, register_edge_type
from pyg_textgnn.graph.plugins import EncodedDocuments
from pyg_textgnn.text import Document
from pyg_textgnn.utils.validation import check_integer

_MAX_SAMPLE_PAIRS = 15_000_000  # Bounds the memory of `fit` for any corpus size.


@register_edge_type
class PMI(EdgeType):
    """Links nearby tokens whose words have positive pointwise mutual information in the training texts.

    The weight is the normalized PMI `log(p(a, b) / (p(a) p(b))) / -log p(a, b)`, which is at most 1. Unknown
    words get no edges.

    Args:
        size: The maximum distance between linked tokens.
        min_count: The minimum number of co-occurrences of a word pair.
    """

    weighted = True

    def __init__(self, size: int = 3, min_count: int = 2) -> None:
        self.size = check_integer(size, f"The size of the edge type {self.name!r}", 1)
        self.min_count = check_integer(min_count, f"The min_count of the edge type {self.name!r}", 1)

    def get_forward_degree(self, token_count: int) -> int:
        return self.size

    def fit(self, documents: Sequence[Document]) -> None:
        is_private = isinstance(documents, EncodedDocuments) and documents.private
        group_ids = documents.corpus.duplicate_groups if is_private else None  # type: ignore[attr-defined]
        no_keys = np.zeros(0, np.int64)
        document_keys = [no_keys]
        group_keys: dict[int, np.ndarray] = {}  # The distinct pairs of each group of near-duplicates.
        budget = _MAX_SAMPLE_PAIRS
        for index in np.random.default_rng(0).permutation(len(documents)):
            ids = documents[index].ids
            pairs_per_token = max(min(self.size, len(ids)), 3)
            ids = ids[: budget // pairs_per_token]
            document_keys.append(np.concatenate([no_keys, *self._iter_pair_keys(ids)]))
            if group_ids is not None:
                group_id = group_ids[index]
                group_keys[group_id] = np.union1d(group_keys.get(group_id, no_keys), document_keys[-1])
            budget -= len(ids) * pairs_per_token
            if budget < pairs_per_token:
                break
        keys = np.concatenate(document_keys)
        keys, counts = np.unique(keys[keys >> 32 > 0], return_counts=True)  # Id 0 is the unknown word.
        low_ids = keys >> 32
        high_ids = keys & 0xFFFFFFFF
        total = 2 * int(counts.sum())  # Each pair counts in both orders.
        marginal = np.bincount(np.concatenate([low_ids, high_ids]), np.tile(counts, 2)) / max(total, 1)
        joint = np.where(low_ids == high_ids, 2 * counts, counts) / total
        pmi = np.log(joint / (marginal[low_ids] * marginal[high_ids]))
        is_kept = (pmi > 1e-9) & (counts >= self.min_count)
        if is_private:
            pairs, group_counts = np.unique(
                np.concatenate([no_keys, *group_keys.values()]), return_counts=True
            )
            is_kept &= np.isin(keys, pairs[group_counts > 1])
        self.keys_ = keys[is_kept]
        self.weights_ = (pmi[is_kept] / -np.log(joint[is_kept])).astype(np.float32)

    def __call__(self, document: Document) -> list[Edges]:
        edges = []
        for distance, keys in enumerate(self._iter_pair_keys(document.ids) if len(self.keys_) else (), 1):
            indices = self.keys_[:-1].searchsorted(keys)
            source = (self.keys_[indices] == keys).nonzero()[0]
            edges.append(Edges(source, source + distance, self.weights_[indices[source]], both_ways=True))
        return edges

    def _iter_pair_keys(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the int64 keys of the unordered word pairs at distance 1, 2 and so on."""
        for distance in range(1, min(self.size + 1, len(ids))):
            left, right = ids[:-distance], ids[distance:]
            yield np.minimum(left, right) << 32 | np.maximum(left, right)
