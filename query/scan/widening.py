"""How a compiled loop reads stored rows, in whatever encoding. No loop does it any other way.

for j in eights(width):
    totals = totals + eight_of(chunk, row, j)  # dimensions j to j + 7, in one vector register
for j in rest(width):
    total += value_of(chunk, row, j)

A chunk must come through `for_numba`. The vectors are spelt out because LLVM finds none in a loop over int8 values and
their scales. Numba's cache does not notice a change to this file: after one, delete the `__pycache__` beside it.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from actdb._util.arrays import NDArray
from actdb.store.format.encodings import BLOCK_VALUES, PACKED, SCALE_BYTES

_INT16, _INT32, _INT64, _FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FAST = ("reassoc", "contract")
_LANES = 8
_PREFETCH_BYTES = 8192


def for_numba(chunk: NDArray) -> NDArray:
    """Numba has no 16-bit floats, so float16 is passed as int16. bfloat16 is held as uint16 already."""
    if chunk.dtype == PACKED:
        return chunk.view(np.int8)
    return chunk.view(np.int16) if chunk.dtype == np.float16 else chunk


@register_jitable
def eights(width: int) -> range:
    """The first dimension of each whole eight."""
    return range(0, width - width % _LANES, _LANES)


@register_jitable
def rest(width: int) -> range:
    """The dimensions after the last whole eight. Unsigned, which spares Numba a test for negative indices."""
    return range(np.uint64(width - width % _LANES), np.uint64(width))


class _Eight(numba.types.Type):  # type: ignore[misc]
    """The type of eight float32 or float64 values. Two of one type can be added, subtracted and multiplied."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Eight({dtype})")


@register_model(_Eight)
class _EightModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, eight: _Eight) -> None:
        super().__init__(manager, eight, _vector(manager.lookup(eight.dtype).get_value_type()))


def _vector(element: Any) -> Any:
    return ir.VectorType(element, _LANES)


def _scalar(element: Any) -> Any:
    return element


@intrinsic
def eight_of(typing: Any, chunk: Any, row: Any, first: Any) -> Any:
    """Eight values of a row, as float32. Those of a float64 array stay float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _read(context, builder, chunk, arguments, _vector)

    dtype = numba.float64 if chunk.dtype == numba.float64 else numba.float32
    return (_Eight(dtype)(chunk, numba.int64, numba.int64), generate) if chunk.is_c_contig else None


@intrinsic
def value_of(typing: Any, chunk: Any, row: Any, dimension: Any) -> Any:
    """One value of a row, as float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _read(context, builder, chunk, arguments, _scalar)

    return (numba.float32(chunk, numba.int64, numba.int64), generate) if chunk.is_c_contig else None


def _address(builder: Any, array: Any, row: Any, column: Any, type_: Any) -> Any:
    place = builder.add(builder.mul(row, builder.extract_value(array.shape, 1)), column)
    return builder.bitcast(builder.gep(array.data, [place]), type_.as_pointer())


def _call(builder: Any, name: str, result_type: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options)


def _read(context: Any, builder: Any, chunk_type: Any, arguments: Any, shaped: Callable[[Any], Any]) -> Any:
    """Emit the code that reads at (chunk, row, column). `shaped` is `_scalar` or `_vector`."""
    chunk = context.make_array(chunk_type)(context, builder, arguments[0])
    row, column = arguments[1:]
    address = _address(builder, chunk, row, column, shaped(context.get_data_type(chunk_type.dtype)))
    stored = builder.load(address, align=1)
    if shaped is _vector and not chunk_type.mutable:  # a mapped chunk, which is read from end to end
        ahead = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [_INT64(_PREFETCH_BYTES)])
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, _INT32(0), _INT32(3), _INT32(1))
    if chunk_type.dtype == numba.uint16:
        return _from_bfloat16(builder, stored, shaped)
    if chunk_type.dtype == numba.int16:
        return _from_float16(context, builder, stored)
    if chunk_type.dtype != numba.int8:
        return stored
    # The scales end the row. Eight values never lie across two blocks.
    n_bytes, block_bytes = builder.extract_value(chunk.shape, 1), BLOCK_VALUES + SCALE_BYTES
    n_blocks = builder.udiv(builder.add(n_bytes, _INT64(block_bytes - 1)), _INT64(block_bytes))
    from_end = builder.sub(n_blocks, builder.udiv(column, _INT64(BLOCK_VALUES)))
    place = builder.sub(n_bytes, builder.mul(from_end, _INT64(SCALE_BYTES)))
    if shaped is _scalar:
        scale = _from_bfloat16(builder, builder.load(_address(builder, chunk, row, place, _INT16), align=1), _scalar)
    else:
        # Four bytes can be loaded into every lane at once, and two cannot. So load those before the scale too.
        bits = builder.load(_address(builder, chunk, row, builder.sub(place, _INT64(2)), _INT32), align=1)
        lanes = _vector(_INT32)
        first = builder.insert_element(lanes(None), bits, _INT32(0))
        upper_halves = builder.and_(builder.shuffle_vector(first, first, lanes(None)), lanes(-1 << 16))
        scale = builder.bitcast(upper_halves, _vector(_FLOAT))
    return builder.fmul(builder.sitofp(stored, shaped(_FLOAT)), scale)


def _from_bfloat16(builder: Any, bits: Any, shaped: Callable[[Any], Any]) -> Any:
    """A bfloat16 is the upper half of a float32, so a shift widens it."""
    return builder.bitcast(builder.shl(builder.zext(bits, shaped(_INT32)), shaped(_INT32)(16)), shaped(_FLOAT))


def _from_float16(context: Any, builder: Any, bits: Any) -> Any:
    is_vector = isinstance(bits.type, ir.VectorType)
    triple, _, features = context.codegen().magic_tuple()
    if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
        half, wide = (_vector(type_) if is_vector else type_ for type_ in (ir.HalfType(), _FLOAT))
        return builder.fpext(builder.bitcast(bits, half), wide)
    # With no instruction for it, LLVM would call a library function that Numba does not link, and crash.
    if not is_vector:
        return context.compile_internal(builder, _float16_from_bits, numba.float32(numba.int16), [bits])
    values = _vector(_FLOAT)(None)
    for lane in map(_INT32, range(_LANES)):
        value = _from_float16(context, builder, builder.extract_element(bits, lane))
        values = builder.insert_element(values, value, lane)
    return values


def _float16_from_bits(bits: Any) -> Any:
    """A float16 has a sign, 5 bits of exponent with a bias of 15, and 10 of mantissa. A float32: 8, 127 and 23."""
    sign, exponent, mantissa = (bits >> 15) & 1, (bits >> 10) & 0x1F, bits & 0x3FF
    if exponent == 0:  # zero, or a subnormal number
        return np.float32((1.0 - 2 * sign) * mantissa * 2.0**-24)
    wide_exponent = 0xFF if exponent == 0x1F else exponent - 15 + 127  # all ones means infinity or NaN
    return np.uint32(sign << 31 | wide_exponent << 23 | mantissa << 13).view(np.float32)


@intrinsic
def put_eight(typing: Any, array: Any, row: Any, first: Any, values: Any) -> Any:
    """Write eight values into a row of an array of their type."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, row_number, column, vector = arguments
        fields = context.make_array(array)(context, builder, target)
        builder.store(vector, _address(builder, fields, row_number, column, vector.type), align=1)
        return context.get_dummy_value()

    fits = array.is_c_contig and values == _Eight(array.dtype)
    return (numba.void(array, numba.int64, numba.int64, values), generate) if fits else None


@intrinsic
def zeros(typing: Any) -> Any:
    """Eight, in float32."""
    return _Eight(numba.float32)(), lambda *_: _vector(_FLOAT)(None)


@intrinsic
def as_float64(typing: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Without the fence, LLVM would go from float16 to float64 in one step, and so a value at a time.
        fenced = _call(builder, f"llvm.arithmetic.fence.v{_LANES}f32", _vector(_FLOAT), *arguments)
        return builder.fpext(fenced, _vector(ir.DoubleType()))

    return _Eight(numba.float64)(values), generate


@intrinsic
def sum_of(typing: Any, values: Any) -> Any:
    """Of eight float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.vector.reduce.fadd.v{_LANES}f32", _FLOAT, _FLOAT(0), *arguments, fastmath=_FAST)

    return numba.float32(values), generate


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=_FAST)

        return a(a, b), generate

    @overload(operation, strict=False)  # or the lambda would need the same annotations
    def choose(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if isinstance(a, _Eight) and a == b else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
