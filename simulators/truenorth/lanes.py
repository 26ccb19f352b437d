"""Kernel operations on 64 neurons at once: a vector of potentials, and a word with a bit for each.

A crossbar row is such a word, so a synaptic event becomes one lane of a masked addition. Numba's
own vectoriser does not find that form. LLVM maps these vectors to whatever the CPU has.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 64
_VECTOR = ir.VectorType(ir.IntType(32), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)
_WORD = ir.IntType(LANES)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="TrueNorthLanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_lanes = _Lanes()


def _operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits code into an intrinsic. Arrays reach it as data pointers."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            return emit(builder, *operands)

        def typed(*given: Any) -> Any:
            kinds = [wanted or kind for wanted, kind in zip(arguments, given, strict=True)]
            return result(*kinds), generate

        typers = (
            lambda _, a: typed(a),
            lambda _, a, b: typed(a, b),
            lambda _, a, b, c: typed(a, b, c),
        )
        return intrinsic(typers[len(arguments) - 1])

    return define


def _vector_at(builder: Any, data: Any, index: Any) -> Any:
    vector = ir.VectorType(data.type.pointee, LANES)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


@_operation(_lanes, None, types.intp)
def load(builder: Any, data: Any, index: Any) -> Any:
    """64 values of an int16 or int32 array, from a flat index on."""
    values = builder.load(_vector_at(builder, data, index), align=2)
    return values if values.type == _VECTOR else builder.sext(values, _VECTOR)


@_operation(types.void, None, types.intp, _lanes)
def store(builder: Any, data: Any, index: Any, values: Any) -> None:
    builder.store(values, _vector_at(builder, data, index), align=4)


@_operation(_lanes, types.int32)
def fill(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _VECTOR(None))


@_operation(_lanes, _lanes, _lanes)
def add(builder: Any, left: Any, right: Any) -> Any:
    return builder.add(left, right)


@_operation(_lanes, _lanes, _lanes)
def subtract(builder: Any, left: Any, right: Any) -> Any:
    return builder.sub(left, right)


@_operation(_lanes, _lanes, _lanes, _lanes)
def clip(builder: Any, values: Any, low: Any, high: Any) -> Any:
    values = builder.select(builder.icmp_signed("<", values, low), low, values)
    return builder.select(builder.icmp_signed(">", values, high), high, values)


@_operation(_lanes, types.int64, _lanes, _lanes)
def where(builder: Any, word: Any, chosen: Any, others: Any) -> Any:
    return builder.select(builder.bitcast(word, _FLAGS), chosen, others)


@_operation(types.int64, _lanes, _lanes)
def below(builder: Any, left: Any, right: Any) -> Any:
    return builder.bitcast(builder.icmp_signed("<", left, right), _WORD)


@_operation(types.int64, _lanes, _lanes)
def differ(builder: Any, left: Any, right: Any) -> Any:
    return builder.bitcast(builder.icmp_signed("!=", left, right), _WORD)


@_operation(types.int64, types.int64)
def lowest_bit(builder: Any, word: Any) -> Any:
    return builder.cttz(word, ir.IntType(1)(0))


@_operation(types.void, None, types.intp, types.int64)
def atomic_or(builder: Any, data: Any, index: Any, word: Any) -> None:
    builder.atomic_rmw("or", builder.gep(data, [index]), word, "monotonic")


@_operation(types.void, None, types.intp)
def prefetch(builder: Any, data: Any, index: Any) -> None:
    """Start loading an element into the cache. The index may be past the end."""
    byte, whole = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [byte, whole, whole, whole])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    address = builder.bitcast(builder.gep(data, [index]), byte)
    builder.call(function, [address, whole(0), whole(3), whole(1)])  # to read, keep near, as data


@_operation(types.void, None, types.intp, types.int64)
def publish(builder: Any, data: Any, index: Any, word: Any) -> None:
    """A thread that observes this value also sees all that was written before it."""
    builder.store_atomic(word, builder.gep(data, [index]), "release", 8)


@_operation(types.int64, None, types.intp)
def observe(builder: Any, data: Any, index: Any) -> Any:
    return builder.load_atomic(builder.gep(data, [index]), "acquire", 8)
