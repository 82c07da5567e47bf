"""The state of a training run, stored in one safetensors file that is replaced atomically."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from filelock import Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pyg_textgnn.storage.migrations import FORMAT_VERSION, migrate_checkpoint
from pyg_textgnn.utils.errors import InputError, Option
from pyg_textgnn.utils.filesystem import TEMPORARY_SUFFIX, acquire_file_lock, write_atomically

_locked_path: ContextVar[Path | None] = ContextVar("locked checkpoint path", default=None)


class Checkpoint:
    """A checkpoint file. Use :func:`open_checkpoint` to create one.

    Attributes:
        identity: The settings and data digests of the current run, as JSON. `write` stores it.
        previous_identity: The identity of the run that is resumed. Empty for a new run.
        stored: The progress counters and tensors of the run that is resumed, or None.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity: dict[str, Any] = {}
        self.previous_identity: dict[str, Any] = {}
        self.stored: tuple[dict[str, Any], dict[str, Tensor]] | None = None

    def read(self) -> None:
        """Load `previous_identity` and `stored` from the file, and migrate an older format."""
        try:
            with safe_open(self.path, "pt") as file:
                header = json.loads(file.metadata()["pyg_textgnn"])
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.path} is not a valid checkpoint: train without ", Option("resume", True)
            ) from error
        if header["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer pyg_textgnn: upgrade to resume from it")
        migrate_checkpoint(header)
        self.previous_identity = header["identity"]
        self.stored = header["progress"], tensors

    def write(self, progress: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Replace the file with `identity`, the JSON `progress` and `tensors`."""
        header = {"format_version": FORMAT_VERSION, "identity": self.identity, "progress": progress}
        write_atomically(self.path, save(tensors, {"pyg_textgnn": json.dumps(header)}))

    def check_unchanged(self, values: dict[str, Any]) -> None:
        """Raise :class:`InputError` if any of the JSON `values` differs from `previous_identity`."""
        if changed := [key for key, value in values.items() if self.previous_identity.get(key) != value]:
            message = f"cannot resume from {self.path}, because the {', '.join(changed)} changed: "
            raise InputError(message, "undo the change, or train without ", Option("resume", True))


@contextmanager
def open_checkpoint(path: str | Path, resume: bool, is_writer: bool) -> Iterator[Checkpoint]:
    """Open the checkpoint `path`. It is read if `resume` is set and it exists, and locked if `is_writer`."""
    checkpoint = Checkpoint(Path(path))
    if checkpoint.path.is_dir():
        raise InputError(f"checkpoint must be a file, but {path} is a directory: name a file in it")
    with lock_checkpoint(path) if is_writer else nullcontext():
        if resume and checkpoint.path.exists():
            checkpoint.read()
        yield checkpoint


@contextmanager
def lock_checkpoint(path: str | Path) -> Iterator[None]:
    """Acquire the re-entrant lock of a checkpoint, or raise :class:`InputError` if another run holds it."""
    path = Path(os.path.abspath(path))
    if _locked_path.get() == path:
        yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(acquire_file_lock(path.with_name(f"{path.name}.lock"), wait=False))
        except Timeout:
            message = f"another training is using the checkpoint {path}: wait for it to end, or set another "
            raise InputError(message, Option("checkpoint")) from None
        stack.callback(_locked_path.reset, _locked_path.set(path))
        for sibling in path.parent.iterdir():
            if re.fullmatch(re.escape(path.name) + TEMPORARY_SUFFIX, sibling.name):  # Left by a killed run.
                sibling.unlink()
        yield


def get_checkpoint_path(model_directory: Path, resume: bool) -> Path:
    """Return the checkpoint path for `model_directory`: a sibling, or a child if the parent is read-only."""
    sibling_path = Path(f"{os.path.abspath(model_directory)}.checkpoint")
    child_path = model_directory / ".checkpoint"
    if not child_path.exists():
        if not model_directory.is_dir() or os.access(sibling_path.parent, os.W_OK):
            return sibling_path
        if resume and sibling_path.is_file():  # The parent directory was writable when that run started.
            write_atomically(child_path, sibling_path.read_bytes())
    return child_path
