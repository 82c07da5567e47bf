"""Renders `Comparison.to_dict()` as Markdown, LaTeX and CSV. User-supplied names are escaped in each."""

import csv
import io
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pyg_textgnn.io.writer import FORMULA_START

Results = dict[str, Any]
Table = list[list[str]]  # The header row, followed by the data rows.

MIN_RELIABLE_GROUP_COUNT = 30
CSV_COLUMNS = (
    *("name", "metric", "seeds", "mean", "std", "difference", "low", "high", "p_value", "adjusted_p_value"),
    *("validation", "calibration_error", "seconds", "cpu_seconds", "predict_seconds"),
    *("peak_mb", "peak_gpu_mb"),
)
LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "[": "{[}",  # After \\, a bracket or an asterisk would be parsed as its option.
    "*": "{*}",
    "²": "$^2$",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def render_markdown(results: Results) -> str:
    """Return the tables with padded columns, which are also readable on a terminal."""
    sections = []
    for title, table in _build_tables(results):
        header, *rows = cells = [list(map(_escape_markdown, row)) for row in table]
        widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
        delimiter = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]
        padded = (
            [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
            for row in (header, delimiter, *rows)
        )
        sections.append(f"### {title}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in padded))
    sections.insert(1, "\n".join(map(_escape_markdown, _generate_notes(results))))
    return "\n\n".join(filter(None, sections)) + "\n"


def render_latex(results: Results) -> str:
    """Return a booktabs `table` environment for each table. The first caption includes the notes."""
    lines = [r"% Needs \usepackage{booktabs}."]
    for index, (title, table) in enumerate(_build_tables(results)):
        caption = " ".join([f"{title}.", *(_generate_notes(results) if index == 0 else ())])
        header, *rows = (" & ".join(map(_format_latex_cell, row)) + r" \\" for row in table)
        lines += [r"\begin{table}", r"\centering\small", rf"\caption{{{_escape_latex(caption)}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}", r"\toprule", header, r"\midrule"]
        lines += [*rows, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def render_csv(results: Results) -> str:
    """Return one row of unrounded values for each variant."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, CSV_COLUMNS, extrasaction="ignore")
    writer.writeheader()
    for variant in results["variants"]:
        name = "'" * bool(FORMULA_START.match(variant["name"])) + variant["name"]
        interval = dict(zip(("low", "high"), variant["interval"] or (), strict=False))
        summary = {"name": name, "metric": results["metric"], "seeds": len(variant["seeds"])}
        writer.writerow(variant | interval | summary)
    return buffer.getvalue()


def _build_tables(results: Results) -> Iterator[tuple[str, Table]]:
    """Yield the title and cells of each table, omitting empty columns and empty tables."""
    variants, is_percentage = results["variants"], results["is_percentage"]
    # Other scores get four significant digits, or three decimals if they are between 0.1 and 1.
    magnitude = math.floor(math.log10(abs(variants[0]["mean"]) or 1))
    style = (
        _ScoreFormat(100, 2)
        if is_percentage
        else _ScoreFormat(1, max(1, 3 - max(magnitude, 0), 2 - magnitude))
    )
    score_header = [results["metric"], "difference", "95% interval", "p"]
    bins = variants[0]["by_length"]
    validation_header = "validation" if is_percentage else "validation R²"
    scores = [["variant", *score_header, "Holm's p", validation_header, "train s", "peak MB", "GPU MB"]]
    parts = []
    ranges = (dict.fromkeys(f"{count:,}" for count in length_bin["tokens"]) for length_bin in bins)
    by_length = [
        ["tokens", *map(" to ".join, ranges)],
        ["documents", *(f"{length_bin['documents']:,}" for length_bin in bins)],
    ]
    for variant in variants:
        name, is_reference = variant["name"], variant is variants[0]
        holm = "" if is_reference or len(variants) < 3 else _format_p_value(variant["adjusted_p_value"])
        validation = _format_number(variant["validation"], ".2f" if is_percentage else ".3f", style.scale)
        memory = [_format_number(variant[key], ",.0f") for key in ("peak_mb", "peak_gpu_mb")]
        seconds = _format_number(variant["seconds"], ",.1f")
        scores.append([name, *style.format_scores(variant, is_reference), holm, validation, seconds, *memory])
        parts += [
            [name, part, *style.format_scores(summary, is_reference)]
            for part, summary in variant["parts"].items()
        ]
        by_length.append(
            [name, *(style.format_bin(summary, is_reference) for summary in variant["by_length"])]
        )
    names = [variant["name"] for variant in variants]
    settings = [
        [setting, *(" or ".join(map(_format_setting, values.get(name, ()))) for name in names)]
        for setting, values in results["differing_settings"].items()
    ]
    count = f"{results['documents']:,}"
    source = f"{results['folds']} folds of {count}" if results["folds"] else f"{count} test"
    parts.sort(key=lambda row: row[1])
    for title, table in [
        (f"Scores on {source} documents" + ", in %" * is_percentage, scores),
        ("Each part alone, against the reference's", [["variant", "part", *score_header], *parts]),
        ("Scores by length, with the interval of the difference", by_length if len(bins) > 1 else []),
        ("Settings that differ", [["setting", *names], *settings]),
    ]:
        if columns := [column for column in zip(*table, strict=True) if any(column[1:])]:
            yield title, list(map(list, zip(*columns, strict=True)))


def _generate_notes(results: Results) -> Iterator[str]:
    variants = results["variants"]
    seed_counts = sorted({len(variant["seeds"]) for variant in variants})
    if seed_counts[-1] > 1:
        yield f"Scores are the mean ± standard deviation of {' or '.join(map(str, seed_counts))} seeds."
    if any(variant["seconds"] is None for variant in variants):
        yield "Concurrent runs record no time or memory: add a seed with one job to measure them."
    if results["metric"] in ("RMSE", "MAE"):
        yield f"A lower {results['metric']} is better."
    if len(variants) == 1:
        return
    units = f"{results['groups']:,} groups of " * (results["groups"] < results["documents"]) + "documents"
    sources = ("seeds, folds and " if results["folds"] else "seeds and ") * (seed_counts[-1] > 1) + units
    yield f"Differences are from {variants[0]['name']}. Intervals and p-values account for the {sources}."
    if seed_counts[0] == 1:
        yield "With one seed they exclude training variance: another seed may reverse a difference."
    if seed_counts[0] == 2:
        yield "Two seeds estimate training variance poorly, so the intervals are wide: add seeds."
    if results["groups"] < MIN_RELIABLE_GROUP_COUNT:
        yield f"With under {MIN_RELIABLE_GROUP_COUNT} independent documents, the intervals are approximate."
    if len(variants) > 2:
        yield f"Holm's p is adjusted for {len(variants) - 1} comparisons."


class _ScoreFormat(NamedTuple):
    scale: int
    decimals: int

    def format_scores(self, summary: Results, is_reference: bool) -> list[str]:
        """Return the cells for the score, the difference, its interval and its p-value."""
        spec = f".{self.decimals}f"
        score = " ± ".join(
            filter(None, (_format_number(summary[key], spec, self.scale) for key in ("mean", "std")))
        )
        if is_reference or summary["interval"] is None:
            return [score, "", "", ""]
        difference = _format_number(summary["difference"], f"+z{spec}", self.scale)
        return [score, difference, self._format_interval(summary, spec), _format_p_value(summary["p_value"])]

    def format_bin(self, summary: Results, is_reference: bool) -> str:
        spec = f".{self.decimals - 1}f"
        score = _format_number(summary["mean"], spec, self.scale)
        return (
            score
            if is_reference or not summary["interval"]
            else f"{score} {self._format_interval(summary, spec)}"
        )

    def _format_interval(self, summary: Results, spec: str) -> str:
        return "[{}, {}]".format(*(format(self.scale * bound, f"+{spec}") for bound in summary["interval"]))


def _format_p_value(value: float | None) -> str:
    return "<0.001" if value is not None and value < 0.001 else _format_number(value, ".3f")


def _format_number(value: float | None, spec: str, scale: float = 1) -> str:
    return "" if value is None else format(scale * value, spec)


def _format_setting(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    return ", ".join(map(str, value)) or "none" if isinstance(value, list) else str(value)


def _escape_markdown(text: str) -> str:
    """Escape only what would be parsed as markup, so that `num_steps` and `[-1, +2]` stay readable."""
    markup = r"[\\`*|$~]|<(?=[^\s\d])|&(?=#?\w+;)|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # LaTeX would typeset two hyphens as a dash.


def _format_latex_cell(text: str) -> str:
    is_numeric = re.fullmatch(r"[-+\d\[<][-+\d.,\[\] ]*", text) and re.search(r"[-+<]\d", text)
    return "$" + text.replace(" [", r"\ [") + "$" if is_numeric else _escape_latex(text)
