"""Migrations of stored models and checkpoints. A missing setting needs none: it takes its legacy default."""

import lzma
import pickle
import sys
from importlib.resources import files
from io import BytesIO
from typing import Any

import xxhash

# Shared by model directories and checkpoints. Format 3 only adds to format 2, which therefore needs no
# migration. The new number makes version 0.2.0 reject files whose additions it would ignore.
FORMAT_VERSION = 3
V1_EDGE_DIGEST_KEY = "edges of version 1"  # The key of `compute_v1_edge_digest` in a migrated identity.

Json = dict[str, Any]


def migrate_model(description: Json, state: Json) -> None:
    """Update the two JSON documents of a model directory to the current format, in place."""
    if description["format_version"] > 1:
        return
    settings = description["settings"]
    labels = description["labels"]
    _migrate_v1_settings(settings)
    if labels["form"] != "single":
        settings["label_smoothing"] = 0.0
    if settings.get("encoder"):
        description["params"]["freeze_embeddings"] = None
    description["own_code"] = [
        key for key in ("tokenizer", "conv", "edges") if _is_v1_code(settings.get(key))
    ]
    moved_keys = ("curve",) if labels["form"] == "single" else ("threshold", "at_least_one")
    labels |= {key: description["mixer"][key] for key in moved_keys}
    state["sources"] = {}
    if "graph" in state:
        state["graph"] |= {name: settings[name] for name in ("window", "stride")}
        state["graph"]["edge_labels"] = [[] for _ in state["graph"]["edge_types"]]
        state["sources"]["nodes"] = {"features": [], "encodings": []}


def migrate_checkpoint(header: Json) -> None:
    """Update a checkpoint's header to the current format, in place."""
    if header["format_version"] > 1:
        return
    identity = header["identity"]
    identity["given"] = []  # Not recorded, so settings that are None now are assumed to have been None then.
    ignored_fine_tuning = identity.get("encoder") and not identity["freeze_embeddings"]
    identity["overrides"] = {"freeze_embeddings": True} if ignored_fine_tuning else {}
    _migrate_v1_settings(identity)
    if "edges" in identity:
        # The first of the two digests hashed bytecode. Registered edge types had no digests.
        digests = identity.pop("code of the edge types or the layer", None)
        identity[V1_EDGE_DIGEST_KEY] = digests and digests.split()[1]


def compute_v1_edge_digest(edges: list[bytes]) -> str:
    """Return the digest that a version-1 checkpoint stored for these sample edges.

    Version 1 salted it with the Python version and with part of its source code, which is therefore shipped.
    """
    source = lzma.decompress(files(__package__).joinpath("salt_of_version_1.xz").read_bytes())
    buffer = BytesIO()
    pickler = pickle.Pickler(buffer, protocol=4)
    pickler.fast = True
    pickler.dump((edges,))
    salt = xxhash.xxh3_128_digest(sys.version.encode() + source)
    return xxhash.xxh3_128_hexdigest(salt + buffer.getvalue())


def _migrate_v1_settings(settings: Json) -> None:
    """Set the effective values of the settings that version 1 ignored or lacked."""
    settings["patience"] = settings["patience"] or 0
    settings.setdefault("input_dropout", settings["dropout"])
    if settings.get("encoder"):
        settings["freeze_embeddings"] = True
    if "edges" in settings:
        settings["initial_gains"] = dict(settings["initial_gains"] or {})
        if "passage" not in settings["edges"]:
            settings["initial_gains"].pop("passage", None)


def _is_v1_code(value: Any) -> bool:
    """Return whether a version-1 setting refers to custom code, which it wrote in angle brackets."""
    return any(map(_is_v1_code, value)) if isinstance(value, list) else str(value).startswith("<")
