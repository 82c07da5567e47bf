"""SIMD intrinsics for Numba kernels: `load`, `store` and `+ - * /` on vectors of `LANES` floats.

Numba does not auto-vectorize loops that write to several arrays, and its vector loops are slow on short rows.
"""

import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import xxhash
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.extending import lower_builtin, models, register_model, type_callable

from pyg_textgnn.utils.jit import jit_kernel

intrinsic: Any = numba.extending.intrinsic  # Its annotations count the typing context as an argument.

_CHOSEN_FEATURES = vars(numba.config)["CPU_FEATURES"]  # Set by NUMBA_CPU_NAME or NUMBA_CPU_FEATURES.
CPU_FEATURES = codegen.get_host_cpu_features() if _CHOSEN_FEATURES is None else _CHOSEN_FEATURES
HAS_AVX512 = "+avx512f" in CPU_FEATURES
LANES = 16 if HAS_AVX512 else 8
MAX_EXPONENT = 48 * math.log(2)  # `exp` bounds its argument by this, so no sum of its results overflows.

FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)

_SHARED_SOURCE_HASH = xxhash.xxh32_hexdigest(
    Path(__file__).read_bytes() + Path(__file__).with_name("matrix_product.py").read_bytes()
)


def vector_kernel(function: Callable[..., Any]) -> Any:
    """Apply `jit_kernel` with the shared kernels' hash in the cache key, because Numba does not track
    imports.
    """
    function.__qualname__ += _SHARED_SOURCE_HASH
    return jit_kernel(function)


# LLVM IR emitters.


def emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    value_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), arguments)


def emit_broadcast(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, WORDS.element(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def emit_masked_access(
    builder: ir.IRBuilder, address: ir.Value, count: ir.Value, stored: ir.Value | None = None
) -> ir.Value:
    """Load the first `count` lanes, with 0 in the rest, or else write those of `stored`."""
    mask = builder.icmp_signed("<", WORDS(list(range(LANES))), emit_broadcast(builder, count))
    access_arguments = builder.bitcast(address, FLOATS.as_pointer()), WORDS.element(4), mask
    if stored is None:
        return emit_call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, *access_arguments, FLOATS(None))
    return emit_call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), stored, *access_arguments)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Emit a prefetch of `address`, which need not be valid."""
    options = map(WORDS.element, (0, 3, 1))  # Read access, highest locality, data cache.
    emit_call(
        builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(address, FLOATS.as_pointer()), *options
    )


def emit_width_branch(
    builder: ir.IRBuilder, count: ir.Value, max_count: int, emit: Callable[[ir.Value], Any]
) -> None:
    """Call `emit(count)`, with an unmasked branch for `count >= max_count`."""
    count = builder.trunc(count, WORDS.element)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(max_count)), likely=True) as (
        full,
        partial,
    ):
        with full:
            emit(count.type(max_count))
        with partial:
            emit(count)


# Numba intrinsics.


class _Vector(types.Type):
    pass


_VECTOR = _Vector("Vector")
register_model(_Vector)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, FLOATS))


def _emit_element_address(
    context: Any, builder: ir.IRBuilder, value_type: Any, array: Any, index: Any
) -> tuple[ir.Value, ir.Value]:
    """Return the address of `array[index]`, and the number of elements from there to the row's end."""
    array = context.make_array(value_type)(context, builder, array)
    index = cgutils.unpack_tuple(builder, index)
    count = builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], index[-1])
    return cgutils.get_item_pointer(context, builder, value_type, array, index), count


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Any:
    """Load `LANES` elements from `array[index]`, zero-padded past the row's end. Indices are non-negative."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        address, count = _emit_element_address(context, builder, array, *arguments)
        loaded = cgutils.alloca_once(builder, FLOATS)
        emit_width_branch(
            builder,
            count,
            LANES,
            lambda count: builder.store(emit_masked_access(builder, address, count), loaded),
        )
        return builder.load(loaded)

    return _VECTOR(array, types.UniTuple(types.int64, array.ndim)), generate


@intrinsic
def store(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        address, count = _emit_element_address(context, builder, array, *arguments[:2])
        emit_width_branch(
            builder, count, LANES, lambda count: emit_masked_access(builder, address, count, arguments[2])
        )
        return context.get_dummy_value()

    return types.void(array, types.UniTuple(types.int64, array.ndim), vector), generate


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch `array[index]`. The index may be out of bounds."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        emit_prefetch(builder, _emit_element_address(context, builder, array, *arguments)[0])
        return context.get_dummy_value()

    return types.void(array, types.UniTuple(types.int64, array.ndim)), generate


@intrinsic
def exp(typing_context: Any, vector: Any) -> Any:
    """Return `exp(vector)` with relative error below 3e-6, for inputs up to `MAX_EXPONENT`.

    NaN propagates.
    """
    return _VECTOR(vector), lambda context, builder, signature, arguments: _emit_exp(builder, arguments[0], 1)


@intrinsic
def sigmoid(typing_context: Any, vector: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.fdiv(FLOATS(1.0), builder.fadd(FLOATS(1.0), _emit_exp(builder, arguments[0], -1)))

    return _VECTOR(vector), generate


def _emit_exp(builder: ir.IRBuilder, x: ir.Value, sign: int) -> ir.Value:
    x = builder.fmul(x, FLOATS(sign / math.log(2)))
    for comparison, bound in ((">", MAX_EXPONENT), ("<", -MAX_EXPONENT)):
        limit = FLOATS(bound / math.log(2))
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    # Adding this constant rounds x to an integer, and leaves x + 127, an fp32 exponent, in the low bits.
    rounding_constant = FLOATS(1.5 * 2**23 + 127)
    rounded = builder.fadd(x, rounding_constant)
    power_of_two = builder.bitcast(builder.shl(builder.bitcast(rounded, WORDS), WORDS(23)), FLOATS)
    fraction = builder.fsub(x, builder.fsub(rounded, rounding_constant))
    series, *coefficients = (FLOATS(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
    for coefficient in coefficients:
        series = emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, series, fraction, coefficient)
    return builder.fmul(series, power_of_two)


@intrinsic
def pack_bf16_pair(typing_context: Any, first: Any, second: Any) -> Any:
    """Round `first` and `second` to bf16, and pack them into the low and high halves of each lane."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        low, high = (builder.add(builder.bitcast(vector, WORDS), WORDS(0x8000)) for vector in arguments)
        packed = builder.or_(builder.lshr(low, WORDS(16)), builder.and_(high, WORDS(-0x10000)))
        return builder.bitcast(packed, FLOATS)

    return _VECTOR(first, second), generate


def _register_binary_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Register `operation` for vector-vector and vector-scalar operands."""
    type_callable(operation)(lambda context: lambda a, b: _VECTOR if _VECTOR in (a, b) else None)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        a, b = (
            value
            if value_type == _VECTOR
            else emit_broadcast(builder, context.cast(builder, value, value_type, types.float32))
            for value, value_type in zip(arguments, signature.args, strict=True)
        )
        return getattr(builder, instruction)(a, b, flags=["contract"])

    for operand_types in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(operation, *operand_types)(generate)


_register_binary_operator(operator.add, "fadd")
_register_binary_operator(operator.sub, "fsub")
_register_binary_operator(operator.mul, "fmul")
_register_binary_operator(operator.truediv, "fdiv")
