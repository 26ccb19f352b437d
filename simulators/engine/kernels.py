"""The step loop. It is compiled once, for all networks. tables.py explains the data."""

from typing import Any

import numpy as np

from neuro_hw.jit import bare, kernel
from neuro_hw.simulators.engine.lanes import (
    LANES,
    MARKS_AT_ONCE,
    load,
    lowest_bit,
    spread,
    store,
    take_marks,
    truncate,
    where,
)
from neuro_hw.simulators.engine.tables import (
    BIAS,
    DECAY_TABLE,
    DRIFT,
    GAIN,
    HEAD,
    INPUT,
    KICK,
    LEAKY,
    NOW,
    RECORDED,
    RETENTION,
    SUMMING,
    SWEPT,
    SYNAPSE,
    TAIL,
    THRESHOLD,
    Chunk,
    State,
    Wiring,
)
from neuro_hw.targets.loihi.image import STATE_MAX

at: Any = np.uint64  # an unsigned index spares the test for a negative one
small: Any = np.uint32  # and a narrow division is quicker
whole: Any = np.int64


@bare
def _deliver(
    link: Any,
    target: Any,
    lookup: np.ndarray,
    weights: np.ndarray,
    log: np.ndarray,
    values: np.ndarray,
    graded: int,
    drive: np.ndarray,
    marks: np.ndarray,
) -> None:
    """Add each spike's pattern to the target's drive, and wake the tiles that it touches."""
    low, size = target.first * LANES, target.tiles * LANES
    rows, places, patterns = link.rows, link.places, link.patterns
    offsets, first_weight, wide = link.offsets, link.weights, link.wide
    for spike in range(len(log)):
        row = rows + 2 * (log[at(spike)] >> 32)
        place = places + 2 * (log[at(spike)] & 0xFFFFFFFF)
        pattern = patterns + lookup[at(row)] + lookup[at(place)]
        origin = whole(lookup[at(row + 1)]) + lookup[at(place + 1)]
        begin, end = whole(lookup[at(pattern)]), whole(lookup[at(pattern + 1)])
        # Offsets rise, so the kernel rows above and below the image are at the two ends.
        while begin < end and origin + lookup[at(offsets + begin)] < 0:
            begin += 1
        while begin < end and origin + lookup[at(offsets + end - 1)] >= size:
            end -= 1
        origin += low
        value = values[at(spike)] if graded else 1.0
        if wide:
            scale = spread(value)
            for entry in range(begin, end):
                goal = origin + lookup[at(offsets + entry)]
                added = scale * load(weights, first_weight + entry * LANES)
                store(drive, goal, load(drive, goal) + added)
                marks[at(goal >> 3)] = 1
        else:
            for entry in range(begin, end):
                goal = origin + lookup[at(offsets + entry)]
                drive[at(goal)] += value * weights[at(first_weight + entry)]
                marks[at(goal >> 3)] = 1


@bare
def _list_awake(layer: Any, marks: np.ndarray, awake: np.ndarray) -> int:
    """Listing first lets the updates' cache misses overlap."""
    count = 0
    for block in range(layer.first, layer.first + layer.tiles, MARKS_AT_ONCE):
        mask = take_marks(marks, block)
        while mask:
            awake[at(count)] = block + lowest_bit(mask)
            count += 1
            mask &= mask - 1
    return count


@bare
def _phase(layer: Any, tile: int) -> int:
    phase = tile - layer.first
    return phase if phase < layer.period else whole(small(phase) % small(layer.period))


@bare
def _coefficients(layer: Any, table: np.ndarray, tile: int) -> Any:
    phase, start, stride = _phase(layer, tile), layer.coefficient, layer.stride
    return (
        load(table, start[SYNAPSE] + phase * stride[SYNAPSE]),
        load(table, start[GAIN] + phase * stride[GAIN]),
        load(table, start[RETENTION] + phase * stride[RETENTION]),
        load(table, start[DRIFT] + phase * stride[DRIFT]),
        load(table, start[THRESHOLD] + phase * stride[THRESHOLD]),
        load(table, start[KICK] + phase * stride[KICK]),
    )


@bare
def _update_sleepers(layer: Any, state: State, count: int, now: int) -> int:
    """SUMMING and LEAKY layers. Like all updates, returns how many tiles fired."""
    table, drive, carry, stamps = state.coefficients, state.drive, state.carry, state.stamps
    keep, varied, powers = spread(layer.keep), layer.varied, layer.powers
    leaky = layer.kind == LEAKY
    _, gain, retention, _, threshold, kick = _coefficients(layer, table, layer.first)
    firing = 0
    for entry in range(count):
        tile = whole(state.awake[at(entry)])
        place = tile * LANES
        if varied:
            _, gain, retention, _, threshold, kick = _coefficients(layer, table, tile)
        v = gain * load(drive, place)
        if leaky:
            missed = now - stamps[at(tile)]
            decay = table[at(powers + missed % DECAY_TABLE)]
            while missed >= DECAY_TABLE and decay:
                decay *= table[at(powers + DECAY_TABLE)]
                missed -= DECAY_TABLE
            v = load(carry, place) * spread(decay) + v
        fired = v > threshold
        kept = retention * v
        kept = where(fired, keep * kept + kick, kept)
        if leaky:
            stamps[at(tile)] = now + 1
            store(carry, place, kept)
            store(drive, place, spread(0.0))
        else:
            store(drive, place, kept)
        state.marks[at(tile)] = (kept > threshold) != 0
        state.fired[at(firing)] = tile << LANES | fired
        firing += fired != 0
    return firing


@bare
def _update_all(layer: Any, state: State, traces: np.ndarray) -> int:
    table, drive, carry = state.coefficients, state.drive, state.carry
    keep, varied, first, tiles = spread(layer.keep), layer.varied, layer.first, layer.tiles
    bias, bias_stride = layer.coefficient[BIAS], layer.stride[BIAS]
    traced, graded, trace = layer.trace >= 0, layer.graded, layer.trace - first * LANES
    synapse, gain, retention, drift, threshold, kick = _coefficients(layer, table, first)
    firing = 0
    for tile in range(first, first + tiles):
        place = tile * LANES
        if varied:
            synapse, gain, retention, drift, threshold, kick = _coefficients(layer, table, tile)
        j = load(drive, place) + load(table, bias + (tile - first) * bias_stride)
        v = load(carry, place) + gain * j + drift
        fired = v > threshold
        kept = retention * v
        store(drive, place, synapse * j)
        store(carry, place, where(fired, keep * kept + kick, kept))
        if traced:
            store(traces, trace + place, v)
            store(traces, trace + place + tiles * LANES, j)
            if graded:
                fired = v != spread(0.0)
        if fired:
            state.fired[at(firing)] = tile << LANES | fired
            firing += 1
    return firing


@bare
def _clip(v: Any) -> Any:
    top, bottom = spread(STATE_MAX), spread(-STATE_MAX)
    return where(v > top, top, where(bottom > v, bottom, v))


@bare
def _update_integers(layer: Any, state: State, count: int, traces: np.ndarray) -> int:
    """Every product here is below 2^53, so float64 gives Loihi's integers exactly."""
    table, drive, carry = state.coefficients, state.drive, state.carry
    varied, traced, trace = layer.varied, layer.trace >= 0, layer.trace - layer.first * LANES
    synapse, _, retention, bias, threshold, _ = _coefficients(layer, table, layer.first)
    zero, bottom, span = spread(0.0), spread(-STATE_MAX), spread(2 * STATE_MAX + 2)
    firing = 0
    for entry in range(count):
        tile = whole(state.awake[at(entry)])
        place = tile * LANES
        if varied:
            synapse, _, retention, bias, threshold, _ = _coefficients(layer, table, tile)
        u = load(drive, place)
        v = load(carry, place) + u + bias
        above, below = u > spread(STATE_MAX + 1), bottom > u
        if above | below | (bottom > v):
            u = where(above, u - span, where(below, u + span, u))
            v = load(carry, place) + u + bias
            layer.overflows += 1
        v = _clip(v)
        fired = v > threshold
        current, kept = truncate(synapse * u), where(fired, zero, truncate(retention * v))
        store(drive, place, current)
        store(carry, place, kept)
        alone = _clip(kept + bias)  # the next step, if no input comes
        restless = (current != zero) | (alone > threshold) | (truncate(retention * alone) != kept)
        state.marks[at(tile)] = traced or restless != 0
        if traced:
            store(traces, trace + place, v)
            store(traces, trace + place + layer.tiles * LANES, u)
        state.fired[at(firing)] = tile << LANES | fired
        firing += fired != 0
    return firing


@bare
def _emit(
    layer: Any, state: State, lookup: np.ndarray, firing: int, head: int, keys: np.ndarray, key: int
) -> int:
    """Log, count and record the spikes of the tiles that fired. Returns the log's new end."""
    recorded = state.counters[RECORDED]
    first, length, width, columns = layer.first, layer.row, layer.width, layer.columns
    counts, records = layer.neuron, layer.key >= 0
    for entry in range(firing):
        lanes = state.fired[at(entry)] & 0xFF
        start = ((state.fired[at(entry)] >> LANES) - first) * LANES
        row = whole(small(start) // small(length))
        while lanes:
            place = start - row * length + lowest_bit(lanes)
            lanes &= lanes - 1
            if lookup[at(columns + place)] >= 0:
                neuron = lookup[at(columns + place)] + row * width
                state.log[at(head)] = row << 32 | place
                head += 1
                state.activity[at(counts + neuron)] += 1
                if records:
                    keys[at(recorded)] = key + neuron
                    recorded += 1
    state.counters[RECORDED] = recorded
    return head


@bare
def _admit(layer: Any, state: State, chunk: Chunk, step: int, head: int) -> int:
    """Log an input's events of this step. Its rows hold one channel after another."""
    event, plane, width = layer.cursor, layer.plane, layer.width
    while event < layer.end and chunk.step[at(event)] == step:
        neuron = chunk.neuron[at(event)]
        channel = whole(small(neuron) // small(plane))
        row = whole(small(neuron - channel * plane) // small(width))
        state.log[at(head)] = row << 32 | neuron - channel * (plane - width) - row * width
        if layer.graded:
            state.values[at(head)] = chunk.value[at(event)]
        head += 1
        event += 1
    layer.cursor = event
    return head


@bare
def _receive(layer: Any, wiring: Wiring, state: State, slot: int) -> None:
    tail, lookup, drive, marks = state.counters[TAIL], wiring.lookup, state.drive, state.marks
    for number in range(layer.first_link, layer.last_link):
        link = wiring.links[number]
        sent = slot - link.delay  # a negative slot wraps round the ring
        low = state.starts[sent, link.source] - tail
        high = state.starts[sent, link.source + 1] - tail
        if low < high:
            log, values = state.log[low:high], state.values[low:high]
            graded = state.layers[link.source].graded
            if link.short:
                _deliver(
                    link, layer, lookup, wiring.short_weights, log, values, graded, drive, marks
                )
            else:
                _deliver(
                    link, layer, lookup, wiring.long_weights, log, values, graded, drive, marks
                )


@kernel
def advance(
    wiring: Wiring, state: State, chunk: Chunk, step: int, stop: int, shift: int, room: int
) -> int:
    """Run from `step` towards `stop`, until the log or the keys pass `room`. Returns the step."""
    counters, layers, starts = state.counters, state.layers, state.starts
    tail = counters[TAIL]
    head = counters[HEAD] - tail
    while step < stop and head <= room and counters[RECORDED] <= room:
        now = counters[NOW]
        slot = now % len(starts)
        traces = chunk.traces[min(step, len(chunk.traces) - 1)]
        starts[slot, 0] = tail + head
        for number in range(len(layers)):
            layer = layers[number]
            if layer.kind == INPUT:
                head = _admit(layer, state, chunk, step, head)
            else:
                _receive(layer, wiring, state, slot)
                if layer.kind == SWEPT:
                    firing = _update_all(layer, state, traces)
                else:
                    count = _list_awake(layer, state.marks, state.awake)
                    if layer.kind in (SUMMING, LEAKY):
                        firing = _update_sleepers(layer, state, count, now)
                    else:
                        firing = _update_integers(layer, state, count, traces)
                begin, key = head, layer.key + (step << shift)
                head = _emit(layer, state, wiring.lookup, firing, head, chunk.keys, key)
                if layer.graded:
                    for spike in range(begin, head):
                        place = (state.log[spike] >> 32) * layer.row + (
                            state.log[spike] & 0xFFFFFFFF
                        )
                        state.values[spike] = traces[layer.trace + place]
            starts[slot, number + 1] = tail + head
        counters[NOW] += 1
        step += 1
    counters[HEAD] = tail + head
    return step
