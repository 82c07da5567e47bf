"""The results of `explain`, and their HTML page. The page switches views with CSS, and has no script."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, Template

from pyg_textgnn.utils.arrays import concatenate_ranges
from pyg_textgnn.utils.filesystem import write_atomically


class _HtmlMixin:
    """Renders an explanation, or a tuple of explanations, to a string, a file or a notebook cell."""

    def _as_tuple(self) -> tuple[Any, ...]:
        return self if isinstance(self, tuple) else (self,)

    def to_html(self) -> str:
        """Return a self-contained HTML page, with no script and no external resource."""
        documents = []
        for explanation in self._as_tuple():
            views = list(_iter_views(explanation))
            documents.append((explanation, views, _highlight_text(explanation, views)))
        max_views = max((len(views) for _, views, _ in documents), default=0)
        html = _load_template().render(documents=documents, max_views=max_views)
        return html.encode(errors="replace").decode()  # UTF-8 cannot encode a lone surrogate.

    def save(self, path: str | Path) -> None:
        """Write the page of :meth:`to_html` to the file `path`, in UTF-8."""
        write_atomically(Path(path), self.to_html().encode())

    def _repr_html_(self) -> str:
        """Return the page in an iframe, which isolates its styles from the notebook's."""
        height = min(720, 24 + sum(290 + len(each.text) // 3 for each in self._as_tuple()))
        style = f"width: 100%; height: {height}px; border: 0; resize: vertical; overflow: auto"
        content = escape(self.to_html())
        return f'<iframe title="Explanations" sandbox style="{style}" srcdoc="{content}"></iframe>'


class Attributions(_HtmlMixin, ABC):
    """The token attributions of one document, which every kind of explanation has."""

    text: str
    tokens: list[str]
    offsets: np.ndarray
    parts: dict[str, np.ndarray]

    @abstractmethod
    def describe_quantity(self) -> str:
        """Return the name of the quantity that is attributed to the tokens."""

    @property
    def contributions(self) -> np.ndarray:
        """Each token's contribution `(T,)` to the explained log-odds, or for regression to the prediction."""
        return np.sum(list(self.parts.values()), axis=0)

    def top(self, count: int = 10) -> list[tuple[str, float]]:
        """Rank the words by their contribution, summed over their occurrences.

        Args:
            count: The maximum number of words.

        Returns:
            Pairs of a word and its total contribution, highest first.
        """
        return _rank_words(self.tokens, self.contributions)[:count]


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Attributions):
    """The token attributions for one label of a document with T tokens and S sentences.

    Attributes:
        text: The original text.
        tokens: The lowercased tokens that remain after any truncation.
        offsets: `(T, 2)`: each token's start and end in `text`. Adjacent tokens overlap in Japanese and Thai.
        label: The explained label.
        probabilities: The row of `predict_proba`, by label. Empty for regression.
        parts: `contributions` by component: the network (`"graph"`) and any linear model (`"lexical"`).
        similarity: For a graph network, `(steps, T)`: each token's cosine similarity to the PASSAGE node.
        word_attention: For HAN, `(T,)`: each token's attention weight in its sentence.
        sentence_attention: For HAN, `(S,)`: each sentence's attention weight in the document.
        sentences: For HAN, `(S, 2)`: each sentence's start and end in `tokens`.
        prediction: For regression, the predicted score of the target `label`.
    """

    text: str
    tokens: list[str]
    offsets: np.ndarray
    label: Any
    probabilities: dict[Any, float]
    parts: dict[str, np.ndarray]
    similarity: np.ndarray | None = None
    word_attention: np.ndarray | None = None
    sentence_attention: np.ndarray | None = None
    sentences: np.ndarray | None = None
    prediction: float | None = None

    @property
    def probability(self) -> float:
        """The predicted probability of `label`."""
        return self.probabilities[self.label]

    def describe_quantity(self) -> str:
        return f"{'log-odds' if self.prediction is None else 'prediction'} of “{self.label}”"

    def __repr__(self) -> str:
        words = [word for word, _ in self.top(3)]
        value = (
            f"probability={self.probability:.3f}"
            if self.probabilities
            else f"prediction={self.prediction:.4g}"
        )
        return f"Explanation(label={self.label!r}, {value}, top={words})"


class Explanations(tuple[Explanation, ...], _HtmlMixin):
    """A tuple with one :class:`Explanation` per text, in order. A slice is an `Explanations` too."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Explanations(item) if isinstance(index, slice) else item


class _View(NamedTuple):
    """One coloring of a text: a value per token, and the magnitude `scale` that gets full opacity."""

    name: str
    caption: str
    values: np.ndarray
    scale: float
    ranked_words: list[tuple[str, float]]
    is_signed: bool = True


def _rank_words(tokens: list[str], values: np.ndarray) -> list[tuple[str, float]]:
    totals: dict[str, float] = defaultdict(float)
    for token, value in zip(tokens, values.tolist(), strict=True):
        totals[token] += value
    return sorted(totals.items(), key=lambda item: -item[1])


@cache
def _load_template() -> Template:
    loader = PackageLoader("pyg_textgnn.explain", "")
    return Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("page.html")


def _iter_views(explanation: Attributions) -> Iterator[_View]:
    attributions = {"Contribution": ("", explanation.contributions)}
    if len(explanation.parts) > 1:
        for name, values in explanation.parts.items():
            attributions[f"{name.capitalize()} part"] = f", through the {name} part", values
    scale = max(_compute_scale(values) for _, values in attributions.values())  # Shared, for comparison.
    for name, (suffix, values) in attributions.items():
        caption = f"What each token adds to the {explanation.describe_quantity()}{suffix}"
        yield _View(name, caption, values, scale, _rank_words(explanation.tokens, values))
    if not isinstance(explanation, Explanation):
        return

    if explanation.similarity is not None:
        scale = _compute_scale(explanation.similarity)
        for step, cosines in enumerate(explanation.similarity, 1):
            caption = f"Cosine similarity between PASSAGE and each word after step {step}"
            yield _View(f"Similarity, step {step}", caption, cosines, scale, [])

    word_weights = explanation.word_attention
    spans = explanation.sentences
    if word_weights is not None and explanation.sentence_attention is not None and spans is not None:
        sentence_weights = np.zeros_like(word_weights)
        lengths = spans[:, 1] - spans[:, 0]
        sentence_weights[concatenate_ranges(spans[:, 0], lengths)] = explanation.sentence_attention.repeat(
            lengths
        )
        for name, caption, values in (
            ("Word attention", "Each word's weight in its sentence", word_weights),
            ("Sentence attention", "Each sentence's weight in the document", sentence_weights),
            ("Word × sentence", "Each word's weight times its sentence's", word_weights * sentence_weights),
        ):
            yield _View(name, caption, values, _compute_scale(values), [], is_signed=False)


def _compute_scale(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0)) or 1.0


def _highlight_text(explanation: Attributions, views: list[_View]) -> str:
    """Return the escaped text, split at token boundaries, with each segment's value in each view.

    Where tokens overlap, a segment has the mean of their values. A loop in the template would be simpler,
    but would dominate the time of an explanation.
    """
    text = explanation.text
    boundaries = np.unique(np.append(explanation.offsets, [0, len(text)]))
    starts, stops = boundaries.searchsorted(explanation.offsets).T
    segment_index = concatenate_ranges(starts, stops - starts)
    token_index = np.arange(len(starts)).repeat(stops - starts)
    token_counts = np.bincount(segment_index, minlength=len(boundaries) - 1)
    sums = [np.bincount(segment_index, view.values[token_index], len(token_counts)) for view in views]
    means = np.stack(sums, axis=1) / token_counts.clip(min=1)[:, None]
    attribute_values = np.hstack([(means / [view.scale for view in views]).round(2), means])

    colors = "".join(f"--{i}:%s;" for i in range(len(views)))
    tooltips = "".join(f' data-{i}="%.2g"' for i in range(len(views)))
    template = f'<mark style="{colors}"{tooltips}>%s</mark>'
    segments = (escape(text[start:end]) for start, end in pairwise(boundaries.tolist()))
    return "".join(
        template % (*values, segment) if count else segment
        for segment, count, values in zip(
            segments, token_counts.tolist(), attribute_values.tolist(), strict=True
        )
    )
