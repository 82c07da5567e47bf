"""Lets PyG 2.8 construct `MessagePassing` layers on Python 3.15. Importing this module applies the patch.

PyG evaluates type hints with the private `typing._eval_type`, whose signature changed in Python 3.15.
"""

import sys
import typing
from typing import Any

from torch_geometric import inspector
from torch_geometric.nn import sequential


def evaluate_type_hint(value: Any, namespace: dict[str, Any]) -> Any:
    """Resolve the forward references in `value`, a type or its source text, in the globals `namespace`."""

    def annotated() -> None: ...

    annotated.__annotations__ = {"value": value}
    return typing.get_type_hints(annotated, namespace, include_extras=True)["value"]


if sys.version_info >= (3, 15):
    try:
        inspector.eval_type("int", {})
    except TypeError:
        inspector.eval_type = sequential.eval_type = evaluate_type_hint
