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
    INTEGER,
    KICK,
    LEAKY,
    NOW,
    RETENTION,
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
def _emit(layer: Any, state: State, lookup: np.ndarray, firing: int, head: int) -> int:
    """Log and count the spikes of the tiles that fired. Returns the log's new end."""
    first, length, width, columns = layer.first, layer.row, layer.width, layer.columns
    counts = layer.neuron
    for entry in range(firing):
        lanes = state.fired[at(entry)] & 0xFF
        start = ((state.fired[at(entry)] >> LANES) - first) * LANES
        row = whole(small(start) // small(length))
        while lanes:
            place = start - row * length + lowest_bit(lanes)
            lanes &= lanes - 1
            column = lookup[at(columns + place)]
            if column >= 0:
                state.log[at(head)] = row << 32 | place
                head += 1
                state.activity[at(counts + column + row * width)] += 1
    return head


@bare
def _record(
    layer: Any, log: np.ndarray, lookup: np.ndarray, buckets: np.ndarray, neurons: np.ndarray
) -> None:
    """Append spikes in the order of their neurons. Within a channel the log has that order."""
    columns, channels, width = layer.columns, layer.channels, layer.width
    end = layer.shelf + layer.recorded
    layer.recorded += len(log)
    if channels >= 0:
        for channel in range(layer.depth):
            buckets[at(channel)] = 0
        for spike in range(len(log)):
            buckets[at(lookup[at(channels + (log[at(spike)] & 0xFFFFFFFF))])] += 1
        for channel in range(layer.depth):
            buckets[at(channel)], end = end, end + buckets[at(channel)]
    for spike in range(len(log)):
        row, place = log[at(spike)] >> 32, log[at(spike)] & 0xFFFFFFFF
        goal = end + spike
        if channels >= 0:
            channel = at(lookup[at(channels + place)])
            goal = buckets[channel]
            buckets[channel] = goal + 1
        neurons[at(goal)] = lookup[at(columns + place)] + row * width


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
def advance(wiring: Wiring, state: State, chunk: Chunk, step: int, stop: int, room: int) -> int:
    """Run from `step` towards `stop`, until the log holds more than `room`. Returns the step."""
    counters, layers, starts = state.counters, state.layers, state.starts
    tail = counters[TAIL]
    head = counters[HEAD] - tail
    slot = counters[NOW] % len(starts)
    while step < stop and head <= room:
        traces = chunk.traces[min(step, len(chunk.traces) - 1)]
        starts[slot, 0] = tail + head
        for number in range(len(layers)):
            layer, begin = layers[number], head
            if layer.kind == INPUT:
                head = _admit(layer, state, chunk, step, head)
            else:
                _receive(layer, wiring, state, slot)
                if layer.kind == SWEPT:
                    firing = _update_all(layer, state, traces)
                else:
                    count = _list_awake(layer, state.marks, state.awake)
                    if layer.kind == INTEGER:
                        firing = _update_integers(layer, state, count, traces)
                    else:
                        firing = _update_sleepers(layer, state, count, counters[NOW])
                head = _emit(layer, state, wiring.lookup, firing, head)
                if layer.graded:
                    for spike in range(begin, head):
                        row, place = state.log[spike] >> 32, state.log[spike] & 0xFFFFFFFF
                        state.values[spike] = traces[layer.trace + row * layer.row + place]
                elif layer.probe >= 0:
                    if begin < head:
                        fresh = state.log[begin:head]
                        _record(layer, fresh, wiring.lookup, state.buckets, chunk.neurons)
                    chunk.ends[layer.probe, step + 1] = chunk.ends[layer.probe, step] + head - begin
            starts[slot, number + 1] = tail + head
        counters[NOW] += 1
        step += 1
        slot = slot + 1 if slot + 1 < len(starts) else 0
    counters[HEAD] = tail + head
    return step
