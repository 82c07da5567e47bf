"""Plots of a training run, an evaluation and a comparison. They do not use pyplot's global state."""

import io
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, findSystemFonts
from matplotlib.ft2font import FT2Font
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pyg_textgnn.utils.errors import InputError
from pyg_textgnn.utils.filesystem import write_atomically

logger = logging.getLogger("pyg_textgnn")

MAX_CLASSES = 300
MAX_TARGETS = 36
MAX_LABEL_LENGTH = 40
METRIC_NAMES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", "spearman": "Spearman", "kappa": "kappa"}
MARKERS = "osD^vP<X>"  # They distinguish variants in grayscale too.


def plot_learning_curves(history: Sequence[Mapping[str, float]], metric_name: str = "score") -> Figure:
    """Plot the loss and any validation score by epoch.

    Args:
        history: The `history_` of an estimator.
        metric_name: The name of the validation score.

    Returns:
        The figure.
    """
    epochs = [entry["epoch"] for entry in history]
    has_validation = "val_score" in history[0]
    figure = Figure((9 if has_validation else 4.5, 3.5), layout="constrained")
    panels = figure.subplots(1, 1 + has_validation, squeeze=False)[0]
    panels[0].plot(epochs, [entry["loss"] for entry in history], "o-", label="training")
    panels[0].set_ylabel("loss")
    if has_validation:
        panels[0].plot(epochs, [entry["val_loss"] for entry in history], "s-", label="validation")
        panels[1].plot(epochs, [entry["val_score"] for entry in history], "s-", color="C1")
        panels[1].set_ylabel(f"validation {metric_name} of the network")
        if metric_name != METRIC_NAMES["r2"]:
            panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].legend()
    for panel in panels:
        panel.set_xlabel("epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid(alpha=0.3)
    return figure


def plot_evaluation(evaluation: Any) -> Figure:
    """Plot the result of an estimator's `evaluate`: a confusion matrix, or predicted against true scores."""
    if hasattr(evaluation, "confusion_matrix"):
        return plot_confusion_matrix(evaluation.confusion_matrix(), evaluation.classes)
    targets = evaluation.per_target()
    if len(targets) > MAX_TARGETS:
        raise InputError(f"a plot can show {MAX_TARGETS} targets, and there are {len(targets):,}")
    column_count = math.ceil(math.sqrt(len(targets))) if len(targets) > 3 else len(targets)
    row_count = math.ceil(len(targets) / column_count)
    figure = Figure((4.5 * column_count, 4.5 * row_count), layout="constrained")
    true, predicted = (y.reshape(len(y), -1).T for y in (evaluation.y_true, evaluation.y_pred))
    names, fonts = _assign_fonts([str(target.pop("target")) for target in targets])
    for index, (metrics, levels) in enumerate(zip(targets, evaluation.target.levels, strict=True)):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        x = true[index]
        if levels:  # Horizontal jitter shows how many documents have each level.
            x = x + np.random.default_rng(0).uniform(-0.25, 0.25, len(x)) * (levels[1] - levels[0])
        alpha = float(np.clip(15 / len(x) ** 0.5, 0.05, 0.8))
        axes.scatter(x, predicted[index], 12, alpha=alpha, linewidths=0, rasterized=True)
        limits = (min(axes.get_xlim() + axes.get_ylim()), max(axes.get_xlim() + axes.get_ylim()))
        axes.plot(limits, limits, color="black", linewidth=0.8)
        axes.set(
            xlim=limits, ylim=limits, xlabel="true, with jitter" if levels else "true", ylabel="predicted"
        )
        font = FontProperties(fname=fonts[index], size=12)
        axes.set_title(names[index], fontproperties=font, pad=20, parse_math=False)
        summary = ", ".join(f"{METRIC_NAMES[name]} {value:.3g}" for name, value in metrics.items())
        axes.text(0.5, 1.02, summary, ha="center", size=8, transform=axes.transAxes)
        axes.grid(alpha=0.3)
    return figure


def plot_confusion_matrix(counts: np.ndarray, classes: Sequence[Any]) -> Figure:
    """Plot a confusion matrix, colored by the fraction of each row. Classes without counts are omitted.

    Args:
        counts: The counts, of shape `[num_classes, num_classes]`, with a row for each true class.
        classes: The class labels.

    Returns:
        The figure.

    Raises:
        InputError: If more than `MAX_CLASSES` classes have counts.
    """
    class_indices = np.flatnonzero(counts.any(axis=0) | counts.any(axis=1))
    if len(class_indices) > MAX_CLASSES:
        raise InputError(
            f"a confusion matrix can show {MAX_CLASSES} classes, and there are {len(class_indices):,}"
        )
    counts = counts[np.ix_(class_indices, class_indices)]
    size = len(class_indices)
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    cell_size = float(np.clip(5 / size, 0.2, 0.8))  # Inches.
    figure = Figure((size * cell_size, size * cell_size))
    axes = figure.add_axes((0, 0, 1, 1))  # Saving expands the canvas to include the labels.
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    for row, column in zip(*counts.nonzero(), strict=True):
        text = str(counts[row, column])
        color = "white" if fractions[row, column] > 0.5 else "black"
        font_size = min(10, 100 * cell_size / max(len(text), 2.5))
        axes.text(column, row, text, ha="center", va="center", color=color, size=font_size, in_layout=False)

    _set_tick_labels([axes.xaxis, axes.yaxis], [str(classes[i]) for i in class_indices.tolist()], 9)
    axes.tick_params("x", labelrotation=90)
    borders = np.arange(size - 1) + 0.5  # Grid lines between the cells.
    for draw in (axes.hlines, axes.vlines):
        draw(borders, -0.5, size - 0.5, color="0.85", linewidth=0.5)
    axes.set(xlabel="predicted", ylabel="true")
    bar = axes.inset_axes((1 + 0.2 / (size * cell_size), 0, 0.15 / (size * cell_size), 1))
    figure.colorbar(image, bar, format=PercentFormatter(1), label="fraction of the true class")
    return figure


def plot_comparison(results: Mapping[str, Any]) -> Figure:
    """Plot the score of each seed, the differences between variants, and the scores by document length.

    Args:
        results: The result of `Comparison.to_dict()`.

    Returns:
        The figure.
    """
    variants = results["variants"]
    length_bins = variants[0]["by_length"]
    scale, unit = (100, ", %") if results["is_percentage"] else (1, "")
    figure = Figure((12, max(2.8, 1.2 + 0.4 * len(variants))), layout="constrained")
    scores, differences, by_length = figure.subplots(1, 3)
    for row, variant in enumerate(variants):
        style: dict[str, Any] = {"color": f"C{row}", "marker": MARKERS[row % len(MARKERS)]}
        seed_scores = scale * np.array(variant["scores"])
        scores.plot(seed_scores, np.full(len(seed_scores), row), linestyle="", alpha=0.5, **style)
        scores.plot(seed_scores.mean(), row, "|", color="black", markersize=16)
        if variant["interval"] is not None:
            differences.plot(scale * np.array(variant["interval"]), [row, row], color=style["color"])
            differences.plot(scale * variant["difference"], row, **style)
        by_length.plot([scale * length_bin["mean"] for length_bin in variant["by_length"]], **style)

    _set_tick_labels([scores.yaxis], [variant["name"] for variant in variants], 10)
    differences.set_yticks(range(len(variants)), [""] * len(variants))
    differences.axvline(0, color="black", linewidth=0.8, zorder=1)
    for panel in (scores, differences):
        panel.set_ylim(len(variants) - 0.5, -0.5)
    scores.set_xlabel(f"{results['metric']} of each seed and their mean{unit}")
    differences.set_xlabel(f"difference{' in points' if unit else ''}, with 95% interval")
    by_length.set_xticks(
        range(len(length_bins)), [f"{length_bin['tokens'][1]:,}" for length_bin in length_bins]
    )
    by_length.set(xlabel="maximum document length, tokens", ylabel=f"{results['metric']}{unit}")
    for panel in figure.axes:
        panel.grid(alpha=0.3)
    return figure


def save_figure(figure: Figure, path: str | Path) -> None:
    """Write `figure` atomically, in the format of the suffix of `path`."""
    path = Path(path)
    content = io.BytesIO()
    dpi = min(150, 6000 / figure.get_figwidth())
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=dpi, bbox_inches="tight")
    write_atomically(path, content.getvalue())


def _set_tick_labels(axes: Sequence[Any], labels: list[str], size: int) -> None:
    names, fonts = _assign_fonts(labels)
    for axis in axes:
        axis.set_ticks(range(len(names)), names, parse_math=False, usetex=False)
        for tick, font in zip(axis.get_ticklabels(), fonts, strict=True):
            tick.set_fontproperties(FontProperties(fname=font, size=size))


def _assign_fonts(labels: list[str]) -> tuple[list[str], list[str]]:
    """Return a display name for each label, and a font file that has all its glyphs, such as CJK ones."""
    names = [_truncate_label(" ".join(label.split())) for label in labels]
    default = findfont(FontProperties())
    fonts = dict[int, str]()
    for path, font in _iter_fonts(default):
        for i, name in enumerate(names):
            if i not in fonts and all(font.get_char_index(ord(character)) for character in name):
                fonts[i] = path
        if len(fonts) == len(names):
            break
    else:
        placeholders = {i: f"#{i + 1}" for i in range(len(names)) if i not in fonts}
        names = [placeholders.get(i, name) for i, name in enumerate(names)]
        logger.warning(
            "no installed font has the characters of some labels (Noto's fonts do), so the plot shows %s",
            ", ".join(f"{node_index} for {labels[i]!r}" for i, node_index in placeholders.items()),
        )
    return names, [fonts.get(i, default) for i in range(len(names))]


def _truncate_label(name: str) -> str:
    half = MAX_LABEL_LENGTH // 2  # Long labels tend to be paths, which differ at the end.
    return name if len(name) <= MAX_LABEL_LENGTH else f"{name[: half - 1]}…{name[-half:]}"


def _iter_fonts(default: str) -> Iterator[tuple[str, FT2Font]]:
    """Yield the default font and then the system fonts, regular styles first."""
    yield default, FT2Font(default)
    paths = sorted(findSystemFonts(), key=lambda path: ("Regular" not in path, len(Path(path).name), path))
    for path in paths:
        try:
            font = FT2Font(path)
        except (OSError, RuntimeError):  # Skip a corrupt font file.
            continue
        # macOS's LastResort maps every character to a placeholder glyph.
        if font.scalable and not font.num_fixed_sizes and "LastResort" not in path:
            yield path, font
