"""The engine's vector: eight float64 values, with +, -, *, and > and != as masks."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from neuro_hw.simulators.vectors import Vector, as_mask, basics, call, operation, vector_at

LANES = 8
MARKS_AT_ONCE = 64

_lanes = Vector(types.float64, LANES)
load, store, spread, where = basics(_lanes)


@operation(types.int64, None, types.intp)
def take_marks(builder: Any, data: Any, index: Any) -> Any:
    """A bit for each of the next 64 bytes that is set."""
    marks = builder.load(vector_at(builder, data, index, MARKS_AT_ONCE), align=1)
    return as_mask(builder, builder.icmp_unsigned("!=", marks, marks.type(None)))


@operation(types.void, None, types.intp)
def clear_marks(builder: Any, data: Any, index: Any) -> None:
    marks = vector_at(builder, data, index, MARKS_AT_ONCE)
    builder.store(marks.type.pointee(None), marks, align=1)


@operation(_lanes, _lanes)
def truncate(builder: Any, values: Any) -> Any:
    """Round towards zero."""
    return call(builder, f"llvm.trunc.v{LANES}f64", values.type, values)


@operation(_lanes, _lanes)
def magnitude(builder: Any, values: Any) -> Any:
    return call(builder, f"llvm.fabs.v{LANES}f64", values.type, values)


def _define(symbol: Callable[..., Any], result: Any, emit: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda left, right: result if left == right == _lanes else None)
    lower_builtin(symbol, _lanes, _lanes)(lambda context, builder, _, args: emit(builder, *args))


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: as_mask(builder, builder.fcmp_ordered(symbol, left, right))


_define(operator.add, _lanes, ir.IRBuilder.fadd)
_define(operator.sub, _lanes, ir.IRBuilder.fsub)
_define(operator.mul, _lanes, ir.IRBuilder.fmul)
_define(operator.gt, types.int64, _comparison(">"))
_define(operator.ne, types.int64, _comparison("!="))
