"""The public API for drawing the graph of a document."""

from dataclasses import dataclass, field
from pathlib import Path

from pyg_textgnn.graph import TextToGraph
from pyg_textgnn.text import Record
from pyg_textgnn.utils.errors import InputError, Option
from pyg_textgnn.utils.filesystem import write_atomically
from pyg_textgnn.utils.validation import check_integer
from pyg_textgnn.visualization.subgraph import Subgraph
from pyg_textgnn.visualization.svg import render_svg

MAX_WORDS = 1000


@dataclass(frozen=True)
class Drawing:
    """An SVG image, which notebooks display inline.

    Attributes:
        svg: The SVG source.
    """

    svg: str = field(repr=False)

    def save(self, path: str | Path) -> None:
        """Write the image atomically.

        Args:
            path: The output file.

        Raises:
            InputError: If the suffix of `path` is not `.svg`.
        """
        if Path(path).suffix.lower() != ".svg":
            raise InputError(f"The path of a drawing must end in .svg, not {path}.")
        write_atomically(Path(path), self.svg.encode())

    def _repr_svg_(self) -> str:
        return self.svg


def draw(to_graph: TextToGraph, record: Record, start: int = 0, limit: int = 100) -> Drawing:
    """Draw the graph of one text, with a color for each edge type.

    Args:
        to_graph: A fitted `TextToGraph`, such as a classifier's `to_graph_`.
        record: A text, or a mapping with a text and fields.
        start: The index of the first token to show.
        limit: The maximum number of word nodes to show, at most 1,000.

    Returns:
        The SVG image.

    Raises:
        InputError: If `start` or `limit` is out of range, or the subgraph has more than 20,000 edges.
    """
    if not isinstance(to_graph, TextToGraph):
        raise InputError(
            f"Expected a TextToGraph, such as a classifier's to_graph_, not {type(to_graph).__name__}."
        )
    start = check_integer(start, Option("start"))
    limit = check_integer(limit, Option("limit"), 1, MAX_WORDS)
    return Drawing(render_svg(Subgraph(to_graph, record, start, limit)))
