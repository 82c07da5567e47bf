"""Checks that a training run is the one whose checkpoint it resumes.

A checkpoint stores the *identity* of its run: the resolved settings, digests of the data and of custom code,
the names of the explicit settings (`given`), values that a migration imposes (`overrides`), and whether the
run uses `legacy_preprocessing`.
"""

import logging
import os
from collections.abc import Collection
from typing import Any

import torch

from pyg_textgnn.estimators.graph_model import CUSTOM_EDGES_KEY, GraphModel
from pyg_textgnn.estimators.model import TextModel
from pyg_textgnn.estimators.serialization import get_feature_state
from pyg_textgnn.settings import Settings, get_setting_specs, to_json_value
from pyg_textgnn.storage.checkpoint import Checkpoint
from pyg_textgnn.storage.migrations import V1_EDGE_DIGEST_KEY, compute_v1_edge_digest
from pyg_textgnn.text import TokenizedCorpus
from pyg_textgnn.training.data import TrainingData
from pyg_textgnn.utils import distributed
from pyg_textgnn.utils.errors import InputError, Option

logger = logging.getLogger("pyg_textgnn")

DERIVED_SETTINGS = ("vectors", "encoder", "precision")  # The identity holds their digest or resolved value.
UPGRADE_VARIABLE = "PYG_TEXTGNN_ONLY_UPGRADED"


def get_inherited_settings(params: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the checkpoint's overrides and preset values, which the current preset may no longer match.

    Raises:
        InputError: If an explicit setting in `params` differs from the checkpoint's.
    """
    previous = checkpoint.previous_identity
    if not previous:
        return {}
    explicit = params.get_explicit_values().keys()
    values = params.to_json()
    for name in values:
        previous.setdefault(name, to_json_value(get_setting_specs(type(params))[name].legacy_default))
    # Report a changed setting now, before it can conflict with an inherited value.
    compared = explicit - {*DERIVED_SETTINGS, *previous["overrides"]}
    checkpoint.check_unchanged({name: value for name, value in values.items() if name in compared})
    for name, value in previous["overrides"].items():
        logger.warning("resuming with %s=%r, which the version that wrote the checkpoint used", name, value)
    chosen = {*previous["given"], *explicit}
    inherited = {name: previous[name] for name in params.get_preset_values() if name not in chosen}
    inherited["legacy_preprocessing"] = previous.get("legacy_preprocessing", True)
    if previous["text_pairs"] is False and "text_pairs" not in chosen:  # Earlier releases ignore the field.
        inherited["text_pairs"] = False
    return inherited | previous["overrides"]


def bind_checkpoint(
    checkpoint: Checkpoint,
    params: Settings,
    model: TextModel,
    data: TrainingData,
    corpus: TokenizedCorpus,
    dtype: torch.dtype,
    inherited: Collection[str],
) -> None:
    """Set the identity of `checkpoint` to this run's.

    Raises:
        InputError: If the checkpoint holds a different run, or if the model is not serializable.
    """
    get_feature_state(model)  # Raises for a plugin whose state cannot be saved.
    previous = checkpoint.previous_identity
    identity = {
        "data": data.compute_digest(),
        **model.settings.to_json(),
        **model.compute_fingerprints(corpus),
    }
    identity |= {"precision": str(dtype), "number of processes": distributed.get_world_size()}
    notes = {"given": list(params.get_explicit_values()), "overrides": previous.get("overrides", {})}
    notes["legacy_preprocessing"] = model.settings.legacy_preprocessing
    checkpoint.identity = identity | notes
    if not previous:
        return

    # These digests also change with a new release of the named software.
    dependencies = {"encoder": "transformers"}
    if V1_EDGE_DIGEST_KEY in previous:
        assert isinstance(model, GraphModel)
        dependencies[CUSTOM_EDGES_KEY] = "Python"
        digest = previous.pop(V1_EDGE_DIGEST_KEY)
        is_unchanged = not digest or digest == compute_v1_edge_digest(model.sample_edges(corpus, False))
        previous[CUSTOM_EDGES_KEY] = identity.get(CUSTOM_EDGES_KEY) if is_unchanged else digest
    ambiguous = [
        key for key in dependencies if previous.get(key) and identity.get(key) not in (None, previous[key])
    ]
    ignored = {*notes, *inherited, *ambiguous}
    if model.settings.precision == "auto":  # The dtype follows the device, which may change between runs.
        ignored.add("precision")
    checkpoint.check_unchanged({key: identity.get(key) for key in identity | previous if key not in ignored})
    if ambiguous and os.environ.get(UPGRADE_VARIABLE) != "1":
        packages = " or ".join(dependencies[key] for key in ambiguous)
        raise InputError(
            f"cannot resume from {checkpoint.path}, because the {', '.join(ambiguous)} changed, or else the "
            f"release of {packages} did. If only the release changed, set the environment variable "
            f"{UPGRADE_VARIABLE}=1. Otherwise undo the change, or train without ",
            Option("resume", True),
        )
