"""A chip full of randomly wired cores: the load under which TrueNorth's power was measured."""

from dataclasses import replace

import numpy as np

from neuro_hw.errors import InputError
from neuro_hw.targets.truenorth.image import (
    AXONS,
    CHIP_SIDE,
    MAX_DELAY,
    MAX_WEIGHT,
    NEURONS,
    TYPES,
    WORDS,
    Cores,
    Image,
    Reset,
    blank_neurons,
)

TICKS_PER_SECOND = 1000
MAX_RATE = 500


def random_chip(rate: float = 20.0, side: int = CHIP_SIDE, seed: int = 0) -> Image:
    """`side`² full cores whose neurons fire at `rate` Hz and have 128 synapses, both on average.

    Each neuron has its own settings, and sends to an axon of its own anywhere on the chip.
    A leak drives it, and synapses of both signs, which cancel on average, jostle its timing.
    """
    if not 1 <= rate <= MAX_RATE:
        raise InputError(f"The rate is {rate} Hz. Choose one from 1 to {MAX_RATE}.")
    random = np.random.default_rng(seed)
    cores, count = side * side, side * side * NEURONS
    leak = random.integers(MAX_WEIGHT // 2, MAX_WEIGHT + 1, count)
    threshold = np.round(leak * TICKS_PER_SECOND / rate).astype(np.int64)
    neurons = blank_neurons(
        count,
        weights=random.integers(1, 9, (count, 2), np.int16).repeat(2, axis=1) * (1, -1, 1, -1),
        leak=leak,
        threshold=threshold,
        reset=Reset.LINEAR,
        potential=random.integers(threshold),
    )
    crossbar = random.integers(2**64, size=(cores * AXONS, WORDS), dtype=np.uint64)
    types = np.arange(cores * AXONS) % TYPES
    wired = replace(
        Cores.unrouted([AXONS] * cores, [NEURONS] * cores, types, crossbar, neurons),
        target=random.permutation(count).astype(np.int32),
        delay=random.integers(1, MAX_DELAY + 1, count, np.int32),
    )
    return Image(wired, np.stack(np.divmod(np.arange(cores), side), axis=1), {}, {})
