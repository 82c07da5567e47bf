"""User-facing exceptions. The command line prints each as a single line."""

from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

TASK_ESTIMATORS: dict[object, str] = {
    "classification": "TextGNNClassifier",
    "regression": "TextGNNRegressor",
    "spans": "TextGNNSpanClassifier",
}


class Option(NamedTuple):
    """A reference to a setting in an error message, shown as `lr` in Python and `--lr` on the command line.

    Attributes:
        name: The parameter name in Python.
        value: The value that the message recommends, if any.
    """

    name: str
    value: object = None

    def __str__(self) -> str:
        if self.name == "task" and self.value in TASK_ESTIMATORS:  # In Python, a class selects the task.
            return f"{TASK_ESTIMATORS[self.value]} (in compare, task={self.value!r})"
        return self.name if self.value is None else f"{self.name}={self.value!r}"


class _CodePlaceholder:
    def __repr__(self) -> str:
        return "..."

    def __str__(self) -> str:
        return "file.py:name"


CODE_PLACEHOLDER = _CodePlaceholder()  # An `Option` value that stands for a user-defined function or class.


class InputError(ValueError):
    """Raised for invalid data, settings or model directories. The message names the cause and the fix.

    The message is the concatenation of the arguments: `InputError("try a lower ", Option("lr"))`.
    """

    def __str__(self) -> str:
        return self.format_message(str)

    def format_message(self, format_option: Callable[[Option], str]) -> str:
        """Return the message, with each :class:`Option` formatted by `format_option`."""
        return "".join(format_option(part) if isinstance(part, Option) else str(part) for part in self.args)

    @property
    def setting(self) -> str | None:
        """The name of the first setting in the message, or None."""
        names = (part.name for part in self.args if isinstance(part, Option))
        return next((name for name in names if name != "task"), None)


class SweepError(InputError):
    """Raised if the edges of a type in `sweep` do not form chains. `edge_type` is the id of that type."""

    edge_type: int

    @classmethod
    def for_edge_type(cls, edge_type: int, name: str | None = None) -> "SweepError":
        error = cls(
            f"edge type {edge_type if name is None else repr(name)} cannot be swept: a sweep allows a node "
            "one edge from an earlier node, one from a later node and none from itself. Leave it out of ",
            Option("sweep"),
        )
        error.edge_type = edge_type
        return error


class MissingExtraError(ImportError):
    """Raised if an optional dependency is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise :class:`MissingExtraError` with the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        advice = (
            f"install pyg_textgnn with its [{extra}] extra, or run: pip install {module.replace('_', '-')}"
        )
        if module == "torch_scatter":  # Its build imports torch, so no extra can install it.
            advice = "run: pip install --no-build-isolation torch-scatter"
        raise MissingExtraError(f"{purpose} needs the package {module}: {advice}") from error


def format_values(values: Sequence[object], max_count: int = 10, width: int | None = 60) -> str:
    """Format the first `max_count` values for a message, each truncated to `width` characters unless None."""
    suffix = f" and {len(values) - max_count:,} more" if len(values) > max_count else ""
    return ", ".join(repr(value)[:width] for value in values[:max_count]) + suffix
