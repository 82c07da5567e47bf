"""Truncation of documents to a number of subwords."""

from collections.abc import Sequence

from pyg_textgnn.pretrained.encoder import Encoder
from pyg_textgnn.text import Document
from pyg_textgnn.text.tokenizer import divide_budget
from pyg_textgnn.utils.errors import InputError, Option


class SubwordLimit:
    """A `Tokenizer.limit` that keeps the complete tokens within a subword budget.

    Args:
        encoder: The encoder whose subwords are counted.
        max_subwords: The budget, including special tokens.
    """

    def __init__(self, encoder: Encoder, max_subwords: int) -> None:
        self.encoder = encoder
        self.capacity = max_subwords - encoder.special_count
        self.key = (self.capacity, encoder.tokenizer_key)
        if self.capacity <= 0:
            raise InputError(Option("max_pieces"), f" must exceed the {encoder.special_count} special tokens")

    def count_kept_tokens(self, texts: Sequence[Document], keep: str) -> list[int]:
        """Return how many tokens to keep at the `"head"` or `"tail"` of one text, or of each of a pair."""
        capacities = [self.capacity]
        if len(texts) == 2:
            prefixes = [text.slice_tokens(0, self.capacity) for text in texts]
            sizes = [len(ids) for ids, _ in self.encoder.tokenize_documents(prefixes)]
            capacities = divide_budget(self.capacity - len(self.encoder.separator), sizes, "max_pieces")
        return [self._count_fitting(text, keep, size) for text, size in zip(texts, capacities, strict=True)]

    def _count_fitting(self, document: Document, keep: str, capacity: int) -> int:
        count = min(len(document), capacity + 1)  # Avoids tokenizing all of a long text.
        has_overflowed = False
        while True:
            start = 0 if keep == "head" else len(document) - count
            ((ids, spans),) = self.encoder.tokenize_documents([document.slice_tokens(start, start + count)])
            if len(ids) > capacity:
                first, lengths = spans.T
                fits = first + lengths <= capacity if keep == "head" else first >= len(ids) - capacity
                # Count again, because a word may be tokenized differently at the start or end of a text.
                count = min(count - 1, int(fits.sum()))
                has_overflowed = True
            elif has_overflowed or count == len(document):
                return count
            else:  # Some tokens share a subword or have none.
                count = min(len(document), 2 * count)
