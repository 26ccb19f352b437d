"""Eight float64 values as one machine vector, for Numba kernels.

The compiler's own vectoriser gives up on loops as short as one row of a kernel, so the engine
names its vectors itself. LLVM maps them to whatever the processor has. A mask is an integer with
one bit per lane. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
MARKS_AT_ONCE = 64

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_WORD = ir.IntType(64)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _pointer(context: Any, builder: Any, signature: Any, args: Any, vector: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """From a float64 or float32 array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.VectorType(context.get_data_type(array.dtype), LANES)
        value = builder.load(_pointer(context, builder, signature, args, stored), align=4)
        return value if stored == _VECTOR else builder.fpext(value, _VECTOR)

    return _lanes(array, types.int64), generate


@intrinsic
def store(_: Any, array: Any, start: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, signature, args, _VECTOR), align=8)

    return types.void(array, types.int64, _lanes), generate


@intrinsic
def prefetch(_: Any, array: Any, start: Any) -> Any:
    """Ask for an element's cache line. An index past the end does no harm."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, flag = _pointer(context, builder, signature, args, ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, flag(0), flag(3), flag(1)])  # read, keep, data

    return types.void(array, types.int64), generate


@intrinsic
def take_marks(_: Any, marks: Any, start: Any) -> Any:
    """A bit for each of the next 64 bytes that is set."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        block = ir.VectorType(ir.IntType(8), MARKS_AT_ONCE)
        value = builder.load(_pointer(context, builder, signature, args, block), align=1)
        return builder.bitcast(builder.icmp_unsigned("!=", value, block(None)), _WORD)

    return types.int64(marks, types.int64), generate


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate


@intrinsic
def spread(_: Any, value: Any) -> Any:
    """The same number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _lanes(types.float64), generate


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.trunc(args[0], ir.IntType(LANES))
        return builder.select(builder.bitcast(bits, ir.VectorType(ir.IntType(1), LANES)), *args[1:])

    return _lanes(types.int64, _lanes, _lanes), generate


def _unary(name: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, full_name = ir.FunctionType(_VECTOR, [_VECTOR]), f"llvm.{name}.v{LANES}f64"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), args)

    return intrinsic(lambda _, value: (_lanes(_lanes), generate))


truncate = _unary("trunc")  # towards zero
magnitude = _unary("fabs")


def _define(symbol: Callable[..., Any], result: Any, emit: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda left, right: result if left == right == _lanes else None)
    lower_builtin(symbol, _lanes, _lanes)(lambda context, builder, _, args: emit(builder, *args))


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(symbol, left, right), ir.IntType(LANES))
        return builder.zext(bits, _WORD)

    return emit


_define(operator.add, _lanes, ir.IRBuilder.fadd)
_define(operator.sub, _lanes, ir.IRBuilder.fsub)
_define(operator.mul, _lanes, ir.IRBuilder.fmul)
_define(operator.gt, types.int64, _comparison(">"))
_define(operator.ne, types.int64, _comparison("!="))
