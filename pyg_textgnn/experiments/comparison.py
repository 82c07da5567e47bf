"""The result of a comparison, and the statistics that are derived from its runs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from pyg_textgnn.experiments import report
from pyg_textgnn.experiments.data import ExperimentData
from pyg_textgnn.experiments.runs import FULL_MODEL, Run
from pyg_textgnn.experiments.scorers import Rows
from pyg_textgnn.experiments.significance import Difference, adjust_holm, assign_blocks, estimate_difference
from pyg_textgnn.utils.errors import InputError, format_values
from pyg_textgnn.utils.filesystem import write_atomically
from pyg_textgnn.visualization import plots

ALL_ROWS = slice(None)


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of :func:`compare`. Printing it shows the tables. Scores are never in percent.

    A `part` argument selects the full model (`"whole"`) or one component of the ensemble (`"graph"` or
    `"lexical"`). For a model without components, `"graph"` is the full model.

    Attributes:
        data: The documents, labels and metric.
        runs: For each variant name and seed, the run on the test set or the run of each fold.
        lengths: The token counts that delimit the length bins, or None for the quartiles.
    """

    data: ExperimentData
    runs: dict[str, dict[int, list[Run]]]
    lengths: Sequence[int] | None = None
    _jackknife_cache: dict[Any, np.ndarray] = field(default_factory=dict, init=False, compare=False)

    @property
    def reference(self) -> str:
        """The name of the first variant, which the others are compared with."""
        return next(iter(self.runs))

    def get_parts(self, name: str) -> list[str]:
        """Return the valid values of `part` for the variant `name`."""
        return list(dict.fromkeys([FULL_MODEL, "graph", *self._get_runs(name)[0].predictions]))

    def predictions(self, name: str, seed: int, part: str = FULL_MODEL) -> Any:
        """Return a variant's predicted labels for the test set, or its out-of-fold predictions.

        Args:
            name: The variant.
            seed: The seed of the run.
            part: The full model or a component.

        Returns:
            One prediction for each document, in the format of the training labels.

        Raises:
            InputError: If there is no such variant, seed or part.
        """
        return self.data.scorer.decode_labels(self._get_predictions(name, seed, part))

    def scores(self, name: str, part: str = FULL_MODEL, rows: Rows = ALL_ROWS) -> list[float]:
        """Return a variant's score for each seed.

        Args:
            name: The variant.
            part: The full model or a component.
            rows: The indices of the test documents to score. The default is all of them.

        Returns:
            The scores in seed order. A deterministic estimator has one score on a test set.
        """
        _check_choice("variant", name, list(self.runs))
        seeds = {id(runs[0]): seed for seed, runs in self.runs[name].items()}.values()
        return [
            self.data.scorer.compute_score(self._get_predictions(name, seed, part), rows) for seed in seeds
        ]

    def difference(
        self, name: str, reference: str, part: str = FULL_MODEL, rows: Rows = ALL_ROWS
    ) -> Difference | None:
        """Estimate the score of `name` minus the score of `reference`, paired over their common seeds.

        Args:
            name: The variant.
            reference: The variant whose score is subtracted.
            part: The full model or a component.
            rows: The indices of the test documents to score. The default is all of them.

        Returns:
            A named tuple of `value`, the 95% confidence `interval` and the two-sided `p_value`. None if the
            variants have no common seed, or `rows` has fewer than two independent groups.
        """
        for variant in (name, reference):
            _check_choice("variant", variant, list(self.runs))
        seeds = [seed for seed in self.runs[name] if seed in self.runs[reference]]
        scorer = self.data.scorer
        rows = np.arange(len(scorer.label_counts))[rows]
        rows = rows[scorer.label_counts[rows] > 0]
        blocks = assign_blocks(self.data.test_groups[rows])
        if name == reference:
            return Difference(0.0, (0.0, 0.0), 1.0)
        if not seeds or not blocks.any():
            return None

        def compute_scores(variant: str, seed: int) -> np.ndarray:
            """Return the score on all rows, followed by the leave-one-block-out scores."""
            key = variant, seed, part, rows.tobytes()
            if key not in self._jackknife_cache:
                y_pred = self._get_predictions(variant, seed, part)
                jackknife = scorer.compute_jackknife_scores(y_pred, rows, blocks)
                self._jackknife_cache[key] = np.append(scorer.compute_score(y_pred, rows), jackknife)
            return self._jackknife_cache[key]

        differences = np.array(
            [compute_scores(name, seed) - compute_scores(reference, seed) for seed in seeds]
        )
        label_count, limit = scorer.label_counts[rows].sum(), 1.0 if scorer.is_percentage else np.inf
        return estimate_difference(
            differences[:, 0],
            differences[:, 1:],
            label_count / scorer.score_range,
            bool(self.data.folds),
            limit,
        )

    def get_measurements(self, name: str, measurement: str) -> list[float]:
        """Return a `measurement`, such as `"seconds"`, from each run of the variant `name` that has it."""
        return [
            run.measurements[measurement] for run in self._get_runs(name) if measurement in run.measurements
        ]

    def find_differing_settings(self) -> dict[str, dict[str, list[Any]]]:
        """Return each setting that differs between variants, with its distinct values by variant name."""
        settings: dict[str, dict[str, list[Any]]] = {}
        for name in self.runs:
            for run in self._get_runs(name):
                for setting, value in run.settings.items():
                    if value not in (values := settings.setdefault(setting, {}).setdefault(name, [])):
                        values.append(value)
        return {
            setting: by_variant
            for setting, by_variant in settings.items()
            if any(values != next(iter(by_variant.values())) for values in by_variant.values())
        }

    def to_dict(self) -> dict[str, Any]:
        """Return all results as JSON values, as in `comparison.json`. The tables and the plot use these."""
        variants = [self._summarize_variant(name) for name in self.runs]
        tested = [variant for variant in variants[1:] if variant["p_value"] is not None]
        for variant, p_value in zip(tested, adjust_holm([each["p_value"] for each in tested]), strict=True):
            variant["adjusted_p_value"] = p_value
        return {
            "metric": self.data.scorer.metric.name,
            "is_percentage": self.data.scorer.is_percentage,
            "documents": len(self.data.test.records),
            "groups": int(self.data.test_groups.max()) + 1,
            "folds": self.data.folds,
            "variants": variants,
            "differing_settings": self.find_differing_settings(),
        }

    def to_markdown(self) -> str:
        """Return the tables and their notes as Markdown."""
        return report.render_markdown(self.to_dict())

    def to_latex(self) -> str:
        """Return the tables as LaTeX source, which requires the booktabs package."""
        return report.render_latex(self.to_dict())

    def plot(self) -> Any:
        """Return a matplotlib `Figure` of each seed's score, the differences, and the scores by length."""
        return plots.plot_comparison(self.to_dict())

    def save(self, folder: str | Path) -> None:
        """Write `comparison.md`, `.tex`, `.csv`, `.json`, `.png` and `.pdf`.

        Args:
            folder: The output directory. It is created if necessary.
        """
        results = self.to_dict()
        contents = {
            "md": report.render_markdown(results),
            "tex": report.render_latex(results),
            "csv": report.render_csv(results),
            "json": json.dumps(results, indent=1, ensure_ascii=False),
        }
        figure = plots.plot_comparison(results)
        Path(folder).mkdir(parents=True, exist_ok=True)
        with FileLock(Path(folder, "runs", ".locks", "tables")):  # Other processes may share the directory.
            for suffix, content in contents.items():
                write_atomically(
                    Path(folder, f"comparison.{suffix}"), content.encode(errors="backslashreplace")
                )
            for suffix in ("png", "pdf"):
                plots.save_figure(figure, Path(folder, f"comparison.{suffix}"))

    def __repr__(self) -> str:
        return self.to_markdown() if self.runs else "No run is finished."

    _repr_markdown_ = __repr__

    def _summarize_variant(self, name: str) -> dict[str, Any]:
        first_run = self._get_runs(name)[0]
        summary = {"name": name, **self._summarize_scores(name), "seeds": list(self.runs[name])}
        summary["adjusted_p_value"] = 1.0 if name == self.reference else None
        summary["validation"] = _compute_mean(self.get_measurements(name, f"validation_{FULL_MODEL}"))
        for measurement in ("seconds", "cpu_seconds", "predict_seconds", "calibration_error"):
            summary[measurement] = _compute_mean(self.get_measurements(name, measurement))
        for measurement in ("peak_mb", "peak_gpu_mb"):
            summary[measurement] = max(self.get_measurements(name, measurement), default=None)
        components = [part for part in first_run.predictions if part != FULL_MODEL]
        summary["parts"] = {part: self._summarize_scores(name, part) for part in components}
        return summary | {"by_length": self._summarize_by_length(name), "settings": first_run.settings}

    def _summarize_scores(self, name: str, part: str = FULL_MODEL, rows: Rows = ALL_ROWS) -> dict[str, Any]:
        scores = self.scores(name, part, rows)
        is_comparable = part in self.get_parts(self.reference)
        difference = self.difference(name, self.reference, part, rows) if is_comparable else None
        return {
            "mean": _compute_mean(scores),
            "std": float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
            "scores": scores,
            "difference": difference and difference.value,
            "interval": difference and list(difference.interval),
            "p_value": difference and difference.p_value,
        }

    def _summarize_by_length(self, name: str) -> list[dict[str, Any]]:
        lengths = self.data.lengths
        bin_edges = np.quantile(lengths, [0.25, 0.5, 0.75]) if self.lengths is None else sorted(self.lengths)
        bin_ids = np.searchsorted(bin_edges, lengths)
        return [
            {"tokens": [int(lengths[rows].min()), int(lengths[rows].max())], "documents": len(rows)}
            | self._summarize_scores(name, rows=rows)
            for rows in (np.flatnonzero(bin_ids == bin_id) for bin_id in np.unique(bin_ids))
        ]

    def _get_runs(self, name: str) -> list[Run]:
        _check_choice("variant", name, list(self.runs))
        return [run for runs in self.runs[name].values() for run in runs]

    def _get_predictions(self, name: str, seed: int, part: str) -> np.ndarray:
        _check_choice("part", part, self.get_parts(name), name)
        _check_choice("seed", seed, list(self.runs[name]), name)
        return self.data.scorer.merge_folds(self.runs[name][seed], part)


def _check_choice(kind: str, value: Any, choices: list[Any], subject: str = "the comparison") -> None:
    if value not in choices:
        raise InputError(f"{subject} has no {kind} {value!r}: choose from {format_values(choices)}")


def _compute_mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if values else None
