"""Constraints on the values of settings, with their command-line parsers."""

import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from pyg_textgnn.utils.errors import InputError, Option
from pyg_textgnn.utils.validation import check_integer


class Constraint(NamedTuple):
    """The values that a setting accepts.

    Attributes:
        validate: Called as `validate(value, option)`. Raises :class:`InputError` for an invalid value.
        parse: Converts a command-line argument. None for a boolean flag.
        metavar: The placeholder for the value in `--help`.
    """

    validate: Callable[[Any, Option], object]
    parse: Callable[[str], Any] | None
    metavar: str


def require(
    is_valid: Callable[[Any], bool], expected: str, parse: Callable | None = str, metavar: str = "NAME"
) -> Constraint:
    """Create a constraint from a predicate. `expected` follows "must be" in the error message."""

    def validate(value: Any, option: Option) -> None:
        if not is_valid(value):
            raise InputError(option, f" must be {expected}, not {value!r}")

    return Constraint(validate, parse, metavar)


def require_integer(minimum: int, maximum: int) -> Constraint:
    return Constraint(partial(check_integer, minimum=minimum, maximum=maximum), int, "N")


def require_choice(*choices: str) -> Constraint:
    expected = "one of " + ", ".join(choices)
    return require(
        lambda value: isinstance(value, str) and value in choices, expected, str, "|".join(choices)
    )


def require_path(metavar: str) -> Constraint:
    return require(_is_path, "a name or a path", str, metavar)


def _validate_random_state(value: Any, option: Option) -> None:
    if type(value).__name__ != "RandomState":  # Compared by name, because this package must not import NumPy.
        check_integer(value, option, 0, 2**32 - 1)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and value != ""


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


def _is_number_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(_is_number, value.values()))


def _is_class_weight(value: Any) -> bool:
    if _is_number_mapping(value):
        return min(value.values(), default=0) > 0
    return isinstance(value, str) and value == "balanced"


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


def _parse_names(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise ValueError("name at least one, or write none")
    return [] if names == ["none"] else names


def _parse_number_mapping(text: str) -> dict[str, float]:
    # Split after each number, because a name may contain a comma.
    *tokens, remainder = re.split(r"=\s*([-+]?[\d.]+(?:e[-+]?\d+)?)\s*(?:,|$)", text)
    if remainder or not tokens:
        raise ValueError(f"write NAME=NUMBER,NAME=NUMBER, not {text!r}")
    return {name.strip(): float(number) for name, number in zip(tokens[::2], tokens[1::2], strict=True)}


def _parse_class_weight(text: str) -> str | dict[str, float]:
    return text if text == "balanced" else _parse_number_mapping(text)


BOOLEAN = require(lambda value: isinstance(value, int) and value in (True, False), "True or False", None)
NUMBER = require(_is_number, "a number", float, "X")
POSITIVE = require(_is_positive, "a number above 0", float, "X")
NON_NEGATIVE = require(lambda value: _is_number(value) and value >= 0, "a non-negative number", float, "X")
FRACTION = require(lambda value: _is_number(value) and 0 <= value < 1, "a number in [0, 1)", float, "X")
COUNT = require_integer(1, 10**6)
LENGTH = require_integer(1, 10**9)
RANDOM_STATE = Constraint(_validate_random_state, int, "N")
NAME = require(lambda value: isinstance(value, str) and value != "", "a non-empty string")
NAMES = require(_is_string_list, "a list of names", _parse_names, "A,B|none")
NUMBER_MAPPING = require(
    _is_number_mapping, "a mapping of names to numbers", _parse_number_mapping, "A=X,B=Y"
)
CLASS_WEIGHT = require(
    _is_class_weight, '"balanced" or a positive weight per class', _parse_class_weight, "balanced|A=X,B=Y"
)
CALLABLE = require(callable, "a function", str, "FILE:NAME")
NAME_OR_CALLABLE = require(
    lambda value: isinstance(value, str) or callable(value), "a name or a callable", str, "NAME|FILE:NAME"
)
PLUGINS = require(
    lambda value: isinstance(value, list | tuple | str) or callable(value),
    "a list of names or callables",
    _parse_names,
    "A,B|none",
)
# `choose_device` validates the device, since that requires torch.
DEVICE = require(lambda value: True, "", str, "auto|cpu|cuda|cuda:N|mps|xpu")
