"""The ensemble's linear model over words, word bigrams, character n-grams and token shapes."""

from pyg_textgnn.lexical.model import LexicalModel

__all__ = ["LexicalModel"]
