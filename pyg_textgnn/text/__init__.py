"""Tokenization and deduplication. Importing this package does not import torch."""

from pyg_textgnn.text.corpus import Document, TokenizedCorpus, Vocabulary
from pyg_textgnn.text.records import Record
from pyg_textgnn.text.tokenizer import Tokenizer

__all__ = ["Document", "Record", "TokenizedCorpus", "Tokenizer", "Vocabulary"]
