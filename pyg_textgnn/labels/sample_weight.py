"""Validation of per-document weights."""

from typing import Any

import numpy as np

from pyg_textgnn.labels.evaluation import check_consistent_length
from pyg_textgnn.utils.errors import InputError


def validate_sample_weight(sample_weight: Any, text_count: int) -> np.ndarray:
    """Return one weight per text, scaled so that the non-zero weights have a mean of 1."""
    try:
        weight = np.ones(text_count) if sample_weight is None else np.array(sample_weight, np.float64)
    except (TypeError, ValueError):
        raise InputError("sample_weight must contain one number per text") from None
    if weight.ndim != 1 or not np.isfinite(weight).all() or (weight < 0).any():
        raise InputError("sample_weight must contain one finite, non-negative number per text")
    check_consistent_length(text_count, len(weight), "values of sample_weight")
    if not weight.any():
        raise InputError("sample_weight is zero for every text")
    return weight / weight[weight > 0].mean()
