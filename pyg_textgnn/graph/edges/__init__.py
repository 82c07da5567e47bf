"""The built-in edge types. They use only the public interface of custom edge types."""

from pyg_textgnn.graph.edges.dilated import Dilated
from pyg_textgnn.graph.edges.passage import Passage
from pyg_textgnn.graph.edges.pmi import PMI
from pyg_textgnn.graph.edges.same_word import SameWord
from pyg_textgnn.graph.edges.sentence import Sentence
from pyg_textgnn.graph.edges.sequential import Sequential
from pyg_textgnn.graph.edges.shared_word import SharedWord
from pyg_textgnn.graph.edges.spans import Spans
from pyg_textgnn.graph.edges.window import Window

__all__ = ["PMI", "Dilated", "Passage", "SameWord", "Sentence", "Sequential", "SharedWord", "Spans", "Window"]
