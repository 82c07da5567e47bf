"""The model directory: JSON and safetensors files, replaced atomically and verified when read.

`model.json` is the manifest: it describes the model and lists the other files. Their names contain the digest
of their content, so a save never modifies a file that the previous manifest refers to, and replacing the
manifest commits the new model.

Writers are serialized by a file lock. Readers take no lock, so the directory may be read-only. A reader
retries if the model was replaced during the read.
"""

import json
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.numpy
import xxhash

from pyg_textgnn.storage.migrations import FORMAT_VERSION, migrate_model
from pyg_textgnn.utils.errors import InputError
from pyg_textgnn.utils.filesystem import TEMPORARY_SUFFIX, acquire_file_lock, write_atomically
from pyg_textgnn.version import __version__

FORMAT = "pyg_textgnn"
MANIFEST_NAME = "model.json"
_LOCK_NAME = ".lock"
_MODEL_FILE_PATTERN = re.compile(
    rf"(state-\w{{32}}\.json|weights-\w{{32}}\.safetensors|encoder-\w{{32}})({TEMPORARY_SUFFIX})?"
    rf"|(encoder|model\.json){TEMPORARY_SUFFIX}"
)

T = TypeVar("T")


class StoredModel(NamedTuple):
    """The verified and migrated contents of a model directory."""

    description: dict[str, Any]  # The human-readable manifest: settings, classes, history.
    state: dict[str, Any]  # Large JSON data, such as the vocabulary.
    arrays: dict[str, np.ndarray]
    encoder_directory: Path | None


def check_destination(directory: str | Path) -> None:
    """Raise :class:`InputError` if `directory` cannot be created, or contains other files and no model."""
    directory = Path(directory)
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"cannot save a model in {directory}: {existing} is a file")
    names = [path.name for path in directory.glob("[!.]*")]
    if names and not any(map(_MODEL_FILE_PATTERN.fullmatch, names)):  # A corrupt model may be overwritten.
        try:
            _read_manifest(directory)
        except InputError:
            raise InputError(
                f"{directory} is not empty and is not a model: choose another directory"
            ) from None


def write_model(
    directory: str | Path,
    description: dict[str, Any],
    state: dict[str, Any],
    arrays: dict[str, np.ndarray],
    save_encoder: Callable[[Path], None] | None = None,
) -> None:
    """Write a model to `directory`. After any failure, it contains the previous model or the new one."""
    directory = Path(directory)
    check_destination(directory)
    directory.mkdir(parents=True, exist_ok=True)
    weights = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    contents = {("state", "json"): json.dumps(state).encode(), ("weights", "safetensors"): weights}
    with acquire_file_lock(directory / _LOCK_NAME):
        previous_paths = set(directory.iterdir())
        previous_revision = _get_revision(directory)
        try:
            filenames = {}
            for (key, suffix), content in contents.items():
                filenames[key] = f"{key}-{xxhash.xxh3_128_hexdigest(content)}.{suffix}"
                write_atomically(directory / filenames[key], content)
            if save_encoder is not None:
                filenames["encoder"] = _write_encoder(directory, save_encoder)
            header = {"format": FORMAT, "format_version": FORMAT_VERSION, "written_by": __version__}
            manifest = json.loads(json.dumps(header | description | {"parts": filenames}))
            manifest["checksum"] = _compute_checksum(manifest)
            write_atomically(directory / MANIFEST_NAME, json.dumps(manifest, indent=1).encode())
        except BaseException:
            if _get_revision(directory) == previous_revision:  # Otherwise the new model is committed.
                _remove_model_files(directory, keep=previous_paths)
            raise
        _remove_model_files(directory, keep={directory / name for name in filenames.values()})


def load_model(directory: str | Path, restore: Callable[[StoredModel], T]) -> T:
    """Apply `restore` to the stored model. During a concurrent save, that is the old or the new one."""
    directory = Path(directory)
    with ExitStack() as lock:
        while True:
            revision = _get_revision(directory)
            try:
                stored = _read_model(directory)
                model = restore(stored)
                # `restore` reads the encoder's files after their verification, and ignores some missing ones.
                if stored.encoder_directory is None or _get_revision(directory) == revision:
                    return model
            except Exception:
                if _get_revision(directory) == revision:
                    raise
            lock.close()
            with suppress(
                OSError
            ):  # Retry under the lock if possible, so that saves cannot starve this read.
                lock.enter_context(acquire_file_lock(directory / _LOCK_NAME))


def _write_encoder(directory: Path, save_encoder: Callable[[Path], None]) -> str:
    """Write the encoder to a subdirectory whose name contains its digest, and return that name."""
    temporary_path = directory / "encoder.partial"
    _remove_path(temporary_path)
    save_encoder(temporary_path)
    digest = _compute_digest(temporary_path)
    path = directory / f"encoder-{digest}"
    if _compute_digest(path) != digest:
        _remove_path(path)
        temporary_path.rename(path)
    return path.name


def _read_model(directory: Path) -> StoredModel:
    manifest = _read_manifest(directory)
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{directory} has the newer model format {version}: upgrade pyg_textgnn")
    if manifest.pop("checksum", None) != _compute_checksum(manifest):
        raise InputError(f"{directory / MANIFEST_NAME} was edited or corrupted: restore it, or train again")
    paths = {key: directory / Path(name).name for key, name in manifest["parts"].items()}
    contents = {key: path.read_bytes() if path.is_file() else b"" for key, path in paths.items()}
    for key, path in paths.items():
        digest = _compute_digest(path) if key == "encoder" else xxhash.xxh3_128_hexdigest(contents[key])
        if digest not in path.name:
            raise InputError(f"{path} is missing, truncated or edited: restore it, or train again")
    state = json.loads(contents["state"])
    migrate_model(manifest, state)
    return StoredModel(manifest, state, safetensors.numpy.load(contents["weights"]), paths.get("encoder"))


def _read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / MANIFEST_NAME
    if not path.is_file():
        reason = f"it has no {MANIFEST_NAME}" if directory.exists() else "it does not exist"
        raise InputError(f"{directory} is not a model directory: {reason}")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is truncated or corrupted: restore it, or train again") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{directory} is not a pyg_textgnn model: its {MANIFEST_NAME} has another format")
    return manifest


def _get_revision(directory: Path) -> tuple[int, int, bytes] | None:
    """Return a value that changes with every save, even of an identical model."""
    path = directory / MANIFEST_NAME
    return (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes()) if path.is_file() else None


def _compute_checksum(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def _compute_digest(directory: Path) -> str:
    digest = xxhash.xxh3_128()
    for path in sorted(directory.glob("[!.]*"), key=lambda path: path.name):
        content = path.read_bytes() if path.is_file() else b""
        digest.update(path.name.encode() + xxhash.xxh3_128_digest(content))
    return digest.hexdigest()


def _remove_model_files(directory: Path, keep: set[Path]) -> None:
    for path in set(directory.iterdir()) - keep:
        if _MODEL_FILE_PATTERN.fullmatch(path.name):
            with suppress(PermissionError):  # On Windows, a reader has it open. The next save removes it.
                _remove_path(path)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
