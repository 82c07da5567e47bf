"""Explanations of span labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import pairwise
from typing import Any

import numpy as np

from pyg_textgnn.explain.explainer import TextExplainer
from pyg_textgnn.explain.explanation import Attributions
from pyg_textgnn.graph.span_nodes import SpanCorpus
from pyg_textgnn.text import TokenizedCorpus

GOLDEN_ANGLE = 137.5  # Between the hues of consecutive classes, which keeps any number of them apart.


@dataclass(frozen=True, eq=False, repr=False)
class SpanExplanation(Attributions):
    """The labels of the S spans of a document with T tokens, and the token attributions for them.

    Attributes:
        text, tokens, offsets, parts: As for :class:`Explanation`.
        spans: `(S, 2)`: each span's start and end in `text`.
        labels: The predicted label of each span.
        classes: The label of each column of `probabilities`.
        probabilities: `(S, classes)`: the result of `predict_proba`.
        explained: The label whose log-odds is attributed, by span index. `contributions` sums over these.
    """

    text: str
    tokens: list[str]
    offsets: np.ndarray
    parts: dict[str, np.ndarray]
    spans: np.ndarray
    labels: list[Any]
    classes: list[Any]
    probabilities: np.ndarray
    explained: dict[int, Any]

    def describe_quantity(self) -> str:
        labels = set(self.explained.values())
        label = f"“{labels.pop()}”" if len(labels) == 1 else "the predicted labels"
        scope = f"span {min(self.explained)}" if len(self.explained) == 1 else "all spans"
        return f"log-odds of {label}, for {scope}"

    def get_hues(self) -> dict[Any, int]:
        """Return the hue of each predicted label. A class has the same hue in every document."""
        present = set(self.labels)
        return {c: round(210 + GOLDEN_ANGLE * i) % 360 for i, c in enumerate(self.classes) if c in present}

    def highlight_spans(self) -> str:
        """Return the escaped text, with each span colored by its label and followed by that label.

        Where spans overlap, the shortest one determines the color.
        """
        hues = self.get_hues()
        columns = {label: column for column, label in enumerate(self.classes)}
        boundaries = np.unique(np.append(self.spans, [0, len(self.text)]))
        ranges = boundaries.searchsorted(self.spans)
        shortest_span = np.full(len(boundaries), -1)
        prefixes, suffixes = [""] * len(boundaries), [""] * len(boundaries)
        for index in np.argsort(self.spans[:, 0] - self.spans[:, 1], kind="stable").tolist():
            (start, stop), label = ranges[index], self.labels[index]
            shortest_span[start:stop] = index
            style = f'style="--hue:{hues[label]}"'
            tag = escape(f"{label} {self.probabilities[index, columns[label]]:.0%}")
            title = f"Span {index}: characters {self.spans[index].tolist()}"
            # The label is generated content, so that selecting and searching see only the text.
            prefixes[start] += f"<i {style}></i>"
            suffixes[stop - 1] = f'<b {style} title="{title}" data-label="{tag}"></b>{suffixes[stop - 1]}'
        html = []
        for segment, (start, end) in enumerate(pairwise(boundaries.tolist())):
            text = escape(self.text[start:end])
            if (index := shortest_span[segment]) >= 0:
                text = f'<span style="--hue:{hues[self.labels[index]]}">{text}</span>'
            html += [prefixes[segment], text, suffixes[segment]]
        return "".join(html)

    def __repr__(self) -> str:
        return f"SpanExplanation({len(self.spans)} spans, top={[word for word, _ in self.top(3)]})"


@dataclass
class SpanExplainer(TextExplainer):
    """Explains a span classifier. `span_index` selects one span of each document, and None all of them."""

    span_index: int | None = None

    vector_name = "span vectors (scores: span 0)"

    def _get_output_rows(self, corpus: TokenizedCorpus) -> SpanCorpus:
        return SpanCorpus.from_documents(corpus)

    def _explain_batch(self, corpus: TokenizedCorpus, class_index: int | None) -> Iterator[Any]:
        adapter = self.create_adapter(corpus)
        spans = self._get_output_rows(corpus)
        table = spans.table
        target: Any = self.calibrator.target
        logits = self.calibrator.compute_logits(self._predict_scores(adapter))
        probabilities = target.compute_probabilities(logits)
        decisions = target.decide(probabilities)
        columns = decisions if class_index is None else np.full(len(spans), class_index)
        indices = np.arange(len(spans)) - table.ptr[spans.rows]
        is_explained = np.full(len(spans), True) if self.span_index is None else indices == self.span_index
        gradients = target.compute_log_odds_gradients(logits, columns) * is_explained[:, None]
        for row, network_values in enumerate(adapter.compute_integrated_gradients(gradients)):
            document = corpus.get_document(row)
            rows = slice(table.ptr[row], table.ptr[row + 1])
            explained = rows.start + np.flatnonzero(is_explained[rows])
            parts = {"graph": network_values}
            if self.lexical is not None:
                parts["lexical"] = np.zeros(len(document))
                for span in explained[spans.lengths[explained] > 0]:
                    values = self.lexical.compute_token_scores(spans.select([span])) @ gradients[span]
                    parts["lexical"][table.first[span] :][: len(values)] += values
            yield SpanExplanation(
                document.text,
                document.tokens,
                document.offsets,
                {name: self.calibrator.weights[name] * values for name, values in parts.items()},
                table.offsets[rows],
                [self.classes[column] for column in decisions[rows]],
                list(self.classes),
                probabilities[rows],
                {int(indices[span]): self.classes[columns[span]] for span in explained},
            )
