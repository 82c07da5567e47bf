"""The `draw` command."""

import logging
from pathlib import Path
from typing import Any

import click

from pyg_textgnn.cli.data import read_first_rows
from pyg_textgnn.cli.inference import ROW_LIMIT, load_model
from pyg_textgnn.cli.options import (
    check_output_path,
    code_options,
    make_setting_options,
    pop_read_options,
    text_options,
)
from pyg_textgnn.cli.user_code import import_plugins
from pyg_textgnn.settings import presets
from pyg_textgnn.utils.errors import InputError, Option

logger = logging.getLogger("pyg_textgnn")

GRAPH_SETTINGS = ("edges", "features", "merge_words", "window", "stride", "max_tokens", "keep")
MAX_FIT_ROWS = 10_000  # Without a model, edge types such as pmi are fitted on this many rows.


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="[MODEL] DATA")
@click.option("--out", required=True, type=Path, metavar="FILE", help="The .svg image to write.")
@click.option("--row", type=ROW_LIMIT, default=1, metavar="N", help="The row to draw, from 1.")
@click.option("--start", type=int, default=0, metavar="N", help="The first token to show, from 0.")
@click.option("--limit", type=int, default=100, metavar="N", help="Maximum token count (default 100).")
@make_setting_options(*GRAPH_SETTINGS)
@text_options
@code_options
def draw(sources: tuple[str, ...], out: Path, row: int, start: int, limit: int, **flags: Any) -> None:
    """Draw the graph of one text, as built by MODEL or as specified by --edges."""
    if len(sources) > 2:
        raise click.UsageError("Pass DATA, or MODEL and DATA.")
    check_output_path(out, "--out", (".svg",))
    from pyg_textgnn import TextToGraph, visualization
    from pyg_textgnn.features.nodes import NodeFeatures
    from pyg_textgnn.text import Tokenizer
    from pyg_textgnn.text.records import contains_pairs

    if len(sources) == 2:
        _reject_flags(flags, GRAPH_SETTINGS, "a saved model defines its graph settings")
        estimator, options = load_model(sources[0], flags | {"device": "cpu", "precision": None})
        if not hasattr(estimator, "to_graph_"):
            raise InputError(
                f"the model in {sources[0]} builds no graphs: omit it and pass ", Option("edges")
            )
        to_graph = estimator.to_graph_
        rows = read_first_rows(sources[1], options, row)
    else:
        _reject_flags(flags, ("conv", "readout"), "a graph does not depend on the network")
        options = pop_read_options(flags)
        tokenizer = Tokenizer(
            flags["max_tokens"], flags["keep"] or "head", import_plugins(flags).get("tokenizer")
        )
        rows = read_first_rows(sources[0], options, max(row, MAX_FIT_ROWS))
        records = [each.record for each in rows[:MAX_FIT_ROWS]]
        default_edges = [*presets.DEFAULT["edges"], *[presets.TEXT_PAIR_EDGE_TYPE] * contains_pairs(records)]
        edges = default_edges if flags["edges"] is None else flags["edges"]
        to_graph = TextToGraph(
            edges, tokenizer, bool(flags["merge_words"]), window=flags["window"], stride=flags["stride"]
        )
        node_features = NodeFeatures(flags["features"] or (), to_graph)
        corpus = to_graph.encode(records)
        to_graph.fit(corpus)
        to_graph.sources.append(node_features.learn(corpus))
    if len(rows) < row:
        raise InputError(f"{sources[-1]} ends at row {len(rows):,}: lower ", Option("row"))
    visualization.draw(to_graph, rows[row - 1].record, start, limit).save(out)
    logger.info("wrote %s", out)


def _reject_flags(flags: dict[str, Any], names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if flags[name] is not None:
            raise InputError(f"{reason}: omit ", Option(name))
