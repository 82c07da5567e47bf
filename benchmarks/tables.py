"""Markdown tables of benchmark results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import mean, stdev
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pyg_textgnn.experiments import Comparison


def format_table(title: str, header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    """Return a titled Markdown table, or an empty string if `rows` is empty."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"### {title}", "", *lines]) if len(lines) > 2 else ""


def format_percent(scores: Sequence[float]) -> str:
    """Format the mean score in percent, with the standard deviation and count if there are several."""
    deviation = f" ± {100 * stdev(scores):.1f} ({len(scores)})" if len(scores) > 1 else ""
    return f"{100 * mean(scores):.1f}{deviation}"


def format_variant_table(
    title: str, results: Mapping[str, "Comparison"], format_cell: Callable[["Comparison", str], str]
) -> str:
    """Format one row per corpus and one column per variant, omitting empty rows and columns."""
    cells = {name: {row: format_cell(result, row) for row in result.runs} for name, result in results.items()}
    columns = list(dict.fromkeys(row for line in cells.values() for row, text in line.items() if text))
    lines = [[name, *(line.get(row, "") for row in columns)] for name, line in cells.items()]
    return format_table(title, ["corpus", *columns], [line for line in lines if any(line[1:])])


def format_difference_table(
    title: str, results: Mapping[str, "Comparison"], first: str, second: str, component: str = "whole"
) -> str:
    """Format two variants' scores and their paired difference for each corpus that has both."""
    lines = []
    for name, result in results.items():
        if {first, second} <= result.runs.keys() and (
            difference := result.difference(second, first, component)
        ):
            scores = [format_percent(result.scores(row, component)) for row in (first, second)]
            interval = "[{:+.1f}, {:+.1f}]".format(*(100 * end for end in difference.interval))
            seeds = len(result.runs[first].keys() & result.runs[second].keys())
            lines.append(
                [
                    name,
                    *scores,
                    f"{100 * difference.value:+.1f}",
                    interval,
                    f"{difference.p_value:.3f}",
                    seeds,
                ]
            )
    return format_table(
        title, ["corpus", first, second, "difference", "95% interval", "p", "paired seeds"], lines
    )


def format_mean_table(
    title: str, records: Sequence[Mapping[str, Any]], key_columns: Sequence[str], formats: Mapping[str, str]
) -> str:
    """Group `records` by `key_columns`, and format the mean over seeds of each column in `formats`."""
    groups = defaultdict(list)
    for record in records:
        groups[tuple(str(record[name]) for name in key_columns)].append([record[name] for name in formats])
    rows = [
        [*key, *map(format, np.mean(runs, axis=0), formats.values()), str(len(runs))]
        for key, runs in groups.items()
    ]
    return format_table(title, [*key_columns, *formats, "seeds"], rows)
