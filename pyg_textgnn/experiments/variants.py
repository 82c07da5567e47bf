"""The models of a comparison: their construction from the user's arguments, and their fingerprints."""

import inspect
import logging
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from sklearn.base import clone

from pyg_textgnn import estimators
from pyg_textgnn.estimators import TextEstimator
from pyg_textgnn.experiments.baselines import BASELINES
from pyg_textgnn.experiments.baselines.linear import LinearBaseline
from pyg_textgnn.experiments.fingerprint import KEY_VERSION, compute_digest, compute_path_digest
from pyg_textgnn.features.nodes import NODE_FEATURES
from pyg_textgnn.graph.edge_type import EDGE_TYPES
from pyg_textgnn.graph.plugins import Registry, normalize_specs
from pyg_textgnn.settings import contains_code, get_setting_specs, presets, to_json_value
from pyg_textgnn.utils.device import choose_device, choose_dtype
from pyg_textgnn.utils.errors import TASK_ESTIMATORS, InputError, Option

logger = logging.getLogger("pyg_textgnn")

REGISTRIES: tuple[Registry[Any], ...] = EDGE_TYPES, NODE_FEATURES
# These do not affect a variant's results, or are part of each run's key where they do.
UNHASHED_SETTINGS = ("verbose", "cache", "keep_labels", "random_state")
# The settings of version 0.2.0. Any other is hashed only if it is set, which keeps that version's run keys.
ORIGINAL_SETTINGS = """
    aggr backend batch_size class_weight conv deterministic device dropout edges encoder encoder_lr epochs
    features fill_vectors freeze_embeddings hidden_channels initial_gains input_dropout keep label_smoothing
    lexical lr max_pieces max_sentence_tokens max_sentences max_tokens merge_words metric near_copies
    num_steps optimizer pair_statistics patience positions precision preset private_numbers readout
    share_steps state_dropout stride sweep tokenizer type_weights update_bias validation_fraction
    vector_context vectors warmup weight_decay window word_statistics
""".split()  # noqa: SIM905


class Variant:
    """A named, unfitted estimator whose settings have been validated.

    Args:
        name: Its name in the report.
        spec: A dict of settings, an estimator or the name of a baseline.
        shared_settings: Settings that apply if the estimator accepts them and `spec` does not override them.
        plugin_files: The paths of the plugins that were imported for this variant.
        task: The task of the comparison.
    """

    def __init__(
        self,
        name: str,
        spec: Any,
        shared_settings: Mapping[str, Any],
        plugin_files: Sequence[str] = (),
        task: str = "classification",
    ) -> None:
        self.name = name
        self.plugin_files = plugin_files
        with prefix_errors(name):
            self.estimator = estimator = _make_estimator(spec, shared_settings, task)
            self.is_network = isinstance(estimator, TextEstimator)
            self.settings = (
                estimator.check_settings() if self.is_network else estimator.get_params(deep=False)
            )
            self.code = self.resolve_code()
        # One for each stochastic step of a pipeline, and none for a deterministic estimator.
        self.seed_parameters = [
            key for key in estimator.get_params() if key.split("__")[-1] == "random_state"
        ]
        # Training may fill a cache that the code reads, so the code is hashed before training.
        self._code_labels = {
            key: _format_code(value) for key, value in self.settings.items() if contains_code(value)
        }

    @property
    def device(self) -> torch.device:
        return choose_device(self.settings["device"] if self.is_network else "cpu")

    def resolve_hardware(self) -> tuple[str, str]:
        """Return the device type and the dtype with which this machine would train the variant."""
        precision = self.settings["precision"] if self.is_network else "fp32"
        return self.device.type, str(choose_dtype(precision, self.device, training=True))

    def clone_estimator(self, seed: int) -> Any:
        """Return an unfitted copy of the estimator, with every `random_state` set to `seed`."""
        return clone(self.estimator).set_params(**dict.fromkeys(self.seed_parameters, seed))

    def resolve_code(self) -> list[Any]:
        """Return the functions and classes that the names in the settings are currently registered as."""
        if self.is_network:
            return [
                registry.find_prototype(spec)
                for registry in REGISTRIES
                for spec in normalize_specs(self.settings.get(registry.setting) or ())
            ]
        parameters = self.estimator.get_params().values()
        nested = [_hash_paths(vars(value)) for value in parameters if isinstance(value, TextEstimator)]
        # A hyperparameter search may pass any registered name to a nested classifier.
        return [*map(dict, REGISTRIES), *nested] if nested else []

    def serialize_settings(self, fitted_estimator: Any) -> dict[str, Any]:
        """Return the model name and the resolved settings of `fitted_estimator`, as JSON values."""
        return {"model": getattr(self.estimator, "kind", type(self.estimator).__name__)} | {
            name: self._code_labels.get(name, to_json_value(value))
            for name, value in getattr(fitted_estimator, "settings_", {}).items()
            if name not in UNHASHED_SETTINGS
        }

    def compute_key(self, encoding: list[Any]) -> str:
        """Return `fingerprint`, combined with the scorer's `encoding` if it has one."""
        parts = self.fingerprint, encoding, self.settings.get("keep_labels")
        return compute_digest(*parts) if encoding else self.fingerprint

    def find_fixed_settings(self, has_pairs: bool) -> list[str]:
        """Return the explicit settings that `fit` could otherwise adapt, which `fingerprint` cannot tell."""
        if not self.is_network:
            return []
        explicit = self.estimator.get_explicit_values()
        if has_pairs:
            return sorted(explicit.keys() & {"edges", "num_steps", *presets.TEXT_PAIRS})
        return ["hidden_channels"] * (explicit.get("hidden_channels") == presets.DEFAULT["hidden_channels"])

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything that determines this variant's results, except the data and the seed."""
        settings: dict[str, Any] = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in sorted(self.settings.items())
            if value is not None and name not in UNHASHED_SETTINGS
        }
        if self.is_network:
            for name, spec in get_setting_specs(type(self.estimator)).items():
                if name not in ORIGINAL_SETTINGS and getattr(self.estimator, name) == spec.default:
                    settings.pop(name, None)
            if self.estimator.label_smoothing is not None:  # Multilabel training ignores the preset's value.
                settings["label_smoothing"] = [settings["label_smoothing"], "given"]
            settings["device"], dtype = self.resolve_hardware()
            settings["precision"] = [settings["precision"], dtype]
            settings = _hash_paths(settings)
        plugin_digests = list(map(compute_path_digest, self.plugin_files))
        try:
            return compute_digest(KEY_VERSION, type(self.estimator), settings, self.code, plugin_digests)
        except Exception as error:  # Pickling calls methods of the user's objects, which may raise anything.
            logger.warning(
                f"{self.name} is retrained on every call, because its code cannot be hashed: {error}"
            )
            return uuid.uuid4().hex


def make_variants(
    variants: Mapping[str, Any] | Iterable[Any],
    baselines: Iterable[str],
    shared_settings: Mapping[str, Any],
    task: str = "classification",
) -> list[Variant]:
    """Return a uniquely named :class:`Variant` for each of `variants`, followed by one for each baseline."""
    if isinstance(variants, str) or not isinstance(variants, Iterable):
        raise InputError(Option("variants"), " must be a list, or a dict of variants by name")
    specs = list(variants.items()) if isinstance(variants, Mapping) else [(None, spec) for spec in variants]
    specs += [(name, name) for name in parse_baselines(baselines, task)]
    if not specs:
        raise InputError(
            "there is nothing to compare: pass ", Option("variants"), " or ", Option("baselines")
        )
    by_name: dict[str, Variant] = {}
    for name, spec in specs:
        variant: Any = spec
        if not isinstance(spec, Variant):
            variant = Variant(str(name or _make_name(spec)), spec, shared_settings, task=task)
        candidates = [variant.name, *(f"{variant.name} ({index})" for index in range(2, len(specs) + 1))]
        variant.name = next(candidate for candidate in candidates if candidate not in by_name)
        by_name[variant.name] = variant
    return list(by_name.values())


def parse_baselines(baselines: Iterable[str], task: str) -> list[str]:
    """Return the validated baseline names from a list or a comma-separated string."""
    names = normalize_specs(baselines)
    if unknown := [name for name in names if name not in BASELINES[task]]:
        raise InputError(
            Option("baselines"), f" must be among {', '.join(BASELINES[task])} for {task}, not {unknown[0]!r}"
        )
    return names


def reject_unused_settings(names: Iterable[str], variants: Sequence[Variant]) -> None:
    """Raise `InputError` if no variant accepts one of the shared settings `names`."""
    for name in names:
        if not any(name in variant.estimator.get_params(deep=False) for variant in variants):
            raise InputError("no variant accepts ", Option(name), ": remove it")


@contextmanager
def prefix_errors(variant_name: str) -> Iterator[None]:
    """Add the variant's name to the message of an `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"variant {variant_name!r}: ", *error.args) from None


def _make_estimator(spec: Any, shared_settings: Mapping[str, Any], task: str) -> Any:
    if isinstance(spec, str | Mapping):
        overrides = {"model": spec} if isinstance(spec, str) else dict(spec)
        model = overrides.pop("model", "ggnn")
        model_classes = {kind: each for kind, each in TextEstimator.registry.items() if each.task == task}
        model_classes |= {"ggnn": getattr(estimators, TASK_ESTIMATORS[task])} | BASELINES[task]
        if model not in model_classes:
            raise InputError(Option("model"), f" must be one of {', '.join(model_classes)}, not {model!r}")
        estimator = model_classes[model]()
    elif not inspect.isclass(spec) and all(hasattr(spec, name) for name in ("fit", "predict", "get_params")):
        estimator, signature = clone(spec), inspect.signature(type(spec))
        overrides = {
            name: value
            for name, value in spec.get_params(deep=False).items()
            if name in shared_settings and value != signature.parameters[name].default
        }
    else:
        raise InputError(f"expected a dict of settings, an estimator or a baseline name, not {spec!r}")
    if isinstance(estimator, TextEstimator | LinearBaseline) and estimator.task != task:
        raise InputError(
            f"this estimator does not fit the task {task!r}: compare with task={estimator.task!r}"
        )
    if "random_state" in {**shared_settings, **overrides}:
        raise InputError(
            "all variants use the same seeds: pass ", Option("seeds"), ", not ", Option("random_state")
        )
    parameters = estimator.get_params(deep=False)
    if unknown := sorted(overrides.keys() - parameters.keys()):
        raise InputError(f"the model {model} does not accept ", Option(unknown[0]))
    accepted = {name: value for name, value in shared_settings.items() if name in parameters}
    return estimator.set_params(**accepted | overrides)


def _make_name(spec: Any) -> str:
    if isinstance(spec, Mapping):
        return ", ".join(f"{name}={to_json_value(value)}" for name, value in spec.items()) or "default"
    return " ".join(str(spec).split())


def _format_code(value: Any) -> Any:
    """Return `value` as JSON. Code gets a short digest, since `Window(2)` and `Window(5)` have one name."""
    if isinstance(value, list | tuple):
        return list(map(_format_code, value))
    with suppress(Exception):  # `Variant.fingerprint` warns about code that cannot be hashed.
        if contains_code(value):
            return f"{to_json_value(value)} {compute_digest(value)[:4]}"
    return to_json_value(value)


def _hash_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings`, with the paths of pretrained inputs replaced by digests of their contents."""
    path_settings = [name for name in ("vectors", "encoder") if settings.get(name)]
    return dict(settings) | {name: compute_path_digest(settings[name]) for name in path_settings}
