"""Runs an image, tick by tick, and counts what its cores do."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from neuro_hw import limits, progress
from neuro_hw.cost.usage import Usage
from neuro_hw.errors import InputError
from neuro_hw.signals import Spikes
from neuro_hw.simulators.truenorth.lanes import LANES
from neuro_hw.simulators.truenorth.tick import BATCH, RING, TALLY, State, Tables, run_ticks
from neuro_hw.targets.truenorth.image import (
    AXONS,
    MAX_POTENTIAL,
    MIN_POTENTIAL,
    NEURONS,
    TYPES,
    UNROUTED,
    WORDS,
    Image,
    Reset,
    pack_bits,
    ranks,
    starts,
)
from neuro_hw.targets.truenorth.validate import validate

WORDS_PER_THREAD = 3000  # with fewer to update in a tick, handing over costs more than it saves
STRETCH = 32  # ticks between choices of the number of threads
LOG_SIZE = 2**16


class Emulator:
    """A validated image, from which any number of runs can start.

    `layer` gives each neuron an index into `layers`, by which the counts are kept apart.
    """

    def __init__(
        self, image: Image, layers: Sequence[str] = ("cores",), layer: np.ndarray | None = None
    ) -> None:
        validate(image)
        cores = image.cores
        self.image, self.layers = image, tuple(layers)
        self._layer = np.zeros(len(cores.neurons), np.int32) if layer is None else layer
        self.slots = cores.neuron_core * NEURONS + ranks(cores.neuron_counts)
        widths = [pins.width for pins in image.inputs.values()]
        self.first_pin = dict(zip(image.inputs, starts(widths).tolist(), strict=True))
        self.tables = self._lay_out(sum(widths))
        self.initial_potential = self._by_slot(cores.neurons["potential"], np.int32)

    def start(
        self, watch: np.ndarray, seed: int = 0, threads: int | None = None, peaks: bool = False
    ) -> Run:
        """A run from rest that logs the spikes of the distinct neurons in `watch`."""
        return Run(self, watch, seed, threads or _usable_cpus(), peaks)

    def _by_slot(self, values: np.ndarray, dtype: type, spare: int = 0) -> np.ndarray:
        padded = _aligned(len(self.image.cores) * NEURONS, dtype)
        padded[:] = spare
        padded[self.slots] = values
        return padded

    def _by_word(self, flags: np.ndarray) -> np.ndarray:
        return pack_bits(self._by_slot(flags, np.bool_).reshape(-1, NEURONS)).view(np.int64).ravel()

    def _lay_out(self, pins: int) -> Tables:
        cores, neurons = self.image.cores, self.image.cores.neurons
        count = len(cores)
        axon_slots = cores.axon_core * AXONS + ranks(cores.axon_counts)
        crossbar = _aligned(count * AXONS * WORDS, np.int64).reshape(-1, WORDS)
        crossbar[axon_slots] = cores.crossbar.view(np.int64)
        axon_types = np.zeros(count * AXONS, np.uint8)
        axon_types[axon_slots] = cores.axon_types

        stochastic = neurons["stochastic_leak"] | (neurons["threshold_mask"] != 0)
        weights = _aligned(count * NEURONS * TYPES, np.int16).reshape(-1, TYPES, LANES)
        for kind in range(TYPES):
            by_chance = neurons["stochastic_weights"][:, kind] != 0
            stochastic |= by_chance
            fixed = np.where(by_chance, 0, neurons["weights"][:, kind])
            weights[:, kind] = self._by_slot(fixed, np.int16).reshape(-1, LANES)
        depth = neurons["negative_threshold"]
        resets_to_floor = (neurons["reset"] == Reset.NORMAL) & (neurons["reset_value"] == depth)

        routed = cores.target != UNROUTED
        address = np.full(len(neurons), -1, np.int32)
        address[routed] = axon_slots[cores.target[routed]] * RING + cores.delay[routed]
        pin, pin_address = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for name, each in self.image.inputs.items():
            pin.append(self.first_pin[name] + each.pin)
            pin_address.append(axon_slots[each.place] * RING + each.delay)
        wires = np.concatenate(pin)
        return Tables(
            crossbar,
            axon_types,
            weights,
            leak=self._by_slot(np.where(stochastic, 0, neurons["leak"]), np.int16),
            threshold=self._by_slot(neurons["threshold"], np.int32, MAX_POTENTIAL),
            floor=self._by_slot(-depth, np.int32, MIN_POTENTIAL),
            clamped=self._by_word((neurons["saturate"] | resets_to_floor) & ~stochastic),
            reversed=self._by_word(neurons["leak_reversal"]),
            stochastic=self._by_word(stochastic),
            first_neuron=starts(cores.neuron_counts),
            neurons=np.ascontiguousarray(neurons),
            address=address,
            pin_start=starts(np.bincount(wires, minlength=pins + 1)),
            pin_address=np.concatenate(pin_address)[np.argsort(wires, kind="stable")],
        )

    @cached_property
    def ledger(self) -> _Ledger:
        return _Ledger(self, self._layer)


class _Ledger:
    """Turns the spikes of each axon and neuron into counts for each layer's share of a core."""

    def __init__(self, emulator: Emulator, layer: np.ndarray) -> None:
        image, self._layers = emulator.image, emulator.layers
        self._tiles, self._routes = image.positions, np.abs(image.routes())
        self._sends = image.cores.target != UNROUTED
        for pins in image.outputs.values():
            self._sends[pins.place] = True
        keys = image.cores.neuron_core.astype(np.int64) * len(self._layers) + layer
        shares = np.unique(keys[np.diff(keys, prepend=-1) != 0])
        self._share = np.searchsorted(shares, keys)
        self._core, self._layer = np.divmod(shares, len(self._layers))
        members = np.zeros((len(shares), NEURONS), bool)
        members[self._share, emulator.slots % NEURONS] = True
        self._neurons = members.sum(axis=1)
        rows = emulator.tables.crossbar.view(np.uint64).reshape(-1, AXONS, WORDS)
        self._synapses = np.zeros((len(shares), AXONS), np.uint16)
        for part, mask in enumerate(pack_bits(members).T):
            self._synapses += np.bitwise_count(rows[self._core, :, part] & mask[:, None])

    def usage(self, ticks: int, state: State) -> Usage:
        arrivals = state.axon_spikes.reshape(-1, AXONS)[self._core]
        fired = np.flatnonzero(state.tally["spikes"])
        spikes = state.tally["spikes"][fired].astype(np.int64)

        def total(each_spike: np.ndarray | int) -> np.ndarray:
            sums = np.bincount(self._share[fired], spikes * each_spike, len(self._core))
            return sums.astype(np.int64)

        return Usage(
            steps=ticks,
            layers=self._layers,
            tiles=self._tiles,
            core=self._core,
            layer=self._layer,
            neurons=self._neurons,
            synaptic_events=np.einsum("ij,ij->i", arrivals, self._synapses, dtype=np.int64),
            spikes=total(1),
            messages=total(self._sends[fired]),
            hops_x=total(self._routes[fired, 0]),
            hops_y=total(self._routes[fired, 1]),
        )


class Run:
    """The chip's state during one run. The same seed gives the same spikes on any threads."""

    def __init__(
        self, emulator: Emulator, watch: np.ndarray, seed: int, threads: int, peaks: bool
    ) -> None:
        count, slots = len(emulator.image.cores), len(emulator.initial_potential)
        self.ticks = 0
        self._emulator, self._watched = emulator, len(watch)
        self._seed = int(np.random.default_rng(seed).integers(2**62))
        self._state = state = State(
            potential=_aligned(slots, np.int32),
            peak=np.zeros(slots if peaks else 0, np.int32),
            pending=_aligned(RING * count * WORDS, np.int64).reshape(RING, count, WORDS),
            due=np.zeros((RING, count), bool),
            awake=np.ones(count * WORDS, bool),
            axon_spikes=np.zeros(slots, np.uint32),
            tally=np.zeros(len(emulator.slots), TALLY),
        )
        state.potential[:] = emulator.initial_potential
        state.due[0] = True
        state.tally["watch"] = -1
        state.tally["watch"][watch] = np.arange(len(watch))
        self._most_workers = max(1, min(threads, count // BATCH))
        self._workers = 1
        self._logs = [np.empty(len(watch) + LOG_SIZE, np.int64) for _ in range(self._most_workers)]
        self._pool = ThreadPoolExecutor(self._most_workers)  # it starts threads only once used

    def advance(self, inputs: Mapping[str, Spikes], ticks: int) -> tuple[np.ndarray, np.ndarray]:
        """Run on. Returns the logged spikes: their ticks from now, and their places in `watch`."""
        start, stop = self.ticks, self.ticks + ticks
        when, pins = self._merged(inputs)
        logged = [np.zeros(0, np.int64)]
        while self.ticks < stop:
            first, words = self.ticks, 0
            # A chip too small ever to need threads has no choice to come back for.
            end = min(stop, first + STRETCH * (1 if self._most_workers > 1 else 1000))
            while self.ticks < end:
                goal = end if self._workers == 1 else self.ticks + 1
                low, high = np.searchsorted(when, (self.ticks, goal))
                words += self._run_to(goal, when[low:high], pins[low:high], logged)
            wanted = words // ((end - first) * WORDS_PER_THREAD)
            self._workers = max(1, min(wanted, self._most_workers))
        entries = np.concatenate(logged)
        return (entries >> 32) - start, entries & (2**32 - 1)

    def _run_to(
        self, goal: int, when: np.ndarray, pins: np.ndarray, logged: list[np.ndarray]
    ) -> int:
        shared = self._emulator.tables, self._state, self.ticks, goal, when, pins, self._seed

        if len(self._state.peak):  # a sleeping word would keep its old peak
            self._state.awake[:] = self._state.due[self.ticks % RING] = True

        def work(worker: int) -> tuple[int, int, int]:
            return run_ticks(*shared, worker, self._workers, self._logs[worker], self._watched)

        others = [self._pool.submit(work, worker) for worker in range(1, self._workers)]
        results = [work(0), *(each.result() for each in others)]
        self.ticks = results[0][0]
        for log, (_, entries, _) in zip(self._logs, results, strict=False):
            logged.append(log[:entries].copy())
        return sum(words for _, _, words in results)

    def _merged(self, inputs: Mapping[str, Spikes]) -> tuple[np.ndarray, np.ndarray]:
        connectors = self._emulator.image.inputs
        when, pins = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for name, spikes in inputs.items():
            if name not in connectors or spikes.size != connectors[name].width:
                known = ", ".join(f"{key!r} of {each.width}" for key, each in connectors.items())
                raise InputError(
                    f"The image has no input {name!r} of {spikes.size} pins. It has: {known}."
                )
            when.append(spikes.step + self.ticks)
            pins.append(spikes.index + self._emulator.first_pin[name])
        order = np.argsort(np.concatenate(when), kind="stable")
        return np.concatenate(when)[order], np.concatenate(pins)[order]

    def potentials(self, neurons: np.ndarray) -> np.ndarray:
        return self._state.potential[self._emulator.slots[neurons]]

    def peaks(self, neurons: np.ndarray) -> np.ndarray:
        """The potentials of the last tick before the thresholds acted, if the run keeps them."""
        return self._state.peak[self._emulator.slots[neurons]]

    def spike_counts(self, neurons: np.ndarray) -> np.ndarray:
        return self._state.tally["spikes"][neurons].astype(np.int64)

    def usage(self) -> Usage:
        return self._emulator.ledger.usage(self.ticks, self._state)

    def close(self) -> None:
        self._pool.shutdown()


def emulate(
    image: Image,
    ticks: int,
    inputs: Mapping[str, Spikes | np.ndarray] | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> tuple[dict[str, Spikes], Usage]:
    """Run an image from rest. Returns the spikes of each output connector, and the counts.

    An input is Spikes, or an array of zeros and ones with a row for each tick.
    """
    limits.check_steps(ticks)
    given = {
        name: each if isinstance(each, Spikes) else Spikes.from_dense(np.asarray(each))
        for name, each in (inputs or {}).items()
    }
    places = [pins.place for pins in image.outputs.values()]
    run = Emulator(image).start(np.concatenate([np.zeros(0, np.int64), *places]), seed, threads)
    progress.report("Running the cores")
    try:
        tick, wire = run.advance(given, ticks)
    finally:
        run.close()
    outputs = {}
    for (name, pins), first in zip(image.outputs.items(), starts([*map(len, places)]), strict=True):
        own = (wire >= first) & (wire < first + len(pins.place))
        outputs[name] = Spikes.of((pins.width,), ticks, tick[own], pins.pin[wire[own] - first])
    return outputs, run.usage()


def _aligned(count: int, dtype: type) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    raw = np.zeros(count * np.dtype(dtype).itemsize + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + len(raw) - 64].view(dtype)


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
