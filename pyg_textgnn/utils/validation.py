"""Validation of scalar arguments."""

from numbers import Integral
from typing import Any

from pyg_textgnn.utils.errors import InputError, Option


def check_integer(value: Any, name: str | Option, minimum: int = 0, maximum: int | None = None) -> int:
    """Return `value` as an `int`, after checking its type and range.

    Args:
        value: A Python or NumPy integer. Booleans are rejected.
        name: The subject of the error message. An :class:`Option` is shown as a flag on the command line.
        minimum: The inclusive lower bound.
        maximum: The inclusive upper bound, or None for no bound.

    Raises:
        InputError: If `value` is not an integer in the range.
    """
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if is_integer and minimum <= value and (maximum is None or value <= maximum):
        return int(value)
    bounds = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
    raise InputError(name, f" must be an integer {bounds}, not {value!r}")
