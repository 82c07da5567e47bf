"""A matrix product for tiles that fit the processor's cache.

At that size a call to oneDNN costs a third of the product's time, and MKL runs at half the rate of an AMD
processor with AVX-512. This one starts no threads and takes any shape with no setup.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from pyg_textgnn.ops.cpu import lanes
from pyg_textgnn.ops.cpu.lanes import (
    FLOATS,
    LANES,
    WORDS,
    intrinsic,
    load,
    pack_bf16_pair,
    store,
    vector_kernel,
)

HAS_BF16 = "+avx512bf16" in lanes.CPU_FEATURES
# A block of the result stays in registers while it is summed: 24 of AVX-512's 32, or 12 of AVX2's 16.
_ROWS = 6
_COLUMNS = LANES * (4 if lanes.HAS_AVX512 else 2)
# A block's columns of the right operand are copied to a contiguous panel, because strided rows compete for a
# few sets of the L1 cache. This has not been measured with AVX-512.
_PANEL_ROWS = 0 if lanes.HAS_AVX512 else 128
_MIN_PANEL_READS = 6
# What each 32-bit word of the operands holds. With `_INT16_PAIRS`, the addend and the result are int32.
_FP32, _BF16_PAIRS, _INT16_PAIRS = range(3)
# With AVX-512, oneDNN's products are the better choice.
HAS_FAST_INT16 = "+avx2" in lanes.CPU_FEATURES and not lanes.HAS_AVX512
_MAX_INT16_NORM = 32_000  # Rounding adds little to it, so no element or dot product overflows.
_CACHED_WORDS = 2**16  # The words of the left operand that stay in the L2 cache.


@vector_kernel
def _pack_bf16_pairs(x: np.ndarray, row_offset: int, column_offset: int) -> np.ndarray:
    """Pack `x[i, k]` and `x[i + row_offset, k + column_offset]` as two bf16 values in one 32-bit word."""
    out = np.empty((x.shape[0] - row_offset, x.shape[1] - column_offset), np.float32)
    for i in range(out.shape[0]):
        for k in range(0, out.shape[1], LANES):
            store(out, (i, k), pack_bf16_pair(load(x, (i, k)), load(x, (i + row_offset, k + column_offset))))
    return out


@vector_kernel
def _round_to_bf16(x: np.ndarray) -> np.ndarray:
    """`x` rounded to bf16, which is the upper half of fp32."""
    out = np.empty(x.shape, np.float32)
    words, rounded = x.view(np.uint32), out.view(np.uint32)
    for i in range(x.shape[0]):
        for k in range(x.shape[1]):
            rounded[i, k] = (words[i, k] + 0x8000) & 0xFFFF0000
    return out


@vector_kernel
def multiply(
    a: np.ndarray, b: np.ndarray, addend: np.ndarray, out: np.ndarray, use_bf16: bool, transposed: bool
) -> None:
    """`out = a @ b + addend`, or with `a.T` if `transposed`. All are contiguous fp32 matrices.

    `addend` may be `out`, or one row to add to every row. `use_bf16` allows rounding `a` and `b` to bf16,
    which nearly doubles the rate where the processor has it. The sums are always in fp32.
    """
    rows, columns = out.shape
    inner_size = len(b)
    shapes_match = (
        a.shape[0] == inner_size and a.shape[1] == rows
        if transposed
        else a.shape[0] == rows and a.shape[1] == inner_size
    )
    if not (
        shapes_match
        and b.shape[1] == addend.shape[1] == columns
        and (len(addend) == 1 or len(addend) == rows)
    ):
        raise ValueError("matrices of these shapes cannot be multiplied")
    rounds_operands = use_bf16 and inner_size % 2 == 0 and inner_size > _ROWS and rows > _ROWS
    is_packed = HAS_BF16 and rounds_operands
    if is_packed:
        inner_size //= 2
        row_offset = inner_size if transposed else 0
        a = _pack_bf16_pairs(a, row_offset, inner_size - row_offset)
        b = _pack_bf16_pairs(b, inner_size, np.int64(0))
    elif rounds_operands:  # No faster, but it makes bf16 results the same on every CPU.
        a = _round_to_bf16(a)
        b = _round_to_bf16(b)
    a_row, a_step = (1, rows) if transposed else (inner_size, 1)
    uses_panel = _PANEL_ROWS > 0 and rows >= _MIN_PANEL_READS * _ROWS
    depth = _PANEL_ROWS if uses_panel else max(inner_size, 1)
    buffer = np.empty(uses_panel * (depth + 1) * _COLUMNS, np.float32)
    panel = buffer[-np.int64(buffer.ctypes.data) % 64 // 4 :]  # Aligned to a cache line.
    for first in range(0, max(inner_size, 1), depth):
        size = min(depth, inner_size - first)
        sums = out if first else addend
        sums_row = columns if len(sums) > 1 else 0
        for j in range(0, columns, _COLUMNS):
            right = b.ctypes.data, first * columns + j, columns
            if uses_panel:
                right = panel.ctypes.data, np.int64(0), np.int64(_COLUMNS)
                for k in range(size):
                    for lane in range(0, _COLUMNS, LANES):
                        store(panel, (k * _COLUMNS + lane,), load(b, (first + k, j + lane)))
            for i in range(0, rows, _ROWS):
                _multiply_block(
                    (a.ctypes.data, i * a_row + first * a_step, a_row),
                    right,
                    (sums.ctypes.data, i * sums_row + j, sums_row),
                    (out.ctypes.data, i * columns + j, columns),
                    (rows - i, columns - j, size, a_step),
                    _BF16_PAIRS if is_packed else _FP32,
                )


@vector_kernel
def quantize_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `x` as pairs of int16, and the factor of each row that restores it.

    Each row is scaled to a fixed L2 norm. By the Cauchy-Schwarz inequality, the dot product of two rows then
    fits int32 at any length. A row that is not finite gets a factor that is not finite.
    """
    values = np.zeros((len(x), (x.shape[1] + 1) // 2 * 2), np.int16)
    factors = np.empty(len(x), np.float32)
    for i in range(len(x)):
        factors[i] = max(np.sqrt(np.dot(x[i], x[i])) / _MAX_INT16_NORM, 1e-30)
        scale = np.float32(1) / factors[i]
        for k in range(x.shape[1]):
            values[i, k] = np.int32(np.rint(x[i, k] * scale))
    return values.view(np.int32), factors


def quantize_weight(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply `quantize_rows` to `(outputs, inputs)`, and store the outputs of each block contiguously."""
    pairs, factors = quantize_rows(weight)
    padded = np.pad(pairs, ((0, -len(pairs) % _COLUMNS), (0, 0)))
    return np.ascontiguousarray(padded.reshape(-1, _COLUMNS, pairs.shape[1]).swapaxes(1, 2)), factors


@vector_kernel
def multiply_int16(
    x: np.ndarray, panels: np.ndarray, weight_factors: np.ndarray, bias: np.ndarray, out: np.ndarray
) -> None:
    """`out = x @ weight.T + bias`, from the result of `quantize_weight`. It requires `HAS_FAST_INT16`.

    The rounding error is about that of fp16. Integer sums are exact, so no row depends on the others.
    """
    columns, inner_size = out.shape[1], panels.shape[1]
    zeros, sums = np.zeros(_COLUMNS, np.int32), out.view(np.int32)
    tile_rows = _ROWS * max(1, _CACHED_WORDS // inner_size // _ROWS)
    for first in range(0, len(x), tile_rows):
        a, factors = quantize_rows(x[first : first + tile_rows])
        for j in range(0, columns, _COLUMNS):
            for i in range(0, len(a), _ROWS):
                _multiply_block(
                    (a.ctypes.data, i * inner_size, inner_size),
                    (panels.ctypes.data, j * inner_size, _COLUMNS),
                    (zeros.ctypes.data, 0, 0),
                    (out.ctypes.data, (first + i) * columns + j, columns),
                    (len(a) - i, columns - j, inner_size, 1),
                    _INT16_PAIRS,
                )
        for i in range(len(a)):
            row = sums[first + i].astype(np.float32)
            for j in range(columns):
                out[first + i, j] = row[j] * factors[i] * weight_factors[j] + bias[j]


@vector_kernel
def newton_schulz(x: np.ndarray, num_steps: int, a: float, b: float, c: float) -> np.ndarray:
    """Multiply `x` by `a + b G + c G G` `num_steps` times, where `G` is `x.T @ x`. It overwrites `x`."""
    # Boolean literals would make Numba compile another specialization of `multiply`.
    true, false = np.bool_(True), np.bool_(False)
    size = x.shape[1]
    zeros = np.zeros((1, size), np.float32)
    gram = np.empty((size, size), np.float32)
    inner = np.empty((size, size), np.float32)
    factor = np.empty((size, size), np.float32)
    result = np.empty(x.shape, np.float32)
    for _ in range(num_steps):
        multiply(x, x, zeros, gram, false, true)
        for i in range(size):
            for j in range(size):
                inner[i, j] = np.float32(c) * gram[i, j]
                factor[i, j] = np.float32(b) * gram[i, j]
            factor[i, i] += a
        multiply(inner, gram, factor, factor, false, false)
        multiply(x, factor, zeros, result, false, false)
        x, result = result, x
    return x


@intrinsic
def _multiply_block(
    typing_context: Any, a: Any, b: Any, addend: Any, out: Any, sizes: Any, word_kind: Any
) -> Any:
    """One block of the product. A matrix is its address, the block's offset, and its row stride.

    It is written in LLVM's instructions, so that Python's loops unroll it over the registers.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        *matrices, sizes = (cgutils.unpack_tuple(builder, argument) for argument in arguments[:-1])

        for kind, is_supported in ((_FP32, True), (_BF16_PAIRS, HAS_BF16), (_INT16_PAIRS, HAS_FAST_INT16)):
            if is_supported:
                with builder.if_then(builder.icmp_signed("==", arguments[-1], arguments[-1].type(kind))):
                    emit = partial(_emit_block, builder, matrices, sizes, kind)
                    lanes.emit_width_branch(builder, sizes[1], _COLUMNS, emit)
        return context.get_dummy_value()

    return numba.void(a, b, addend, out, sizes, numba.int64), generate


def _emit_block(builder: ir.IRBuilder, matrices: list, sizes: list, word_kind: int, width: ir.Value) -> None:
    a, b, addend, out = matrices
    rows_left, _, inner_size, a_step = sizes
    index = inner_size.type
    columns = range(0, _COLUMNS, LANES)

    def get_address(matrix: list, row: ir.Value, column: ir.Value) -> ir.Value:
        address, offset, row_step = matrix
        offset = builder.add(builder.add(offset, column), builder.mul(row, row_step))
        return builder.gep(builder.inttoptr(address, FLOATS.element.as_pointer()), [offset])

    def emit_masked_access(
        matrix: list, row: ir.Value, column: int, stored: ir.Value | None = None
    ) -> ir.Value:
        count = builder.sub(width, width.type(column))
        return lanes.emit_masked_access(builder, get_address(matrix, row, index(column)), count, stored)

    def add_product(total: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
        if word_kind == _FP32:
            return lanes.emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, total)
        if word_kind == _INT16_PAIRS:
            halves = (builder.bitcast(vector, ir.VectorType(ir.IntType(16), 2 * LANES)) for vector in (x, y))
            products = lanes.emit_call(builder, "llvm.x86.avx2.pmadd.wd", WORDS, *halves)
            return builder.bitcast(builder.add(builder.bitcast(total, WORDS), products), FLOATS)
        pairs = builder.bitcast(x, WORDS), builder.bitcast(y, WORDS)
        return lanes.emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)

    # A block that reaches past the last row computes that row again.
    last = builder.sub(rows_left, index(1))
    rows = [lanes.emit_call(builder, "llvm.smin.i64", index, index(i), last) for i in range(_ROWS)]
    totals = [
        [cgutils.alloca_once_value(builder, emit_masked_access(addend, row, j)) for j in columns]
        for row in rows
    ]
    # `a` rarely fits in the cache, so prefetch its rows two blocks ahead.
    for row in range(2 * _ROWS, 3 * _ROWS):
        for column in columns:
            lanes.emit_prefetch(builder, get_address(a, index(row), index(column)))
    with cgutils.for_range(builder, inner_size) as loop:
        b_vectors = [emit_masked_access(b, loop.index, j) for j in columns]
        for row, row_totals in zip(rows, totals, strict=True):
            a_vector = lanes.emit_broadcast(
                builder, builder.load(get_address(a, row, builder.mul(loop.index, a_step)))
            )
            for total, vector in zip(row_totals, b_vectors, strict=True):
                builder.store(add_product(builder.load(total), a_vector, vector), total)
    for row, row_totals in zip(rows, totals, strict=True):
        for j, total in zip(columns, row_totals, strict=True):
            emit_masked_access(out, row, j, builder.load(total))
