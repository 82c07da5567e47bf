import subprocess
import sys

import pytest

import pyg_textgnn

SCRIPT = """
import sys
import pyg_textgnn
assert not {"torch", "sklearn", "numpy"} & sys.modules.keys()

import logging, os, pickle, random, signal, warnings
# Import side effects of the dependencies are excluded.
import numpy, scipy.special, sklearn.base, torch, torch_geometric

def get_global_state():
    return {
        "random": (torch.get_rng_state().tolist(), pickle.dumps(numpy.random.get_state()), random.getstate()),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "modes": (torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled(), numpy.geterr()),
        "precision": (torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "backends": (torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled),
        "cuda": torch.cuda.is_initialized(),
        "logging": (logging.root.level, logging.root.handlers + logging.getLogger("pyg_textgnn").handlers),
        "process": (dict(os.environ), list(warnings.filters), signal.getsignal(signal.SIGINT)),
    }

before = get_global_state()
from pyg_textgnn import *
changed = [name for name, value in get_global_state().items() if value != before[name]]
assert not changed, changed
assert not {"matplotlib", "pyg_textgnn.explain"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_import_is_lazy_and_preserves_global_state():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_public_names_are_importable():
    assert [getattr(pyg_textgnn, name).__name__ for name in pyg_textgnn.__all__] == pyg_textgnn.__all__
    assert set(pyg_textgnn.__all__) <= set(dir(pyg_textgnn))
    with pytest.raises(AttributeError, match="Missing"):
        _ = pyg_textgnn.Missing
