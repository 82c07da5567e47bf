"""The result of one training run, and the directory that stores results for later calls."""

import io
import json
import logging
import uuid
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from pyg_textgnn.utils.filesystem import write_atomically
from pyg_textgnn.version import __version__

logger = logging.getLogger("pyg_textgnn")

FULL_MODEL = "whole"  # The `part` that stands for the complete ensemble.


@dataclass
class Run:
    """One variant, trained with one seed and evaluated on the test set or on one fold.

    Attributes:
        rows: The indices of its test documents in the test set, or in the cross-validated data.
        predictions: The encoded predictions for `rows`, of the full model (`"whole"`) and of each component.
        settings: The resolved settings, as JSON values.
        measurements: `seconds` and `cpu_seconds` of training, `predict_seconds`, `peak_mb`, `peak_gpu_mb`,
            `calibration_error` and `validation_<part>`, each where it applies.
        version: The library version that trained it. Version 0.2.0 did not always record this.
    """

    rows: np.ndarray
    predictions: dict[str, np.ndarray]
    settings: dict[str, Any]
    measurements: dict[str, float]
    version: str | None = __version__


class RunKey(NamedTuple):
    """The identity of a run.

    Attributes:
        run: Its digest.
        variant: The digest that all runs of its variant on the same data share.
        previous: Its key in version 0.2.0, if that was different.
    """

    run: str
    variant: str
    previous: "RunKey | None" = None


class RunStore:
    """Finished runs, with one file per run in `directory`, which processes may share, or only in memory."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self._runs: dict[RunKey, Run] = {}
        self._generations: dict[str, str | None] = {}

    def load_run(self, key: RunKey) -> Run | None:
        """Return the run, or None if it is missing, unreadable or invalidated."""
        if key not in self._runs and self.directory and (path := self.directory / f"{key.run}.npz").exists():
            generation = self._get_generation(self.directory, key)
            try:
                arrays = np.load(io.BytesIO(path.read_bytes()))
                record = json.loads(arrays["record"].item())
                predictions = {part: arrays[part] for part in record["parts"]}
                if record.get("generation") == generation:
                    metadata = record["settings"], record["figures"], record.get("version")
                    self._runs[key] = Run(arrays["rows"], predictions, *metadata)
            except Exception as error:  # zipfile, zlib, NumPy and json each raise different errors.
                logger.warning(f"{path} is unreadable, so its run counts as missing: {error}")
        is_missing = key not in self._runs
        if is_missing and key.previous and self.directory and not self._get_generation(self.directory, key):
            run = self.load_run(key.previous)  # In later versions, that key belongs to another variant.
            return run if run and run.version in (None, "0.2.0") else None
        return self._runs.get(key)

    def save_run(self, key: RunKey, run: Run) -> None:
        self._runs[key] = run
        if self.directory:
            record: dict[str, Any] = {
                "parts": list(run.predictions),
                "settings": run.settings,
                "figures": run.measurements,
            }
            record |= {"version": run.version, "generation": self._get_generation(self.directory, key)}
            arrays: dict[str, Any] = {"record": json.dumps(record), "rows": run.rows, **run.predictions}
            content = io.BytesIO()
            np.savez_compressed(content, **arrays)
            write_atomically(self.directory / f"{key.run}.npz", content.getvalue())

    def invalidate_variant(self, variant_key: str) -> None:
        """Mark a variant's stored runs as stale, atomically for all seeds, by starting a new generation."""
        if self.directory and self.directory.exists():
            write_atomically(self.directory / f"{variant_key}.generation", uuid.uuid4().hex.encode())

    def lock_run(self, key: RunKey, blocking: bool) -> AbstractContextManager[Any]:
        """Exclude other processes from training this run. Unless `blocking`, entering may raise `Timeout`."""
        if self.directory is None:
            return nullcontext()
        return FileLock(self.directory / ".locks" / key.run, blocking=blocking, thread_local=False)

    def _get_generation(self, directory: Path, key: RunKey) -> str | None:
        # The first value is kept, so a run that began before another process's `redo` is stored as stale.
        path = directory / f"{key.variant}.generation"
        return self._generations.setdefault(key.variant, path.read_text() if path.exists() else None)
