"""The base classes of targets."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor

from pyg_textgnn.labels.metrics import METRICS, ClassCounts, micro_f1
from pyg_textgnn.labels.parsing import (
    Label,
    fold_spelling,
    get_label_key,
    log_merged_spellings,
    normalize_label,
)
from pyg_textgnn.utils.errors import InputError, Option, format_values


@dataclass
class Target(ABC):
    """What a network predicts: the encoding of the labels, and the loss function.

    `y` denotes encoded labels. To add a kind of target, subclass this and register it in
    `registry.TARGET_TYPES`. A subclass's fields hold its calibration, and must be JSON-serializable.

    Attributes:
        classes: The label of each output of the network: a class, or the name of a regression target.
        form: The format of the training labels, which predictions also use.
        measure: The display name of the validation score.
    """

    classes: list[Label]
    form: str

    measure: ClassVar[str]

    @abstractmethod
    def encode_known(self, labels: Any) -> np.ndarray:
        """Return `y` for `labels`, without changing `classes`."""

    @abstractmethod
    def decode(self, y: np.ndarray) -> Any:
        """Convert `y` to labels in the format of the training labels."""

    @abstractmethod
    def compute_losses(self, logits: Tensor, y: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return the losses `(documents,)` of `logits` `(documents, classes)`, with label `smoothing`."""

    @abstractmethod
    def score_outputs(self, outputs: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None) -> float:
        """Return the score that `measure` names for a network's `outputs` `(documents, classes)`."""

    def compute_initial_bias(self, y: np.ndarray) -> np.ndarray | None:
        """Return the initial bias `(classes,)` of the output layer, or `None` for random initialization."""
        return None

    def cast_for_loss(self, y: np.ndarray) -> np.ndarray:
        """Cast `y` to the dtype that torch's loss function for this target expects."""
        return y

    def get_output_index(self, label: Label) -> int:
        """Return the index of `label` in `classes`. Raise `InputError` if it has none."""
        if label not in self.classes:
            raise InputError(
                f"this model has no label {label!r}: choose one of {format_values(self.classes)}"
            )
        return self.classes.index(label)

    def get_state(self) -> dict[str, Any]:
        """Return the JSON-serializable fields, from which `load_target` restores this target."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}


@dataclass
class ClassTarget(Target):
    """The classes of a task, with its decision rule. Decisions have the shape of `y`.

    Attributes:
        merge_spellings: Whether a spelling variant of a class, such as `Positive` for `positive`, matches it.
        exclusive: Whether each document has exactly one class.
        metrics: The metrics that decisions can be tuned for. The first is the default.
    """

    merge_spellings: bool = field(default=False, kw_only=True)

    exclusive: ClassVar[bool]
    metrics: ClassVar[tuple[str, ...]]

    @abstractmethod
    def encode(self, labels: Any, log_merges: bool = True) -> tuple[np.ndarray, Self]:
        """Encode labels.

        Args:
            labels: The labels of some documents, in any supported container.
            log_merges: Whether to log the spelling variants that were matched to classes.

        Returns:
            `y`, and a copy of this target with any unseen labels appended to `classes`.
        """

    @abstractmethod
    def align_classes(self, y: np.ndarray) -> np.ndarray:
        """Align `y` from a target with more or fewer trailing classes to this one, dropping unseen labels."""

    @abstractmethod
    def to_indicator_matrix(self, y: np.ndarray) -> csr_array:
        """Return `y` as a sparse indicator matrix `(documents, classes)`."""

    @abstractmethod
    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Convert logits to probabilities. Both are `(documents, classes)`."""

    @abstractmethod
    def compute_decision_scores(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the scores of scikit-learn's `decision_function`: the argmax or a positive score wins."""

    @abstractmethod
    def get_confidences(self, probabilities: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities on which calibration is measured, and their binary outcomes."""

    @abstractmethod
    def compute_log_odds_gradients(self, logits: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        """Return the gradient `(documents, classes)` of each selected class's log-odds in the logits."""

    @abstractmethod
    def _apply_decision_rule(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the decisions for valid probabilities."""

    @abstractmethod
    def _generate_decision_rules(
        self, metric: str, y: np.ndarray, class_priors: np.ndarray
    ) -> Iterable[Self]:
        """Yield copies with candidate decision rules, starting with the default for `metric`."""

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert `probabilities` `(documents, classes)` to decisions, encoded like `y`.

        Raises:
            InputError: If a probability is NaN. The message names the first such row.
        """
        if len(rows := np.flatnonzero(np.isnan(probabilities).any(axis=1))):
            raise InputError(
                f"row {rows[0]} (counting from 0) has NaN probabilities, so it has no prediction: check its "
                "edge weights and node features for very large or non-finite values"
            )
        return self._apply_decision_rule(probabilities)

    def calibrate(self, logits: np.ndarray, y: np.ndarray, weight: np.ndarray) -> Self:
        """Return a copy with any calibration beyond temperature scaling fitted on held-out `logits`."""
        return self

    def tune_decisions(
        self,
        metric: str | None,
        probabilities: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        class_priors: np.ndarray,
    ) -> Self:
        """Return a copy whose decision rule maximizes `metric` on held-out documents, which may be none.

        Args:
            metric: One of `metrics`, or `None` for the default.
            probabilities: Calibrated probabilities `(documents, classes)`.
            y: The encoded labels.
            weight: Sample weights `(documents,)`.
            class_priors: The relative frequency of each class `(classes,)`.
        """
        metric = self.validate_metric(metric)
        # Averaging the labels with their calibrated probabilities reduces variance on a small set.
        soft_labels = (self.to_indicator_matrix(y).toarray() + probabilities) / 2

        def score_rule(rule: Self) -> float:
            decisions = self.to_indicator_matrix(rule.decide(probabilities))
            return METRICS[metric](ClassCounts.from_indicators(decisions, soft_labels, weight))

        return max(self._generate_decision_rules(metric, y, class_priors), key=score_rule)

    def validate_metric(self, metric: str | None) -> str:
        """Return `metric` or the default. Raise `InputError` if it is not one of `metrics`."""
        if metric is not None and metric not in self.metrics:
            choices = " or ".join(self.metrics)
            raise InputError(Option("metric"), f" must be {choices} for these labels, not {metric}")
        return metric or self.metrics[0]

    def encode_known(self, labels: Any) -> np.ndarray:
        """Encode `labels` against the existing classes, dropping unseen labels."""
        return self.align_classes(self.encode(labels, log_merges=False)[0])

    def count_decisions(
        self, decisions: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None
    ) -> ClassCounts:
        """Return the weighted per-class counts of `decisions` against `y`."""
        return ClassCounts.from_indicators(
            self.to_indicator_matrix(decisions), self.to_indicator_matrix(y), weight
        )

    def score(self, decisions: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None) -> float:
        """Return the weighted score that `measure` names, from 0 to 1."""
        return micro_f1(self.count_decisions(decisions, y, weight))

    def score_outputs(self, outputs: np.ndarray, y: np.ndarray, weight: np.ndarray | None = None) -> float:
        return self.score(self.decide(self.compute_probabilities(outputs)), y, weight)

    def get_output_index(self, label: Label) -> int:
        indices, _ = self.get_class_indices([label])
        return int(indices[0]) if indices[0] < len(self.classes) else super().get_output_index(label)

    def compute_sample_weights(
        self, y: np.ndarray, training_indices: np.ndarray, class_weight: str | Mapping[Any, float]
    ) -> np.ndarray:
        """Return the mean class weight `(documents,)` over each document's classes.

        Args:
            y: The encoded labels.
            training_indices: The documents whose class frequencies `"balanced"` equalizes.
            class_weight: `"balanced"`, or a weight for each of some classes.
        """
        if isinstance(class_weight, str):
            class_sizes = self.to_indicator_matrix(y[training_indices]).sum(axis=0)
            weights = class_sizes.mean() / np.maximum(class_sizes, 1)
        else:
            indices, classes = self.get_class_indices(class_weight)
            if unseen := classes[len(self.classes) :]:
                raise InputError(Option("class_weight"), f" names {unseen[0]!r}, which is not a class")
            weights = np.ones(len(self.classes))
            weights[indices] = list(class_weight.values())
        indicators = self.to_indicator_matrix(y)
        label_counts = indicators.sum(axis=1)
        return np.where(label_counts > 0, indicators @ weights / np.maximum(label_counts, 1), 1)

    def get_class_indices(
        self, labels: Iterable[Label], log_merges: bool = False
    ) -> tuple[np.ndarray, list[Label]]:
        """Return the class index of each label, and `classes` extended by the unseen labels.

        An exact match takes precedence over a match by `normalize_label`, such as `"TRUE"` for `True`, and
        that over a match by `fold_spelling`, which requires `merge_spellings`.
        """
        classes = list(self.classes)
        exact = {to_key(label): i for to_key in (str, get_label_key) for i, label in enumerate(classes)}
        key_counts = Counter(map(normalize_label, classes))
        normalized = {key: i for i, key in enumerate(map(normalize_label, classes)) if key_counts[key] == 1}
        folded = {fold_spelling(label): i for i, label in enumerate(classes)} if self.merge_spellings else {}
        merges = []
        indices = []
        for label in labels:
            if (key := get_label_key(label)) not in exact:
                exact[key] = exact.get(str(label), normalized.get(normalize_label(label), len(classes)))
                if self.merge_spellings and exact[key] == len(classes):
                    exact[key] = folded.setdefault(fold_spelling(label), len(classes))
                    if exact[key] < len(classes):
                        merges.append((label, classes[exact[key]]))
                if exact[key] == len(classes):
                    classes.append(label)
            indices.append(exact[key])
        if log_merges:
            log_merged_spellings(merges)
        return np.array(indices, np.int64), classes

    @cached_property
    def class_array(self) -> np.ndarray:
        """`classes` as an array that preserves the type of each label."""
        types = set(map(type, self.classes))
        return np.array(self.classes, dtype=None if len(types) == 1 and types != {str} else object)
