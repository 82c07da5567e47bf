"""The span labelling task."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pyg_textgnn.estimators.base import accept_sklearn_keywords
from pyg_textgnn.estimators.components import TrainingComponents
from pyg_textgnn.estimators.graph_estimator import GraphEstimator
from pyg_textgnn.estimators.model import TextModel
from pyg_textgnn.estimators.span_model import SpanModel
from pyg_textgnn.estimators.text_classifier import TextClassifier
from pyg_textgnn.graph.span_nodes import SpanGraphDataset, attach_spans, get_spans
from pyg_textgnn.labels.evaluation import Evaluation
from pyg_textgnn.labels.sample_weight import validate_sample_weight
from pyg_textgnn.labels.spans import flatten_span_labels
from pyg_textgnn.settings import Settings
from pyg_textgnn.settings.spec import to_builtin
from pyg_textgnn.text import Record, Tokenizer
from pyg_textgnn.utils.errors import InputError, Option
from pyg_textgnn.utils.validation import check_integer

if TYPE_CHECKING:
    from pyg_textgnn.explain import Explanations, SpanExplainer
    from pyg_textgnn.training.data import TrainingData


class SpanComponents(TrainingComponents):
    """The result of `build` for spans. `network(batch)` and `batch.y` have one row for each span.

    An unlabelled span has `y = -1`, which `target.compute_losses` ignores. `dataset` omits the documents
    that have no labelled span.
    """

    def graphs(self, texts: Iterable[Record], labels: Any = None) -> SpanGraphDataset:
        records = attach_spans(texts, self.to_graph.tokenizer)
        y = None
        if labels is not None:
            labels, is_labelled = flatten_span_labels(labels, [len(record["spans"]) for record in records])
            y = np.full(len(is_labelled), -1)
            y[is_labelled] = self.target.encode_known(labels)
        return SpanGraphDataset(self.to_graph.encode(records), self.to_graph, y)


class TextGNNSpanClassifier(GraphEstimator, TextClassifier):
    """Labels each span of a document, such as its sentences, sections, mentions or tokens.

    A record is `{"text": ..., "spans": [[start, end], ...]}`, with character offsets. Spans may overlap and
    be in any order. Without `spans`, they are the text's sentences, whose offsets :meth:`get_spans` returns.
    `labels` has a list for each record, with one label for each span and None for an unlabelled span.
    `groups` and `sample_weight` have one value for each record.

    `part_scores`, `mix`, `decide` and `embed` have one row for each span of all records, in order.
    """

    kind = "ggnn-spans"
    task = "spans"
    model_class = SpanModel
    components_class = SpanComponents

    def get_spans(self, texts: Iterable[Record]) -> list[np.ndarray]:
        """Return the spans that the other methods use. The estimator need not be fitted.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            For each text, character offsets of shape `(num_spans, 2)`: its `spans`, or else its sentences.

        Raises:
            InputError: If a span is empty or outside its text.
        """
        if hasattr(self, "model_"):
            return get_spans(texts, self.model_.tokenizer)
        pairs = "ignore" if self.text_pairs is False else "reject"
        return get_spans(texts, Tokenizer(split=self.tokenizer, pairs=pairs))  # type: ignore[arg-type]

    @accept_sklearn_keywords
    def predict(self, texts: Iterable[Record]) -> list[list[Any]]:
        """Predict the label of each span.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            For each text, a list with one label per span.
        """
        return [self.decide(probabilities).tolist() for probabilities in self.predict_proba(texts)]

    @accept_sklearn_keywords
    def predict_proba(self, texts: Iterable[Record]) -> list[np.ndarray]:  # type: ignore[override]
        """Predict calibrated class probabilities for each span.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            For each text, an array of shape `(num_spans, num_classes)`.
        """
        probabilities, counts = self._predict_spans(texts)
        return [probabilities[start:stop] for start, stop in pairwise(np.cumsum([0, *counts]))]

    @accept_sklearn_keywords
    def decision_function(self, texts: Iterable[Record]) -> list[np.ndarray]:  # type: ignore[override]
        """Compute log-scale scores for each span.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            For each text, an array of shape `(num_spans, num_classes)`, or `(num_spans,)` for two classes.
        """
        return [self.target_.compute_decision_scores(each) for each in self.predict_proba(texts)]

    def evaluate(self, texts: Iterable[Record], labels: Any) -> Evaluation:
        """Compare the predictions for the labelled spans with their true labels.

        Args:
            texts: The documents, as for `fit`.
            labels: The true labels, as for `fit`.

        Returns:
            Accuracy, F1 scores and the confusion matrix, with one entry per labelled span.
        """
        return self._evaluate_spans(texts, labels)[0]

    @accept_sklearn_keywords
    def score(self, texts: Iterable[Record], labels: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy over the labelled spans.

        Args:
            texts: The documents, as for `fit`.
            labels: The true labels, as for `fit`.
            sample_weight: A non-negative weight per text, which each of its spans has.

        Returns:
            The weighted fraction of the labelled spans that are predicted correctly.
        """
        evaluation, counts, is_labelled = self._evaluate_spans(texts, labels)
        weight = validate_sample_weight(sample_weight, len(counts)).repeat(counts)[is_labelled]
        return float(np.average(evaluation.correct, weights=validate_sample_weight(weight, len(weight))))

    def explain(self, texts: Iterable[Record], label: Any = None, span: int | None = None) -> "Explanations":
        """Predict the label of each span, and attribute the log-odds of labels to the tokens.

        Args:
            texts: The documents, as for `fit`.
            label: The label to explain. By default, each span's predicted label.
            span: The index of the span to explain in each text. By default, the sum over all its spans.

        Returns:
            One :class:`SpanExplanation` per text.

        Raises:
            InputError: If the model has no such `label`, or a text has no such `span`.
        """
        explainer = self._create_explainer()
        class_index = None if label is None else self.target_.get_output_index(to_builtin(label))
        records = attach_spans(texts, self.model_.tokenizer)
        if span is not None:
            explainer.span_index = check_integer(span, Option("span"), 0)
            for row, count in enumerate(len(record["spans"]) for record in records):
                if span >= count:
                    raise InputError(
                        Option("span", span), f", but row {row} (counting from 0) has {count:,} spans"
                    )
        return explainer.explain(self._iter_explained_chunks(records), class_index)

    def get_preset_values(self) -> dict[str, Any]:
        values = super().get_preset_values()
        return values | {"readout": "mean"} if values["readout"] == "passage" else values

    def validate_combinations(self) -> None:
        super().validate_combinations()
        for name in ("window", "stride", "merge_words"):
            self._reject(name, " does not apply to spans, which need one node for each token: leave it out")
        if self.text_pairs:
            raise InputError(Option("text_pairs", True), " is not supported: span labels apply to one text")
        if isinstance(self.readout, str) and self.readout == "passage":
            raise InputError(
                Option("readout", "passage"), " gives all spans one vector: use ", Option("readout", "mean")
            )

    def _create_model(self, **overrides: Any) -> TextModel:
        overrides.pop("text_pairs", None)  # `fit` sets it if a record is a pair, which is an error here.
        return super()._create_model(**overrides)

    def _create_training_data(
        self,
        texts: Iterable[Record],
        labels: Any,
        validation_data: Any,
        groups: Iterable[Any] | None,
        sample_weight: Any,
        model: TextModel,
        cache: Path | None,
        settings: Settings,
    ) -> "TrainingData":
        from pyg_textgnn.training.span_data import SpanTrainingData

        inputs = texts, labels, validation_data, groups, sample_weight
        return SpanTrainingData(*inputs, model.tokenizer, cache, settings)

    def _create_explainer(self) -> "SpanExplainer":
        from pyg_textgnn.explain import SpanExplainer

        return SpanExplainer(**vars(super()._create_explainer()))

    def _predict_spans(self, texts: Iterable[Record]) -> tuple[np.ndarray, list[int]]:
        """Return the probabilities of all spans, and the number of spans of each text."""
        records = attach_spans(texts, self._get_model().tokenizer)
        return self.mix(self.part_scores(records)), [len(record["spans"]) for record in records]

    def _evaluate_spans(
        self, texts: Iterable[Record], labels: Any
    ) -> tuple[Evaluation, list[int], np.ndarray]:
        probabilities, counts = self._predict_spans(texts)
        labels, is_labelled = flatten_span_labels(labels, counts)
        if not labels:
            raise InputError("there are no labelled spans to evaluate on")
        evaluation = Evaluation.from_predictions(self.target_, labels, probabilities[is_labelled])
        return evaluation, counts, is_labelled

    def _read_records(self, texts: Iterable[Record]) -> Sequence[Record]:
        return attach_spans(texts, self._get_model().tokenizer)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = False
        return tags
