"""Runs trials concurrently on joblib workers, which need no access to the output directory."""

import io
import logging
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from filelock import Timeout
from joblib import Parallel, delayed

from pyg_textgnn.experiments.data import ExperimentData
from pyg_textgnn.experiments.fingerprint import CACHED_FUNCTION_TYPE, get_installed_package
from pyg_textgnn.experiments.runs import Run, RunKey
from pyg_textgnn.experiments.trial import TIME_MEASUREMENTS, Trial, filter_logs, run_trial
from pyg_textgnn.experiments.variants import REGISTRIES, Variant, prefix_errors
from pyg_textgnn.graph.plugins import is_built_in
from pyg_textgnn.utils.errors import InputError, Option
from pyg_textgnn.utils.filesystem import acquire_file_lock

logger = logging.getLogger("pyg_textgnn")

Runner = Callable[[Iterable[Trial]], Iterator[tuple[RunKey, Run]]]

# Workers import these by name even if they are editable installs, which otherwise count as user code.
DEPENDENCIES = ("numpy", "pandas", "scipy", "sklearn", "torch", "torch_geometric", "transformers")


def make_parallel_runner(data: ExperimentData, variants: Iterable[Variant], n_jobs: int | None) -> Runner:
    """Serialize the data, the variants and the user's code once, and return a function that runs trials.

    User modules are pickled by value. A worker may be unable to import them, or may hold an outdated copy
    from an earlier call.

    Raises:
        InputError: If a variant or a registered plugin cannot be pickled.
    """
    modules = _find_user_modules()
    environment = os.getcwd(), list(map(os.path.abspath, sys.path)), [module.__name__ for module in modules]
    plugins = [{name: code for name, code in each.items() if not is_built_in(code)} for each in REGISTRIES]
    # Payloads are `bytes`, which Dask's back end does not scatter: a lost worker would take them with it.
    shared = _serialize(data, modules), environment, uuid.uuid4().hex
    payloads = {}
    for variant in variants:
        with prefix_errors(variant.name):
            payloads[variant] = _serialize((variant, plugins, variant.resolve_hardware()), modules)

    def run_trials(trials: Iterable[Trial]) -> Iterator[tuple[RunKey, Run]]:
        """Yield each run as it finishes, and log its warnings in this process."""
        tasks = (delayed(_run_in_worker)(trial[1:], payloads[trial.variant], *shared) for trial in trials)
        parallel = Parallel(n_jobs, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs")
        for key, run, warnings in parallel(tasks):
            for message in warnings:
                logger.warning(message)
            yield key, run

    return run_trials


@contextmanager
def reserve_gpu(call_id: str) -> Iterator[None]:
    """Make a GPU that no other job of this call uses the current device. Surplus jobs share them evenly.

    Jobs on one machine claim slots through lock files, which a killed worker releases.
    """
    with ExitStack() as stack:
        for slot in count():
            with suppress(Timeout):
                path = Path(tempfile.gettempdir(), f"pyg-textgnn-{call_id}-{slot}.lock")
                stack.enter_context(acquire_file_lock(path, wait=False))
                break
        stack.enter_context(torch.cuda.device(slot % torch.cuda.device_count()))
        yield


def _run_in_worker(
    trial_fields: tuple[Any, ...],
    variant_payload: bytes,
    data_payload: bytes,
    environment: tuple[Any, ...],
    call_id: str,
) -> tuple[RunKey, Run, list[str]]:
    _restore_environment(*environment)
    variant, plugins, expected_hardware = cloudpickle.loads(variant_payload)
    for registry, entries in zip(REGISTRIES, plugins, strict=True):
        registry.update(entries)
    trial = Trial(variant, *trial_fields)
    warnings: list[str] = []

    def capture_warning(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            warnings.append(record.getMessage())
        return False

    with prefix_errors(variant.name), filter_logs(capture_warning), ExitStack() as stack:
        if (hardware := variant.resolve_hardware()) != expected_hardware:  # The run's key names the hardware.
            raise InputError(
                f"a worker would train with {hardware}, but this process with {expected_hardware}: set ",
                Option("device"),
                " and ",
                Option("precision"),
            )
        if hardware[0] == "cuda":
            stack.enter_context(reserve_gpu(call_id))
        run = run_trial(trial, cloudpickle.loads(data_payload))
    for name in TIME_MEASUREMENTS:  # Contention between jobs distorts them.
        del run.measurements[name]
    return trial.key, run, warnings


def _restore_environment(working_directory: str, import_paths: list[str], module_names: list[str]) -> None:
    """Resolve relative paths and imports as the calling process does, as far as this machine has them."""
    if os.path.isdir(working_directory):
        os.chdir(working_directory)
    sys.path += [path for path in import_paths if path not in sys.path]
    for name in module_names:  # PyG looks up the module of a `MessagePassing` subclass in `sys.modules`.
        if name not in sys.modules and find_spec(name) is None:
            sys.modules[name] = ModuleType(name)


def _find_user_modules() -> list[ModuleType]:
    return [
        module
        for name, module in sys.modules.copy().items()
        if "." not in name and name not in DEPENDENCIES and isinstance(module, ModuleType)
        if vars(module).get("__name__") == name and not get_installed_package(vars(module))
    ]


def _serialize(value: Any, modules: Sequence[ModuleType]) -> bytes:
    """Pickle `value`, with the functions and classes of `modules` and their submodules by value."""
    buffer = io.BytesIO()
    with ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _CodePickler(buffer).dump(value)
        except Exception as error:  # Pickling calls methods of the user's objects, which may raise anything.
            message = f"the data or code cannot be pickled for a worker process ({error}): use "
            raise InputError(message, Option("n_jobs", 1)) from error
    return buffer.getvalue()


class _CodePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """`functools.cache` wrappers pickle themselves by name, which a worker may be unable to import."""
        if isinstance(value, CACHED_FUNCTION_TYPE):
            parameters = value.cache_parameters()
            return (lambda function: lru_cache(**parameters)(function)), (value.__wrapped__,)
        return super().reducer_override(value)
