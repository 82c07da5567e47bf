"""Plans the trials of a comparison, trains those that have no stored run, and collects the results."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from filelock import Timeout
from joblib import effective_n_jobs
from tqdm.auto import tqdm

from pyg_textgnn.experiments.cost import measure_peak_memory
from pyg_textgnn.experiments.data import ExperimentData
from pyg_textgnn.experiments.fingerprint import compute_digest
from pyg_textgnn.experiments.parallel import Runner, make_parallel_runner
from pyg_textgnn.experiments.runs import FULL_MODEL, Run, RunKey, RunStore
from pyg_textgnn.experiments.trial import Trial, filter_logs, run_trial, warm_up_variant
from pyg_textgnn.experiments.variants import Variant, prefix_errors
from pyg_textgnn.text import Tokenizer
from pyg_textgnn.text.records import contains_pairs
from pyg_textgnn.training.data import log_overlap
from pyg_textgnn.version import __version__

logger = logging.getLogger("pyg_textgnn")


class TrialRunner:
    """The trials of one comparison, ordered by seed and fold so that a faulty variant fails early."""

    def __init__(
        self, data: ExperimentData, variants: Sequence[Variant], seeds: Sequence[int], store: RunStore
    ) -> None:
        self.data = data
        self.store = store
        self.trials: list[Trial] = []
        self._messages: set[str] = set()
        self._warm_variants: set[str] = set()
        fingerprints = {variant: variant.compute_key(data.scorer.encoding) for variant in variants}
        has_pairs = contains_pairs(data.train.records)
        fixed = {variant: variant.find_fixed_settings(has_pairs) for variant in variants}
        for seed in seeds:
            for fold, (train_rows, test_rows) in enumerate(data.make_splits(seed)):
                split_key = compute_digest(data.fingerprint, test_rows)
                for variant in variants:
                    # A deterministic estimator has one run per split, which all seeds share.
                    run_seed = seed if variant.seed_parameters else None
                    run_key = compute_digest(split_key, fingerprints[variant], run_seed)
                    key = RunKey(run_key, compute_digest(data.fingerprint, fingerprints[variant]))
                    if fixed[variant]:
                        run_key, variant_key = (compute_digest(part, fixed[variant]) for part in key[:2])
                        key = RunKey(run_key, variant_key, previous=key)
                    self.trials.append(Trial(variant, seed, fold, train_rows, test_rows, key))

    def collect_runs(self) -> dict[str, dict[int, list[Run]]]:
        """Return the runs by variant name, seed and fold. A seed with a missing fold is omitted."""
        runs: dict[str, dict[int, list[Any]]] = {}
        for trial in self.trials:
            run = self.store.load_run(trial.key)
            runs.setdefault(trial.variant.name, {}).setdefault(trial.seed, []).append(run)
        complete = {name: {seed: each for seed, each in runs[name].items() if all(each)} for name in runs}
        return {name: runs_by_seed for name, runs_by_seed in complete.items() if runs_by_seed}

    def train_missing(self, redo: bool, n_jobs: int | None, verbose: bool | None) -> None:
        """Train and store each run that is missing or stale, or with `redo` every run."""
        run_trials: Runner = self._run_sequentially
        if (n_jobs or effective_n_jobs(None)) != 1:
            variants = dict.fromkeys(trial.variant for trial in self.trials)
            run_trials = make_parallel_runner(self.data, variants, n_jobs)
        for variant_key in {trial.key.variant for trial in self.trials if redo}:
            self.store.invalidate_variant(variant_key)
        pending = self._find_pending()
        total = len(pending)
        finished_count = len({trial.key for trial in self.trials}) - total
        logger.info(f"{total:,} runs to train, and {finished_count:,} already finished")
        if pending and not self.data.folds:
            corpus = Tokenizer().encode([*self.data.train.records, *self.data.test.records])
            log_overlap(corpus, len(self.data.train.records), "test")
        is_hidden = not pending or (None if verbose is None else not verbose)  # None: hidden unless on a TTY.
        self._progress_bar = tqdm(total=total, unit="run", leave=False, smoothing=0, disable=is_hidden)
        locks: dict[RunKey, ExitStack] = {}

        def load_current_run(key: RunKey) -> Run | None:
            run = self.store.load_run(key)
            return run if run and run.version == __version__ else None

        def claim_trials(stack: ExitStack) -> Iterator[Trial]:
            """Yield the pending trials that no other process has locked or finished, locking each one."""
            for key, trial in list(pending.items()):
                locks[key] = stack.enter_context(ExitStack())
                with suppress(Timeout):
                    locks[key].enter_context(self.store.lock_run(key, blocking=False))
                    if load_current_run(key) is None:
                        yield trial
                    else:
                        locks[key].close()

        def report_run(key: RunKey, run: Run) -> None:
            summary = self._format_result(pending.pop(key), run)
            logger.info(f"run {total - len(pending)} of {total}: {summary}")
            self._progress_bar.update()

        with self._progress_bar, filter_logs(self._is_new_message):
            while pending:
                with ExitStack() as stack:
                    for key, run in run_trials(claim_trials(stack)):
                        self.store.save_run(key, run)
                        locks[key].close()
                        report_run(key, run)
                # Other processes have the remaining runs. Waiting without holding a lock cannot deadlock.
                for key in list(pending):
                    with self.store.lock_run(key, blocking=True):
                        if stored_run := load_current_run(key):
                            report_run(key, stored_run)

    def _find_pending(self) -> dict[RunKey, Trial]:
        versions = {
            trial.key: run.version for trial in self.trials if (run := self.store.load_run(trial.key))
        }
        # Another release may train differently, so its networks are never paired with this release's.
        networks = [trial for trial in self.trials if trial.variant.is_network]
        current_seeds = {
            trial.seed for trial in networks if versions.get(trial.key, __version__) == __version__
        }
        pending: dict[RunKey, Trial] = {}
        for trial in self.trials:
            needs_current_version = trial.variant.is_network and trial.seed in current_seeds
            if trial.key not in versions or (needs_current_version and versions[trial.key] != __version__):
                pending.setdefault(trial.key, trial)
        return pending

    def _run_sequentially(self, trials: Iterable[Trial]) -> Iterator[tuple[RunKey, Run]]:
        """Yield each trial's run, with its time and memory measurements."""
        progress_bar = self._progress_bar
        for trial in trials:
            variant = trial.variant
            progress_bar.set_description_str(self._format_trial(trial))
            if variant.is_network and variant.name not in self._warm_variants:
                warm_up_variant(variant, self.data)
                self._warm_variants.add(variant.name)
            # Every `fit` would log the same data summary.
            with (
                prefix_errors(variant.name),
                filter_logs(lambda record: record.levelno >= logging.WARNING),
                measure_peak_memory(variant.device) as memory,
            ):
                run = run_trial(
                    trial, self.data, lambda entry: progress_bar.set_postfix_str(f"epoch {entry['epoch']}")
                )
            run.measurements |= memory
            yield trial.key, run

    def _is_new_message(self, record: logging.LogRecord) -> bool:
        """Pass only the first occurrence of each message, since all runs log the same warnings."""
        is_new = record.getMessage() not in self._messages
        self._messages.add(record.getMessage())
        self._progress_bar.clear()
        return is_new

    def _format_trial(self, trial: Trial) -> str:
        return f"{trial.variant.name}, seed {trial.seed}" + f", fold {trial.fold + 1}" * bool(self.data.folds)

    def _format_result(self, trial: Trial, run: Run) -> str:
        scorer, seconds = self.data.scorer, run.measurements.get("seconds")
        score = scorer.compute_score(scorer.merge_folds([run], FULL_MODEL), run.rows)
        spec = ".2%" if scorer.is_percentage else ".4g"
        duration = "" if seconds is None else f" after {seconds:,.1f} s"
        return f"{self._format_trial(trial)}: {scorer.metric.name} {score:{spec}}{duration}"
