"""Declaration of settings, and serialization of their values."""

import inspect
from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, NamedTuple

from pyg_textgnn.settings.constraints import Constraint

# `conv` and `readout` resolve the classes of these packages by name.
PYG_LAYER_PACKAGES = ("torch_geometric.nn.conv.", "torch_geometric.nn.aggr.")


class SettingSpec(NamedTuple):
    """The declaration of one setting.

    Attributes:
        constraint: The constraint on its values.
        help: The description for the docstring, `--help` and the manual.
        default: The constructor's default. None defers to the preset.
        legacy_default: The value that reproduces a model or checkpoint stored before the setting existed.
        runtime_only: Whether it configures the machine or the call, and is therefore never saved.
        flag: The command-line flag, if it is not derived from the name.
    """

    constraint: Constraint
    help: str
    default: Any
    legacy_default: Any
    runtime_only: bool = False
    flag: str | None = None


def define_setting(
    constraint: Constraint, help: str, default: Any = None, *, kw_only: bool = True, **options: Any
) -> Any:
    """Create the dataclass field of a setting. `options` are further attributes of :class:`SettingSpec`."""
    spec = SettingSpec(constraint, help, default, **{"legacy_default": default, **options})
    return field(default=default, kw_only=kw_only, metadata={"spec": spec})


def get_setting_specs(settings_class: type) -> dict[str, SettingSpec]:
    """Return the settings of a settings or estimator class by name, without fields that a subclass adds."""
    return {item.name: item.metadata["spec"] for item in fields(settings_class) if "spec" in item.metadata}


def to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar to a Python scalar, and return any other value unchanged."""
    return value.item() if getattr(value, "shape", None) == () else value


def to_json_value(value: Any) -> Any:
    """Convert a setting's value to JSON types. A callable is replaced by its name."""
    value = to_builtin(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json_value, value))
    if callable(value):
        name = getattr(value, "__name__", type(value).__name__)
        return f"<{name}>" if contains_code(value) else name
    return str(value)


def contains_code(value: Any) -> bool:
    """Return whether a setting's value contains a callable that cannot be resolved from its name."""
    if isinstance(value, list | tuple):
        return any(map(contains_code, value))
    is_pyg_class = inspect.isclass(value) and value.__module__.startswith(PYG_LAYER_PACKAGES)
    return callable(value) and not is_pyg_class
