import sys

import numpy as np
import pytest

from pyg_textgnn.utils.errors import InputError, MissingExtraError, Option, import_extra
from pyg_textgnn.utils.validation import check_integer


def test_torch_scatter_advice_disables_build_isolation(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_scatter", None)
    with pytest.raises(MissingExtraError, match=r": run: pip install --no-build-isolation torch-scatter$"):
        import_extra("torch_scatter", "scatter", "backend='scatter'")


def test_check_integer_returns_a_builtin_int():
    assert [repr(check_integer(value, "size", 1, 3)) for value in (1, np.int64(3))] == ["1", "3"]


@pytest.mark.parametrize("value", [0, 4, True, 2.0, "2", None])
def test_check_integer_rejects_invalid_values(value):
    with pytest.raises(InputError, match=f"size must be an integer from 1 to 3, not {value!r}") as error:
        check_integer(value, Option("size"), 1, 3)
    assert error.value.setting == "size"
