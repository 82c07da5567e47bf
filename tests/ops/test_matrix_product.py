import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_textgnn.ops.cpu.matrix_product import multiply

SIZES = st.sampled_from([1, 5, 6, 7, 16, 22, 64, 65, 130])


@given(
    rows=SIZES,
    depth=SIZES,
    columns=SIZES,
    transposed=st.booleans(),
    in_place=st.booleans(),
    bf16=st.booleans(),
)
def test_multiply_matches_numpy(rows, depth, columns, transposed, in_place, bf16):
    rng = np.random.default_rng(0)
    # Small integers are exact in bf16.
    a, b, addend = (
        rng.integers(-9, 9, shape).astype(np.float32)
        for shape in [(rows, depth), (depth, columns), (rows if in_place else 1, columns)]
    )
    expected = a @ b + addend
    buffer_with_sentinel = np.full((rows + 1, columns), -1, np.float32)
    out = buffer_with_sentinel[:-1]
    if in_place:
        out[:] = addend
    multiply(a.T.copy() if transposed else a, b, out if in_place else addend, out, bf16, transposed)
    assert np.array_equal(out, expected)
    assert (buffer_with_sentinel[-1] == -1).all()


def test_bf16_rounds_operands_and_accumulates_in_fp32():
    a, b = torch.rand(8, 2000), torch.rand(2000, 8)
    out = np.zeros((8, 8), np.float32)
    multiply(a.numpy(), b.numpy(), out, out, True, False)
    np.testing.assert_allclose(out, a.bfloat16().double() @ b.bfloat16().double(), rtol=1e-5)


def test_incompatible_shapes_raise():
    square = np.ones((3, 3), np.float32)
    with pytest.raises(ValueError, match="cannot be multiplied"):
        multiply(square, square[:2], square, square, False, False)


GENERIC_CPU_SCRIPT = """
import numpy as np
from pyg_textgnn.ops.cpu import lanes, loops
from pyg_textgnn.ops.cpu.matrix_product import multiply

assert lanes.LANES == 8
a, b = np.random.rand(13, 9).astype("f"), np.random.rand(9, 42).astype("f")
product = np.zeros((13, 42), "f")
multiply(a, b, product, product, True, False)
assert np.allclose(product, a @ b)
totals = np.zeros((1, 2, 21), "f")
loops.pool_tile(product.reshape(13, 2, 21), np.zeros(13, np.int64), totals, 0)
assert np.allclose(totals[0, 0], np.exp(product[:, :21]).sum(axis=0))
"""


@pytest.mark.slow
def test_kernels_are_correct_without_avx512(tmp_path):
    numba_variables = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", GENERIC_CPU_SCRIPT], env=os.environ | numba_variables, check=True)
