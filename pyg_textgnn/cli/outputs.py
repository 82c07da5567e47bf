"""The predictions and evaluation reports that the commands print, for each task."""

import logging
from typing import Any

from pyg_textgnn.io import LabelledData
from pyg_textgnn.utils.errors import InputError, Option, format_values

logger = logging.getLogger("pyg_textgnn")

Prediction = dict[str, Any]


class ClassOutput:
    """The outputs of a fitted classifier. The outputs of the other tasks extend it."""

    unit = "documents"

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        self.target = estimator.target_

    def predict(self, records: list[Any], top_k: int | None) -> list[Prediction]:
        """Return a JSON object for each record."""
        return self._describe_probabilities(self.estimator.predict_proba(records), top_k)

    def to_cells(self, prediction: Prediction, separator: str) -> Prediction:
        """Convert a prediction to table cells: one column per top label, and lists joined by `separator`."""
        top = prediction.pop("top", [])
        cells = {
            key: separator.join(map(str, value)) if isinstance(value, list) else value
            for key, value in prediction.items()
        }
        return cells | {f"top{rank}_{key}": entry[key] for rank, entry in enumerate(top, 1) for key in entry}

    def evaluate(self, data: LabelledData) -> Any:
        """Evaluate the model on `data`, and warn of unseen labels and of classes that are never predicted."""
        evaluation = self.estimator.evaluate(data.records, data.labels)
        if evaluation.unseen:
            logger.warning(
                "labels not seen in training count as errors: %s", format_values(evaluation.unseen)
            )
        if evaluation.never_predicted:
            logger.warning("classes that were never predicted: %s", format_values(evaluation.never_predicted))
        return evaluation

    def format_summary(self, evaluation: Any) -> str:
        """Format the overall metrics as one line."""
        metrics = "" if self.target.exclusive else f", micro-F1 {evaluation.micro_f1:.2%}"
        metrics += f", weighted F1 {evaluation.weighted_f1:.2%}" if self.unit == "spans" else ""
        return (
            f"accuracy {evaluation.accuracy:.2%}{metrics}, macro-F1 {evaluation.macro_f1:.2%} "
            f"({len(evaluation.true):,} {self.unit})"
        )

    def format_report(self, evaluation: Any) -> str:
        """Format all metrics as a table."""
        # The label is the last column, so that wide characters and long names do not break the alignment.
        lines = ["precision   recall       F1    support  label"]
        unseen = set(map(str, evaluation.unseen))
        for row in evaluation.per_class():
            label = str(row["label"])
            name = (label if label.isprintable() else repr(label)) + " (not in training)" * (label in unseen)
            lines.append(
                f"{row['precision']:9.2%}{row['recall']:9.2%}{row['f1']:9.2%}{row['support']:11,}  {name}"
            )
        calibration = f"expected calibration error {evaluation.calibration_error:.3f}"
        return "\n".join([*lines, "", self.format_summary(evaluation), calibration])

    def _describe_probabilities(self, probabilities: Any, top_k: int | None) -> list[Prediction]:
        classes = self.target.classes
        predictions = []
        for scores, decision in zip(probabilities, self.target.decide(probabilities), strict=True):
            ranking = (-scores).argsort(kind="stable")
            prediction: Prediction
            if self.target.exclusive:
                prediction = {"label": classes[decision], "probability": float(scores[decision])}
            else:
                selected = ranking[decision[ranking] > 0]
                prediction = {
                    "labels": [classes[i] for i in selected],
                    "probabilities": scores[selected].tolist(),
                }
            if top_k:
                prediction["top"] = [
                    {"label": classes[i], "probability": float(scores[i])} for i in ranking[:top_k]
                ]
            predictions.append(prediction)
        return predictions


class SpanOutput(ClassOutput):
    """A list of labelled spans for each record, in a form that the readers accept as input."""

    unit = "spans"

    def predict(self, records: list[Any], top_k: int | None) -> list[Prediction]:
        predictions = []
        all_spans = self.estimator.get_spans(records)
        for spans, probabilities in zip(all_spans, self.estimator.predict_proba(records), strict=True):
            pairs = zip(spans.tolist(), self._describe_probabilities(probabilities, top_k), strict=True)
            predictions.append(
                {"spans": [{"start": start, "end": end} | label for (start, end), label in pairs]}
            )
        return predictions

    def to_cells(self, prediction: Prediction, separator: str) -> Prediction:
        return prediction  # The writer puts JSON in the cell.


class ScoreOutput(ClassOutput):
    """The expected score of each target and, for a target with a discrete scale, the rounded score."""

    def predict(self, records: list[Any], top_k: int | None) -> list[Prediction]:
        if top_k:
            raise InputError("a regression model has no labels to rank: omit ", Option("top_k"))
        scores = self.estimator.predict(records)
        predictions = []
        for row, rounded in zip(scores.tolist(), self.estimator.decide(scores).tolist(), strict=True):
            prediction = {"score": row, "rounded": rounded}
            if scores.ndim > 1:
                names = list(map(str, self.target.classes))
                on_scale = zip(names, rounded, self.target.levels, strict=True)
                prediction = {"scores": dict(zip(names, row, strict=True))}
                prediction["rounded"] = {name: value for name, value, levels in on_scale if levels}
            if not any(self.target.levels):
                del prediction["rounded"]
            predictions.append(prediction)
        return predictions

    def to_cells(self, prediction: Prediction, separator: str) -> Prediction:
        if "scores" not in prediction:
            return prediction
        rounded = prediction.get("rounded", {})
        return prediction["scores"] | {f"{name}_rounded": value for name, value in rounded.items()}

    def evaluate(self, data: LabelledData) -> Any:
        return self.estimator.evaluate(data.records, data.labels)

    def format_summary(self, evaluation: Any) -> str:
        metrics = ", ".join(f"{name} {value:.4g}" for name, value in evaluation.metrics.items())
        return f"{metrics} ({len(evaluation.y_true):,} documents)"

    def format_report(self, evaluation: Any) -> str:
        return str(evaluation)


TASK_OUTPUTS = {"classification": ClassOutput, "regression": ScoreOutput, "spans": SpanOutput}
