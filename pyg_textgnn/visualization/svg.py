"""Layout and SVG rendering of a subgraph. The viewer's fonts render the text, in any script."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from pyg_textgnn.visualization.subgraph import DrawnEdge, DrawnNode, Subgraph

# The colorblind-safe Okabe-Ito palette. Further types reuse the colors with dash patterns.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("none", "5 3", "1 3")

# All in pixels.
FONT_SIZE = 13
ROW_WIDTH = 960
BOX_HEIGHT = 22
GAP = 12
LANE_HEIGHT = 44
MARGIN = 10
LINE_HEIGHT = 20

MAX_TEXT_LENGTH = 24  # Of a word or a label.

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def render_svg(subgraph: Subgraph) -> str:
    """Return the SVG source of `subgraph`."""
    font = "'DejaVu Sans Mono', Menlo, Consolas, monospace"
    root = _add_element(
        None, "svg", xmlns="http://www.w3.org/2000/svg", font_family=font, font_size=FONT_SIZE
    )
    _add_element(root, "rect", width="100%", height="100%", fill="#fff")
    _add_element(root, "text", subgraph.caption, x=MARGIN, y=LINE_HEIGHT, fill="#555")
    top = _draw_legend(root, subgraph, 2 * LINE_HEIGHT)
    for window in dict.fromkeys(node.window for node in subgraph.nodes.values()):
        if subgraph.num_windows > 1:
            top += LINE_HEIGHT
            _add_element(root, "text", f"window {window + 1}", x=MARGIN, y=top, fill="#555")
        rows = _WindowRenderer(subgraph, window)
        for start, end in rows.layout.rows:
            top += rows.draw_row(root, start, end, top) + MARGIN
    width = ROW_WIDTH + 2 * MARGIN
    root.attrib.update(width=str(width), height=f"{top:.0f}", viewBox=f"0 0 {width} {top:.0f}")
    return tostring(root, encoding="unicode")


def _draw_legend(root: Element, subgraph: Subgraph, y: float) -> float:
    """Draw the legend from the coordinate `y`, and return its bottom coordinate."""
    x: float = MARGIN
    for type_id, line in enumerate(subgraph.legend):
        width = 50 + sum(map(estimate_text_width, line))
        if x > MARGIN and x + width > ROW_WIDTH:
            x = MARGIN
            y += LINE_HEIGHT
        if type_id not in subgraph.reverse_type_ids:
            _add_element(root, "path", d=f"M{x:.0f},{y - 4}h24", stroke_width=3, **_get_stroke_style(type_id))
        _add_element(root, "text", line, x=x + 30, y=y)
        x += width
    return y + MARGIN


class Box(NamedTuple):
    """The bounding box of a node. Words have `top` 0, and virtual nodes are below them."""

    left: float
    right: float
    top: float

    @property
    def center(self) -> float:
        return (self.left + self.right) / 2


class Layout:
    """Positions the words horizontally, and each virtual node as a bar below its adjacent words.

    Attributes:
        boxes: The bounding box of each node.
        rows: The start and end coordinate of each row.
    """

    def __init__(self, nodes: dict[int, DrawnNode], edges: list[DrawnEdge]) -> None:
        self.boxes: dict[int, Box] = {}
        self.rows: list[tuple[float, float]] = []
        self._position_words(nodes, edges)
        self._position_virtual_nodes(nodes, edges)

    def _position_words(self, nodes: dict[int, DrawnNode], edges: list[DrawnEdge]) -> None:
        label_widths = defaultdict[int, float](float)  # For the label of an arc from each word to the next.
        for edge in edges:
            if abs(edge.source - edge.target) == 1:
                first = min(edge.source, edge.target)
                label_widths[first] = max(label_widths[first], 0.8 * estimate_text_width(edge.label))
        row_start = 0.0
        end = 0.0
        for node_index, node in nodes.items():
            if node.virtual_type is not None:
                continue
            width = max(estimate_text_width(node.text) + 14, 34)
            gap = max(GAP, label_widths[node_index - 1] - width)
            if end + gap + width + GAP / 2 > row_start + ROW_WIDTH:
                self.rows.append((row_start, end + gap / 2))
                row_start = end + gap / 2
            self.boxes[node_index] = Box(end + gap, end + gap + width, 0)
            end += gap + width
        self.rows.append((row_start, max(end + GAP, row_start + 120)))

    def _position_virtual_nodes(self, nodes: dict[int, DrawnNode], edges: list[DrawnEdge]) -> None:
        words = defaultdict[int, list[Box]](list)
        for edge in edges:
            for node_index, neighbor in ((edge.source, edge.target), (edge.target, edge.source)):
                if nodes[neighbor].virtual_type is None:
                    words[node_index].append(self.boxes[neighbor])
        full_width_box = Box(GAP, self.rows[-1][1] - GAP, 0)
        num_lanes = 0
        # PASSAGE, which has type 0, is the lowest bar.
        indices_by_type = defaultdict[int, list[int]](list)
        for node_index, node in nodes.items():
            if node.virtual_type is not None:
                indices_by_type[node.virtual_type].append(node_index)
        for virtual_type in sorted(indices_by_type, key=lambda type_id: type_id or math.inf):
            lane_ends: list[float] = []
            for node_index in indices_by_type[virtual_type]:
                covered_boxes = words[node_index] if virtual_type and words[node_index] else [full_width_box]
                left = min(box.left for box in covered_boxes)
                lane = next((lane for lane, end in enumerate(lane_ends) if end < left), len(lane_ends))
                right = max(box.right for box in covered_boxes)
                lane_ends[lane : lane + 1] = [right]
                self.boxes[node_index] = Box(left, right, (1 + num_lanes + lane) * LANE_HEIGHT)
            num_lanes += len(lane_ends)


def truncate_text(text: str) -> str:
    """Truncate `text` to `MAX_TEXT_LENGTH` characters, with an ellipsis."""
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[: MAX_TEXT_LENGTH - 1]}…"


def estimate_text_width(text: str) -> float:
    """Return the width in pixels in a monospaced font, where CJK characters and emoji have double width."""
    visible = [character for character in truncate_text(text) if not unicodedata.combining(character)]
    return FONT_SIZE * sum(1.1 if unicodedata.east_asian_width(c) in "WF" else 0.61 for c in visible)


class _WindowRenderer:
    """Renders one window. Each row is a viewport on one horizontal layout, so arcs continue across rows."""

    def __init__(self, subgraph: Subgraph, window: int) -> None:
        self.type_names = subgraph.type_names
        self.nodes = {index: node for index, node in subgraph.nodes.items() if node.window == window}
        self.edges = [edge for edge in subgraph.edges if edge.source in self.nodes]
        self.counts = Counter(edge.type_id for edge in self.edges)
        self.edges.sort(key=lambda edge: -self.counts[edge.type_id])  # The rarer types are drawn on top.
        self.layout = Layout(self.nodes, self.edges)
        # Overlapping edges are offset by the index of their type in these lists.
        self.arc_types = sorted({edge.type_id for edge in self.edges if self._is_arc(edge)})
        self.line_types = sorted({edge.type_id for edge in self.edges if not self._is_arc(edge)})
        self.endpoints = {edge: self._compute_endpoints(edge) for edge in self.edges}

    def draw_row(self, root: Element, start: float, end: float, top: float) -> float:
        """Draw the x range from `start` to `end` at the coordinate `top`, and return the row's height."""
        boxes = self.layout.boxes
        edges = [
            edge
            for edge, points in self.endpoints.items()
            if min(points[::2]) < end and max(points[::2]) > start
        ]
        top_padding = FONT_SIZE + max(map(self._get_arc_height, filter(self._is_arc, edges)), default=0)
        height = top_padding + max(box.top for box in boxes.values()) + BOX_HEIGHT + 2
        view_box = f"{start:.1f} {-top_padding:.1f} {end - start:.1f} {height:.1f}"
        row = _add_element(root, "svg", x=MARGIN, y=top, width=end - start, height=height, viewBox=view_box)
        for edge in edges:
            self._draw_edge(row, edge)
        for edge in edges:
            self._draw_label(row, edge, start, end)
        for node_index, box in boxes.items():
            if box.left < end and box.right > start:
                _draw_node(row, node_index, self.nodes[node_index], box, start, end)
        return height

    def _is_arc(self, edge: DrawnEdge) -> bool:
        """Return whether `edge` links two words, and is therefore drawn as an arc above them."""
        return self.nodes[edge.source].virtual_type is None and self.nodes[edge.target].virtual_type is None

    def _get_arc_height(self, edge: DrawnEdge) -> float:
        """Return the height of an arc in pixels. It increases with the arc's length and its type's index."""
        height_scale = 28 if edge.label else 15  # Labels need space between the arcs.
        length = max(abs(edge.source - edge.target), 1)
        return 12 + height_scale * math.log2(length) + 7 * self.arc_types.index(edge.type_id)

    def _compute_endpoints(self, edge: DrawnEdge) -> tuple[float, float, float, float]:
        """Return the x and y coordinates of the source endpoint and of the target endpoint."""
        source = self.layout.boxes[edge.source]
        target = self.layout.boxes[edge.target]
        if self._is_arc(edge):
            # Offset the endpoints from the word's center by direction, and most for short arcs.
            shift = math.copysign(2 + 9 / max(abs(edge.target - edge.source), 1), edge.target - edge.source)
            return source.center + shift, 0, target.center - shift, 0
        if source.top == target.top:
            y = source.top + BOX_HEIGHT / 2
            if source.left < target.left:
                return source.right, y, target.left, y
            return source.left, y, target.right, y
        upper, lower = sorted((source, target), key=lambda box: box.top)
        x = upper.center + 5 * (self.line_types.index(edge.type_id) - (len(self.line_types) - 1) / 2)
        if upper.top > 0:  # The left end of a bar is free of the lines from words.
            x = upper.left + 5
        high = (x, upper.top + BOX_HEIGHT)
        low = (min(max(x, lower.left), lower.right), lower.top)
        return (*high, *low) if source is upper else (*low, *high)

    def _draw_edge(self, row: Element, edge: DrawnEdge) -> None:
        x, y, to_x, to_y = self.endpoints[edge]
        if self._is_arc(edge):
            radii = f"{abs(to_x - x) / 2:.1f},{self._get_arc_height(edge):.1f}"
            path = f"M{x:.1f},0A{radii} 0 0 {int(x < to_x)} {to_x:.1f},0"
            angle = 90.0
        else:
            path = f"M{x:.1f},{y:.1f}L{to_x:.1f},{to_y:.1f}"
            angle = math.degrees(math.atan2(to_y - y, to_x - x))
        stroke = _get_stroke_style(edge.type_id)
        # A type with several edges per node gets a lower opacity, so that it does not hide other types.
        group = _add_element(row, "g", opacity=min(max(len(self.nodes) / self.counts[edge.type_id], 0.2), 1))
        _add_element(group, "title", self._format_tooltip(edge))
        _add_element(group, "path", d=path, fill="none", stroke_width=1.3, **stroke)
        if not edge.both_ways:
            transform = f"translate({to_x:.1f},{to_y:.1f}) rotate({angle:.0f})"
            _add_element(group, "path", d="M0,0L-8,-3.5V3.5Z", fill=stroke["stroke"], transform=transform)

    def _draw_label(self, row: Element, edge: DrawnEdge, start: float, end: float) -> None:
        x, y, to_x, to_y = self.endpoints[edge]
        center = (x + to_x) / 2
        if not edge.label or not start <= center < end:
            return
        half = 0.4 * estimate_text_width(edge.label)
        _add_element(
            row,
            "text",
            truncate_text(edge.label),
            x=min(max(center, start + half), end - half),
            y=-self._get_arc_height(edge) - 2 if self._is_arc(edge) else (y + to_y) / 2 + 3,
            fill=_get_stroke_style(edge.type_id)["stroke"],
            font_size=10,
            text_anchor="middle",
            stroke="#fff",
            stroke_width=3,
            paint_order="stroke",
        )

    def _format_tooltip(self, edge: DrawnEdge) -> str:
        """Return the tooltip of `edge`."""
        arrow = "↔" if edge.both_ways else "→"
        endpoints = f"{self.nodes[edge.source].text} {arrow} {self.nodes[edge.target].text}"
        details = [edge.label, f"weight {edge.weight:.3g}" * (edge.weight != 1)]
        return ", ".join([f"{self.type_names[edge.type_id]}: {endpoints}", *filter(None, details)])


def _draw_node(row: Element, node_index: int, node: DrawnNode, box: Box, start: float, end: float) -> None:
    word_fill = "#ffe98a" if node.is_marked else "#d9ecff" if node.is_second_text else "#fff"
    fill = word_fill if node.virtual_type is None else "#eee"
    group = _add_element(row, "g")
    _add_element(group, "title", f"node {node_index}: {node.text}")
    width = box.right - box.left
    _add_element(
        group, "rect", x=box.left, y=box.top, width=width, height=BOX_HEIGHT, rx=6, fill=fill, stroke="#777"
    )
    # A bar that spans several rows is labelled in each row, truncated to its visible width.
    left = max(box.left, start)
    right = min(box.right, end)
    visible_length = int((right - left - 4) / estimate_text_width("x"))
    text = truncate_text(node.text) if node.virtual_type is None else node.text[:visible_length]
    _add_element(group, "text", text, x=(left + right) / 2, y=box.top + 15.5, text_anchor="middle")


def _get_stroke_style(type_id: int) -> dict[str, str]:
    cycle, color = divmod(type_id, len(COLORS))
    return {"stroke": COLORS[color], "stroke_dasharray": DASHES[cycle % len(DASHES)]}


def _add_element(
    parent: Element | None, tag: str, text: str | None = None, /, **attributes: str | float
) -> Element:
    """Create an element. Serialization escapes `text`, so user input cannot inject markup."""
    svg_attributes = {
        name.replace("_", "-"): value if isinstance(value, str) else str(round(value, 1))
        for name, value in attributes.items()
    }
    element = Element(tag, svg_attributes) if parent is None else SubElement(parent, tag, svg_attributes)
    element.text = text and _INVALID_XML_CHARACTERS.sub("\ufffd", text)
    return element
