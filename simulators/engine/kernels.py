"""The step loop. It is compiled once, for all networks. tables.py explains the data."""

from typing import Any

import numpy as np

from neuro_hw.jit import bare, kernel
from neuro_hw.simulators.engine.lanes import (
    LANES,
    MARKS_AT_ONCE,
    clear_marks,
    load,
    magnitude,
    spread,
    store,
    take_marks,
    truncate,
    where,
)
from neuro_hw.simulators.engine.tables import (
    BATCH,
    BIAS,
    DECAY_TABLE,
    DRIFT,
    FULL,
    GAIN,
    HEAD,
    INPUT,
    KICK,
    LEAKY,
    LOOK_AHEAD,
    NOW,
    RETENTION,
    SINGLE,
    SWEPT,
    SYNAPSE,
    TAIL,
    THRESHOLD,
    TILED,
    Chunk,
    State,
    Wiring,
)
from neuro_hw.simulators.vectors import lowest_bit, prefetch
from neuro_hw.targets.loihi.image import STATE_MAX

at: Any = np.uint64  # an unsigned index spares the test for a negative one
small: Any = np.uint32  # and a narrow division is quicker
whole: Any = np.int64
flag: Any = np.bool_  # unlike a literal, it does not make Numba compile a helper twice


@bare
def _look_up(link: Any, lookup: np.ndarray, log: np.ndarray, found: np.ndarray) -> None:
    """Done for many spikes ahead of their delivery, so that the cache misses overlap."""
    rows, places, patterns = link.rows, link.places, link.patterns
    for spike in range(len(log)):
        row = rows + 2 * (log[at(spike)] >> 32)
        place = places + 2 * (log[at(spike)] & 0xFFFFFFFF)
        pattern = patterns + lookup[at(row)] + lookup[at(place)]
        found[at(3 * spike)] = lookup[at(pattern)]
        found[at(3 * spike + 1)] = lookup[at(pattern + 1)]
        found[at(3 * spike + 2)] = whole(lookup[at(row + 1)]) + lookup[at(place + 1)]


@bare
def _deliver(
    link: Any,
    target: Any,
    state: State,
    lookup: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
) -> None:
    """Add a batch of patterns to the target's drive, and wake the tiles that they touch."""
    found, drive, marks = state.found, state.drive, state.marks
    low, size, count = target.first * LANES, target.tiles * LANES, len(values)
    offsets, first, form = link.offsets, link.weights, link.form
    graded = state.layers[link.source].graded
    if form == FULL:
        # Four sources at a time share each load and store of the drive.
        for spike in range(0, count, 4):
            a, scale_a = _row(found, values, graded, spike, first)
            b, scale_b = _row(found, values, graded, spike + 1, first)
            c, scale_c = _row(found, values, graded, spike + 2, first)
            d, scale_d = _row(found, values, graded, spike + 3, first)
            for place in range(0, size, LANES):
                added = scale_a * load(weights, a + place) + scale_b * load(weights, b + place)
                added = added + (
                    scale_c * load(weights, c + place) + scale_d * load(weights, d + place)
                )
                store(drive, low + place, load(drive, low + place) + added)
                marks[at((low + place) >> 3)] = 1
        return
    if form == SINGLE:
        for spike in range(count):
            prefetch(lookup, offsets + found[at(3 * spike)])
            prefetch(weights, first + found[at(3 * spike)])
    for spike in range(count):
        begin, end, origin = (
            found[at(3 * spike)],
            found[at(3 * spike + 1)],
            found[at(3 * spike + 2)],
        )
        # Offsets rise, so the kernel rows above and below the image are at the two ends.
        while begin < end and origin + lookup[at(offsets + begin)] < 0:
            begin += 1
        while begin < end and origin + lookup[at(offsets + end - 1)] >= size:
            end -= 1
        origin += low
        value = values[at(spike)] if graded else 1.0
        if form == TILED:
            scale = spread(value)
            for entry in range(begin, end):
                goal = origin + lookup[at(offsets + entry)]
                store(drive, goal, load(drive, goal) + scale * load(weights, first + entry * LANES))
                marks[at(goal >> 3)] = 1
        else:
            for entry in range(begin, end):
                goal = origin + lookup[at(offsets + entry)]
                drive[at(goal)] += value * weights[at(first + entry)]
                marks[at(goal >> 3)] = 1


@bare
def _row(found: np.ndarray, values: np.ndarray, graded: int, spike: int, first: int) -> Any:
    """Where a spike's weights start, and its value. Past the batch's end it adds nothing."""
    if spike >= len(values):
        return first + found[0] * LANES, spread(0.0)
    return first + found[at(3 * spike)] * LANES, spread(values[at(spike)] if graded else 1.0)


@bare
def _list_awake(layer: Any, state: State) -> int:
    """List the tiles to update, and put them to sleep. Listing lets their cache misses overlap."""
    awake, drive, plain, count = state.awake, state.drive, layer.plain, 0
    threshold = load(state.coefficients, layer.coefficient[THRESHOLD])
    for block in range(layer.first, layer.first + layer.tiles, MARKS_AT_ONCE):
        mask = take_marks(state.marks, block)
        if mask:
            clear_marks(state.marks, block)
            if plain:
                touched, mask = mask, 0
                while touched:
                    bit = lowest_bit(touched)
                    mask |= whole((load(drive, (block + bit) * LANES) > threshold) != 0) << bit
                    touched &= touched - 1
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
def _in_range(layer: Any, u: Any, rest: Any) -> Any:
    """Loihi's u and v = rest + u, where u wraps and v clips."""
    top, bottom, span = spread(STATE_MAX), spread(-STATE_MAX), spread(2 * STATE_MAX + 2)
    v = rest + u
    if (magnitude(u) > top) | (magnitude(v) > top):
        above, below = u > spread(STATE_MAX + 1), bottom > u
        u = where(above, u - span, where(below, u + span, u))
        v = rest + u
        layer.overflows += (above | below | (bottom > v)) != 0
        v = where(v > top, top, where(bottom > v, bottom, v))
    return u, v


@bare
def _decay(table: np.ndarray, powers: int, steps: int) -> float:
    decay = table[at(powers + steps % DECAY_TABLE)]
    while steps >= DECAY_TABLE and decay:
        decay *= table[at(powers + DECAY_TABLE)]
        steps -= DECAY_TABLE
    return decay


@bare
def _update_sleepers(layer: Any, state: State, count: int, now: int, integer: bool) -> int:
    """SUMMING and LEAKY layers. Like all updates, returns how many tiles fired."""
    table, drive, carry, stamps = state.coefficients, state.drive, state.carry, state.stamps
    keep, varied, powers, zero = spread(layer.keep), layer.varied, layer.powers, spread(0.0)
    leaky = layer.kind == LEAKY
    apart = leaky or integer  # the voltage is not kept in the drive
    _, gain, retention, _, threshold, kick = _coefficients(layer, table, layer.first)
    firing = 0
    for entry in range(count):
        tile, coming = whole(state.awake[at(entry)]), whole(state.awake[at(entry + LOOK_AHEAD)])
        place = tile * LANES
        if varied:
            _, gain, retention, _, threshold, kick = _coefficients(layer, table, tile)
        v, rest = load(drive, place), zero
        if apart:
            prefetch(carry, coming * LANES)
            rest = load(carry, place)
        if leaky:
            prefetch(stamps, coming)
            missed, stamps[at(tile)] = now - stamps[at(tile)], now + 1
            decayed = rest * spread(_decay(table, powers, missed))
            if integer and magnitude(decayed) > spread(0.99):
                # Rounding at each step has no closed form. It only ever shrinks a value, though,
                # so what would fall below 1 without it is 0.
                for _ in range(missed):
                    rest = truncate(retention * rest)
            else:
                rest = zero if integer else decayed
        v = _in_range(layer, v, rest)[1] if integer else gain * v + rest
        fired = v > threshold
        kept = retention * v
        kept = (
            where(fired, zero, truncate(kept))
            if integer
            else where(fired, keep * kept + kick, kept)
        )
        store(drive, place, zero if apart else kept)
        if apart:
            store(carry, place, kept)
        if kept > threshold:
            state.marks[at(tile)] = 1
        state.fired[at(firing)] = tile << LANES | fired
        firing += fired != 0
    return firing


@bare
def _update_all(layer: Any, state: State, traces: np.ndarray, integer: bool) -> int:
    table, drive, carry = state.coefficients, state.drive, state.carry
    keep, varied, first, tiles = spread(layer.keep), layer.varied, layer.first, layer.tiles
    bias, bias_stride, zero = layer.coefficient[BIAS], layer.stride[BIAS], spread(0.0)
    traced, graded, trace = layer.trace >= 0, layer.graded, layer.trace - first * LANES
    synapse, gain, retention, drift, threshold, kick = _coefficients(layer, table, first)
    firing = 0
    for tile in range(first, first + tiles):
        place = tile * LANES
        if varied:
            synapse, gain, retention, drift, threshold, kick = _coefficients(layer, table, tile)
        added = load(table, bias + (tile - first) * bias_stride)
        if integer:
            j, v = _in_range(layer, load(drive, place), load(carry, place) + added)
            fired = v > threshold
            store(drive, place, truncate(synapse * j))
            store(carry, place, where(fired, zero, truncate(retention * v)))
        else:
            j = load(drive, place) + added
            v = load(carry, place) + gain * j + drift
            fired = v > threshold
            kept = retention * v
            store(drive, place, synapse * j)
            store(carry, place, where(fired, keep * kept + kick, kept))
        if traced:
            store(traces, trace + place, v)
            store(traces, trace + place + tiles * LANES, j)
            if graded:
                fired = v != zero
        if fired:
            state.fired[at(firing)] = tile << LANES | fired
            firing += 1
    return firing


@bare
def _update(layer: Any, state: State, traces: np.ndarray) -> int:
    """The flags are constants here, so that each arithmetic gets loops of its own."""
    yes, no = flag(True), flag(False)
    if layer.kind == SWEPT:
        if layer.integer:
            return _update_all(layer, state, traces, yes)
        return _update_all(layer, state, traces, no)
    count, now = _list_awake(layer, state), state.counters[NOW]
    if layer.integer:
        return _update_sleepers(layer, state, count, now, yes)
    return _update_sleepers(layer, state, count, now, no)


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
    tail, lookup = state.counters[TAIL], wiring.lookup
    for number in range(layer.first_link, layer.last_link):
        link = wiring.links[number]
        sent = slot - link.delay  # a negative slot wraps round the ring
        high = state.starts[sent, link.source + 1] - tail
        for low in range(state.starts[sent, link.source] - tail, high, BATCH):
            values = state.values[low : min(low + BATCH, high)]
            _look_up(link, lookup, state.log[low : low + len(values)], state.found)
            if link.short:
                _deliver(link, layer, state, lookup, wiring.short_weights, values)
            else:
                _deliver(link, layer, state, lookup, wiring.long_weights, values)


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
                head = _emit(layer, state, wiring.lookup, _update(layer, state, traces), head)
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
