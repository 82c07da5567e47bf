"""Conversion between a :class:`TextModel` and the contents of a model directory."""

import copy
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from pyg_textgnn.estimators.model import TextModel
from pyg_textgnn.features.base import Arrays, SavedSource
from pyg_textgnn.graph.plugins import is_built_in, normalize_specs
from pyg_textgnn.labels.calibration import EnsembleCalibrator
from pyg_textgnn.labels.registry import load_target
from pyg_textgnn.lexical import LexicalModel
from pyg_textgnn.settings import CODE_SETTINGS, contains_code, get_setting_specs, to_json_value
from pyg_textgnn.storage import model_directory
from pyg_textgnn.utils.errors import CODE_PLACEHOLDER, InputError, Option
from pyg_textgnn.utils.rng import isolate_rng

PLUGIN_SETTINGS = ("edges", "features")  # Lists that may hold code. `load` requires only unregistered items.
ENCODER_PREFIX = "encoder."  # The weights of a fine-tuned encoder, which its feature source saves and loads.


def get_feature_state(model: TextModel) -> tuple[dict[str, Any], dict[str, Arrays]]:
    """Return the state of the preprocessing and the feature sources, as JSON and arrays by component."""
    state, preprocessing_arrays = model.get_preprocessing_state()
    arrays = {"own": preprocessing_arrays}
    state["sources"] = {}
    for source in model.sources:
        state["sources"][source.name], arrays[source.name] = source.get_state()
    return state, arrays


def save_model(model: TextModel, directory: str | Path, kind: str, params: dict[str, Any]) -> None:
    """Write `model` to `directory`, with its estimator's `kind` and constructor `params` as JSON."""
    try:
        json.dumps(model.metadata)
    except (TypeError, ValueError) as error:
        raise InputError(f"metadata_ must be JSON-serializable: {error}") from None
    state, arrays = get_feature_state(model)
    weights = model.network.state_dict()
    arrays["network"] = {
        name: weights[name].cpu().numpy() for name in weights if not name.startswith(ENCODER_PREFIX)
    }
    if model.lexical is not None:
        state["lexical"], arrays["lexical"] = model.lexical.get_state()
    description = {
        "model": kind,
        "params": params,
        "settings": model.settings.to_json(),
        "own_code": [name for name, value in vars(model.settings).items() if contains_code(value)],
        "labels": model.calibrator.target.get_state(),
        "mixer": model.calibrator.get_state(),
        "validation_scores": model.validation_scores,
        "history": model.history,
        "metadata": model.metadata,
    }
    flat_arrays = {f"{prefix}/{name}": arrays[prefix][name] for prefix in arrays for name in arrays[prefix]}
    model_directory.write_model(
        directory, description, state, flat_arrays, model.word_source.get_file_writer()
    )


def restore_model(
    stored: model_directory.StoredModel, model_class: type[TextModel], code: Mapping[str, Any], **runtime: Any
) -> tuple[TextModel, dict[str, Any]]:
    """Rebuild a model from the contents of a model directory.

    Args:
        stored: The contents of the directory.
        model_class: The class of the saved model.
        code: User code by setting name.
        **runtime: Values of runtime-only settings.

    Returns:
        The model, and its estimator's constructor parameters. These configure a later `fit`, so they contain
        no legacy defaults, which would disable the leak protection and part of the current preset.
    """
    description = stored.description
    code = {name: value for name, value in code.items() if value is not None}
    specs = get_setting_specs(model_class.settings_class)
    # A missing setting takes its legacy default, because the current preset may describe another network.
    values = {name: spec.legacy_default for name, spec in specs.items() if not spec.runtime_only}
    if (description["params"].keys() | description["settings"].keys()) - values.keys():
        raise InputError("this model uses settings that this version of pyg_textgnn lacks: upgrade it")
    _validate_code(code, description, values)
    callables = {name: value for name, value in code.items() if name in CODE_SETTINGS}
    model = model_class(model_class.settings_class(**values | description["settings"] | callables | runtime))

    arrays: dict[str, Arrays] = defaultdict(dict)
    for key, array in stored.arrays.items():
        prefix, name = key.split("/", 1)
        arrays[prefix][name] = array
    weights = {name: torch.from_numpy(array) for name, array in arrays["network"].items()}
    model.load_preprocessing_state(stored.state, arrays["own"], code)
    for source in model.sources:
        source_state = stored.state["sources"].get(source.name, {})
        source.load_state(SavedSource(source_state, arrays[source.name], weights, stored.encoder_directory))
    model.word_source.configure_tokenizer(model.tokenizer)
    # The stored lists only name custom plugins, so replace them with the restored objects.
    plugins = {
        name: items for name, items in model.get_plugin_specs().items() if name in description["own_code"]
    }
    vars(model.settings).update(plugins)

    target = load_target(description["labels"])
    with isolate_rng(0):  # Weight initialization must not advance the caller's generator.
        model.build_network(len(target.classes))
    weights |= {
        name: value for name, value in model.network.state_dict().items() if name.startswith(ENCODER_PREFIX)
    }
    try:
        model.network.eval().load_state_dict(weights)
    except RuntimeError as error:
        advice = "pass the same layers as in training for "
        raise InputError(
            f"the saved weights do not match the network: {advice}",
            Option("conv"),
            " and ",
            Option("readout"),
        ) from error
    if "lexical" in stored.state:
        model.lexical = LexicalModel.from_state(stored.state["lexical"], arrays["lexical"])
    model.calibrator = EnsembleCalibrator.from_state(target, description["mixer"])
    model.validation_scores = description["validation_scores"]
    model.history = description["history"]
    model.metadata = description["metadata"]
    return model, description["params"] | callables | plugins


def pack_model(model: TextModel, kind: str) -> dict[str, Any] | TextModel:
    """Return the picklable form of `model`: the files of its model directory, and the user's objects.

    A model with a plugin that the model format cannot store is returned as a copy on the CPU instead.
    """
    settings = vars(model.settings)
    code = {name: settings[name] for name in CODE_SETTINGS if contains_code(settings.get(name))}
    for name, plugins in model.get_plugins().items():
        # Pickling a registered plugin makes the reading process import the module that registers it.
        code[name] = [spec for spec in normalize_specs(settings[name] or ()) if not isinstance(spec, str)]
        code[name] += [getattr(plugin, "function", plugin) for plugin in plugins if not is_built_in(plugin)]
    without_metadata = copy.copy(model)
    without_metadata.metadata = {}  # It is pickled separately, since it need not be JSON.
    with TemporaryDirectory() as directory:
        try:
            save_model(without_metadata, directory, kind, {})
        except InputError:
            model = copy.deepcopy(model)
            model.move_to_device(torch.device("cpu"), torch.float32)
            return model
        paths = filter(Path.is_file, Path(directory).rglob("*"))
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
    specs = get_setting_specs(model.settings_class)
    runtime = {name: settings[name] for name in specs if specs[name].runtime_only}
    return {"files": files, "code": code, "runtime": runtime, "metadata": model.metadata}


def unpack_model(packed: dict[str, Any], model_class: type[TextModel]) -> TextModel:
    """Rebuild a model from the result of :func:`pack_model`, also that of an older release."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        for name, content in packed["files"].items():
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_bytes(content)
        model, _ = model_directory.load_model(
            directory, lambda stored: restore_model(stored, model_class, packed["code"], **packed["runtime"])
        )
    model.metadata = packed["metadata"]
    return model


def _validate_code(code: Mapping[str, Any], description: dict[str, Any], known: Mapping[str, Any]) -> None:
    for name in code:
        if name not in (*CODE_SETTINGS, *PLUGIN_SETTINGS):
            raise TypeError(f"load() got an unexpected keyword argument {name!r}")
        is_custom = name in PLUGIN_SETTINGS or name in description["own_code"]
        if name not in known or not (
            is_custom or to_json_value(code[name]) == description["settings"].get(name)
        ):
            raise InputError(f"this model was trained without a custom {name}: leave out ", Option(name))
    for name in description["own_code"]:
        if name in CODE_SETTINGS and name not in code:
            raise InputError(
                f"this model needs your {name} {description['settings'][name]}: pass it again with ",
                Option(name, CODE_PLACEHOLDER),
            )
