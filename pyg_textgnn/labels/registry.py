"""The target class for each label format."""

from typing import Any

from pyg_textgnn.labels.containers import parse_labels
from pyg_textgnn.labels.multiclass import MulticlassTarget
from pyg_textgnn.labels.multilabel import MultilabelTarget
from pyg_textgnn.labels.regression import RegressionTarget
from pyg_textgnn.labels.target import ClassTarget, Target
from pyg_textgnn.labels.validation import check_labels

# Keyed by `Target.form`. Register a new kind of target here so that saved models can load it.
TARGET_TYPES: dict[str, type[Target]] = {
    "single": MulticlassTarget,
    "lists": MultilabelTarget,
    "matrix": MultilabelTarget,
    "score": RegressionTarget,
    "scores": RegressionTarget,
}


def infer_target(labels: Any, validate: bool = False, merge_spellings: bool | None = None) -> ClassTarget:
    """Create the classification target for a set of training labels.

    Args:
        labels: One label or one collection of labels per document, or an indicator matrix.
        validate: Whether to reject labels that fail `check_labels`.
        merge_spellings: Whether spelling variants are one class. Defaults to `validate`.

    Returns:
        An uncalibrated `MulticlassTarget` or `MultilabelTarget`.
    """
    parsed = parse_labels(labels)
    merge_spellings = validate if merge_spellings is None else merge_spellings
    classes = parsed.get_classes(merge_spellings)
    if validate and parsed.form != "matrix":
        check_labels(parsed.rows if parsed.form == "lists" else (row[0] for row in parsed.rows))
    target_class = MulticlassTarget if parsed.form == "single" else MultilabelTarget
    return target_class(classes, parsed.form, merge_spellings=merge_spellings)


def load_target(state: dict[str, Any]) -> Target:
    """Restore a target from the dictionary that `Target.get_state` returned."""
    return TARGET_TYPES[state["form"]](**state)
