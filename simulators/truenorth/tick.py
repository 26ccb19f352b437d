"""The chip's tick, as one kernel.

Cores are padded to 256 slots, and a word is 64 slots. Integration, the leak and the usual floor
work on whole words. Only a neuron that fires, resets or draws random numbers is handled alone.
A word sleeps while a tick without input would not change it, and a core while all its words do.
"""

from typing import NamedTuple

import numpy as np

from neuro_hw.jit import inline, kernel
from neuro_hw.simulators.truenorth.lanes import (
    LANES,
    add,
    atomic_or,
    below,
    clip,
    differ,
    fill,
    load,
    lowest_bit,
    store,
    subtract,
    where,
)
from neuro_hw.targets.truenorth.image import (
    AXONS,
    MAX_DELAY,
    MAX_POTENTIAL,
    MIN_POTENTIAL,
    TYPES,
    WORDS,
    Reset,
)

RING = MAX_DELAY + 1  # ticks of spikes in flight; an address is axon slot * RING + delay
BATCH = 64  # neighbouring cores that one worker takes
NORMAL, LINEAR = int(Reset.NORMAL), int(Reset.LINEAR)
LEAK_DRAW, THRESHOLD_DRAW = AXONS, AXONS + 1  # after one random stream for each axon

TALLY = np.dtype([("spikes", np.uint32), ("watch", np.int32)])  # watch is -1 unless it is logged


class Tables(NamedTuple):
    """An image, laid out for the kernel. No run changes it."""

    crossbar: np.ndarray  # (axon slots, WORDS)
    axon_types: np.ndarray
    weights: np.ndarray  # (words, TYPES, LANES), 0 where stochastic
    leak: np.ndarray  # by slot, 0 where the neuron is stochastic
    threshold: np.ndarray
    floor: np.ndarray
    clamped: np.ndarray  # by word, the neurons that stay at the floor when they pass it
    reversed: np.ndarray  # by word, those with leak reversal
    stochastic: np.ndarray  # by word, those with any stochastic mode
    first_neuron: np.ndarray  # by core
    neurons: np.ndarray
    address: np.ndarray  # by neuron, negative if its spikes go to no axon
    pin_start: np.ndarray
    pin_address: np.ndarray


class State(NamedTuple):
    potential: np.ndarray  # by slot
    peak: np.ndarray  # by slot, the potential before thresholds act; empty unless it is traced
    pending: np.ndarray  # (RING, cores, WORDS): a bit for each axon, so that spikes merge
    due: np.ndarray  # (RING, cores): whether the core has anything to do
    awake: np.ndarray  # by word
    axon_spikes: np.ndarray  # by slot
    tally: np.ndarray  # of TALLY, by neuron


@inline
def _draw(key: int, stream: int) -> int:
    """32 random bits, by SplitMix64's mixer. Without a state, threads cannot change the result."""
    bits = np.uint64(key + stream) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits >> np.uint64(32))  # type: ignore[return-value]


@kernel
def _chance(weight: int, key: int, stream: int) -> int:
    return (weight > 0) - (weight < 0) if abs(weight) >= _draw(key, stream) & 255 else 0


@kernel
def _leaked(potential: object, leak: object, reverses: int) -> object:
    result = add(potential, leak)
    if reverses:
        zero = fill(0)
        result = where(reverses & ~differ(potential, zero), zero, result)
        result = where(reverses & below(potential, zero), subtract(potential, leak), result)
    return clip(result, fill(MIN_POTENTIAL), fill(MAX_POTENTIAL))


@kernel
def run_ticks(
    tables: Tables,
    state: State,
    start: int,
    stop: int,
    input_ticks: np.ndarray,
    input_pins: np.ndarray,
    seed: int,
    worker: int,
    workers: int,
    log: np.ndarray,
    margin: int,
) -> tuple[int, int, int]:
    """Run this worker's cores until `stop`, or until `log` has under `margin` places left.

    Returns the tick reached, the entries logged (tick << 32 | watch) and the words updated.
    Several workers must run one tick at a time.
    """
    crossbar, axon_types, weights, leak, threshold, floor, clamped = tables[:7]
    reverses, stochastic, first_neuron, neurons, address, pin_start, pin_address = tables[7:]
    potential, peak, pending, due, awake, axon_spikes, tally = state
    cores = len(first_neuron)
    active = np.empty(AXONS, np.int64)
    fired = np.empty(BATCH * WORDS * LANES, np.int64)
    tick, logged, updated, cursor = start, 0, 0, 0

    while tick < stop and logged + margin <= len(log):
        now = tick & MAX_DELAY
        while cursor < len(input_ticks) and input_ticks[cursor] == tick:
            pin = input_pins[cursor]
            for wire in range(pin_start[pin], pin_start[pin + 1]):
                if pin_address[wire] // (RING * AXONS * BATCH) % workers == worker:
                    _send(pending, due, tick, pin_address[wire])
            cursor += 1

        for batch in range(worker * BATCH, cores, workers * BATCH):
            spikes = 0
            for core in range(batch, min(batch + BATCH, cores)):
                if not due[now, core]:
                    continue
                due[now, core] = False
                count = 0
                for part in range(WORDS):
                    bits = pending[now, core, part]
                    pending[now, core, part] = 0
                    while bits:
                        axon = core * AXONS + part * LANES + lowest_bit(bits)
                        bits &= bits - 1
                        active[count] = axon
                        axon_spikes[axon] += 1
                        count += 1

                for part in range(WORDS):
                    word = core * WORDS + part
                    touched = 0
                    for each in range(count):
                        touched |= crossbar[active[each], part]
                    if not touched and not awake[word]:
                        continue
                    updated += 1
                    slot = word * LANES
                    level = load(potential, slot)
                    for each in range(count):
                        axon = active[each]
                        weight = load(weights, (word * TYPES + axon_types[axon]) * LANES)
                        level = where(crossbar[axon, part], add(level, weight), level)
                    leaks, high, low = load(leak, slot), load(threshold, slot), load(floor, slot)
                    level = _leaked(level, leaks, reverses[word])
                    if len(peak):
                        store(peak, slot, level)
                    under = below(level, low)
                    alone = ~below(level, high) | under & ~clamped[word] | stochastic[word]
                    level = where(under & clamped[word], low, level)
                    store(potential, slot, level)

                    while alone:
                        lane = lowest_bit(alone)
                        alone &= alone - 1
                        number = first_neuron[core] + part * LANES + lane
                        neuron = neurons[number]
                        value, noise = np.int64(potential[slot + lane]), 0
                        if stochastic[word] >> lane & 1:
                            key = seed + (tick << 34) + (number << 9)
                            for each in range(count):
                                axon = active[each]
                                kind = axon_types[axon]
                                joined = crossbar[axon, part] >> lane & 1
                                if joined and neuron["stochastic_weights"][kind]:
                                    value += _chance(neuron["weights"][kind], key, axon % AXONS)
                            value, noise = _drift(neuron, value, key)
                        potential[slot + lane], fires = _compare(neuron, value, noise)
                        fired[spikes] = number
                        spikes += fires
                        level = where(1 << lane, fill(potential[slot + lane]), level)

                    ahead = _leaked(level, leaks, reverses[word])
                    under = below(ahead, low)
                    moves = differ(where(under & clamped[word], low, ahead), level)
                    moves |= ~below(ahead, high) | under & ~clamped[word] | stochastic[word]
                    awake[word] = moves != 0
                    if moves:
                        due[(tick + 1) & MAX_DELAY, core] = True

            # Apart from the loop above, so that the cache misses of many spikes overlap.
            for each in range(spikes):
                number = fired[each]
                tally[number]["spikes"] += 1
                if tally[number]["watch"] >= 0:
                    log[logged] = tick << 32 | tally[number]["watch"]
                    logged += 1
                if address[number] >= 0:
                    _send(pending, due, tick, address[number])
        tick += 1
    return tick, logged, updated


@inline
def _send(pending: np.ndarray, due: np.ndarray, tick: int, address: int) -> None:
    when, axon = (tick + address) & MAX_DELAY, address // RING
    atomic_or(pending, when * due.shape[1] * WORDS + axon // LANES, 1 << (axon & LANES - 1))
    due[when, axon // AXONS] = True


@kernel
def _drift(neuron: np.void, value: int, key: int) -> tuple[int, int]:
    """A stochastic neuron's potential after its leak, and this tick's rise of its thresholds."""
    leak = np.int64(neuron["leak"])
    if neuron["stochastic_leak"]:
        leak = _chance(leak, key, LEAK_DRAW)  # type: ignore[assignment,arg-type]
    if neuron["leak_reversal"]:
        leak *= (value > 0) - (value < 0)
    noise = _draw(key, THRESHOLD_DRAW) & neuron["threshold_mask"]
    return min(max(value + leak, MIN_POTENTIAL), MAX_POTENTIAL), noise  # type: ignore[return-value]


@kernel
def _compare(neuron: np.void, value: int, noise: int) -> tuple[int, bool]:
    """The potential after the thresholds have acted, and whether the neuron fires."""
    high, low = neuron["threshold"] + noise, -neuron["negative_threshold"]
    mode = neuron["reset"]
    if value >= high:
        return neuron["reset_value"] if mode == NORMAL else value - high * (mode == LINEAR), True
    if neuron["saturate"]:
        return max(value, low), False
    if value < low - noise:
        value = (
            -neuron["reset_value"] if mode == NORMAL else value - (low - noise) * (mode == LINEAR)
        )
    return value, False
