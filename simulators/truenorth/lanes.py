"""Kernel operations on 64 neurons at once: a vector of potentials, and a word with a bit for each.

A crossbar row is such a word, so a synaptic event becomes one lane of a masked addition.
"""

from typing import Any

from numba import types

from neuro_hw.simulators.vectors import Vector, as_mask, basics, operation

LANES = 64

_lanes = Vector(types.int32, LANES)
load, store, fill, where = basics(_lanes)


@operation(_lanes, _lanes, _lanes)
def add(builder: Any, left: Any, right: Any) -> Any:
    return builder.add(left, right)


@operation(_lanes, _lanes, _lanes)
def subtract(builder: Any, left: Any, right: Any) -> Any:
    return builder.sub(left, right)


@operation(_lanes, _lanes, _lanes, _lanes)
def clip(builder: Any, values: Any, low: Any, high: Any) -> Any:
    values = builder.select(builder.icmp_signed("<", values, low), low, values)
    return builder.select(builder.icmp_signed(">", values, high), high, values)


@operation(types.int64, _lanes, _lanes)
def below(builder: Any, left: Any, right: Any) -> Any:
    return as_mask(builder, builder.icmp_signed("<", left, right))


@operation(types.int64, _lanes, _lanes)
def differ(builder: Any, left: Any, right: Any) -> Any:
    return as_mask(builder, builder.icmp_signed("!=", left, right))


@operation(types.void, None, types.intp, types.int64)
def atomic_or(builder: Any, data: Any, index: Any, word: Any) -> None:
    builder.atomic_rmw("or", builder.gep(data, [index]), word, "monotonic")


@operation(types.void, None, types.intp, types.int64)
def publish(builder: Any, data: Any, index: Any, word: Any) -> None:
    """A thread that observes this value also sees all that was written before it."""
    builder.store_atomic(word, builder.gep(data, [index]), "release", 8)


@operation(types.int64, None, types.intp)
def observe(builder: Any, data: Any, index: Any) -> Any:
    return builder.load_atomic(builder.gep(data, [index]), "acquire", 8)
