import importlib.util

import numpy as np
import pytest

SOURCE = """
from pyg_textgnn.utils.jit import jit_kernel

@jit_kernel
def divide_by_zero(x):
    return x[0] / 0
"""


@pytest.mark.parametrize("writable", [True, False])
def test_kernel_runs_with_and_without_a_writable_cache(tmp_path, monkeypatch, writable):
    (tmp_path / "loops.py").write_text(SOURCE)
    if not writable:  # A file at the directory path blocks writes even for root.
        (tmp_path / "__pycache__").touch()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "__pycache__"))
        monkeypatch.setenv("HOME", str(tmp_path / "__pycache__"))
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    spec = importlib.util.spec_from_file_location("loops", tmp_path / "loops.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.divide_by_zero(np.ones(1)) == np.inf
    assert bool(list(tmp_path.rglob("*.nbi"))) == writable
