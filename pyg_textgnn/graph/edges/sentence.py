from pathlib import Path

import numpy as np

from pyg_textgnn.graph.edge_type import Edges, EdgeType, register_edge_type
from pyg_textgnn.text import Document, TokenizedCorpus
from pyg_textgnn.utils.arrays import Append, concatenate_ranges, store_arrays


@register_edge_type
class Sentence(EdgeType):
    """Adds a virtual node per sentence, linked to its words, the adjacent sentences and PASSAGE."""

    names = ("sentence_word", "sentence_next", "sentence_passage")

    def num_virtual_nodes(self, document: Document) -> int:
        return len(document.sentence_ptr) - 1

    def __call__(self, document: Document) -> dict[str, Edges]:
        words = np.arange(len(document))
        sentences = len(document) + np.arange(self.num_virtual_nodes(document))
        return {
            "sentence_word": Edges(words, sentences.repeat(np.diff(document.sentence_ptr)), both_ways=True),
            "sentence_next": Edges(sentences[:-1], sentences[1:], both_ways=True),
            "sentence_passage": Edges(sentences, Edges.PASSAGE, both_ways=True),
        }


class SentenceStore:
    """The `EdgeStore` of :class:`Sentence`. It stores only the boundaries, and builds the edges per batch.

    Attributes:
        virtual_counts: The number of sentences of each document.
    """

    def __init__(self, corpus: TokenizedCorpus, directory: Path | None) -> None:
        def write_boundaries(append: Append) -> None:
            for index in range(len(corpus)):
                sentence_ptr = corpus.get_document(index).sentence_ptr
                append("ptr", sentence_ptr)
                append("counts", len(sentence_ptr) - 1)

        arrays = store_arrays(directory, {"ptr": np.int32, "counts": np.int64}, write_boundaries)
        self.virtual_counts = np.array(arrays["counts"])
        self._sentence_ptrs = arrays["ptr"]  # Concatenated over the documents.
        self._starts = self.virtual_counts.cumsum() - self.virtual_counts + np.arange(len(corpus))

    def gather_edges(
        self, indices: np.ndarray, ptr: np.ndarray, lengths: np.ndarray, first_virtual: np.ndarray
    ) -> list[list[Edges]]:
        """Return the edges of a batch for each type name. See `EdgeStore.gather_edges` for the arguments."""
        counts = self.virtual_counts[indices]
        rows = concatenate_ranges(self._starts[indices], counts)
        sizes = self._sentence_ptrs[rows + 1] - self._sentence_ptrs[rows]
        sentences = concatenate_ranges(first_virtual, counts)
        passages = (ptr[1:] - 1).repeat(counts)
        predecessors = sentences[:-1][passages[:-1] == passages[1:]]
        pairs = [
            (concatenate_ranges(ptr[:-1], lengths), sentences.repeat(sizes)),
            (predecessors, predecessors + 1),
            (sentences, passages),
        ]
        return [[Edges(source, target), Edges(target, source)] for source, target in pairs]
