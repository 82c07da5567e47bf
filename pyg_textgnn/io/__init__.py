"""Readers for data files and named corpora, and the prediction writer. Imports neither torch nor pandas."""

from pyg_textgnn.io.datasets import CORPORA, is_corpus
from pyg_textgnn.io.options import FORMATS, TASKS, ReadOptions
from pyg_textgnn.io.reader import LabelledData, Row, RowStream, read_labelled, stream_rows
from pyg_textgnn.io.writer import write_predictions

__all__ = [
    "CORPORA",
    "FORMATS",
    "TASKS",
    "LabelledData",
    "ReadOptions",
    "Row",
    "RowStream",
    "is_corpus",
    "read_labelled",
    "stream_rows",
    "write_predictions",
]
