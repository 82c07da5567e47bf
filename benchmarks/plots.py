"""A grid of line charts that share a legend."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    lines: dict[str, dict[float, float]]  # Maps a series name to its {x: y} points.
    log_x: bool = True
    log_y: bool = False


def save_plot(path: Path, rows: Sequence[Sequence[Panel]]) -> None:
    """Save a grid of panels, skipping empty rows. A series name has the same color in all panels."""
    rows = [row for row in rows if any(line for panel in row for line in panel.lines.values())]
    if not rows:
        return
    column_count, handles = max(map(len, rows)), {}
    figure = Figure(figsize=(max(7, 4.2 * column_count), 3.2 * len(rows) + 0.7), layout="constrained")
    for i, row in enumerate(rows):
        for j, panel in enumerate(row):
            axes = figure.add_subplot(len(rows), column_count, i * column_count + j + 1)
            lines = {name: line for name, line in panel.lines.items() if line}
            for name, line in lines.items():
                color = handles[name].get_color() if name in handles else f"C{len(handles)}"
                (handles[name],) = axes.plot(*zip(*sorted(line.items()), strict=True), "o-", color=color)
            axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
            if lines:
                axes.set(xscale="log" if panel.log_x else "linear", yscale="log" if panel.log_y else "linear")
            ticks = sorted({x for line in lines.values() for x in line})
            if panel.log_x:  # The labels of two close ticks would overlap.
                ticks = [x for x in ticks if not any(x < other < 1.25 * x for other in ticks)]
            axes.set_xticks(ticks, [f"{x:,.0f}" for x in ticks])
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.3)
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=column_count + 1, frameon=False
    )
    figure.savefig(path, dpi=130)
