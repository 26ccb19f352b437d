"""A whole TrueNorth chip on our emulator, beside SANA-FE on a corner of one.

SANA-FE keeps an object for each synapse and cannot hold a chip's 134 million, so it runs fewer
cores of the same kind, and the two are compared in synaptic events a second.
"""

import argparse
import resource
import sys
import time
from importlib.resources import files

import numpy as np
import sanafe

from neuro_hw.simulators.truenorth.emulator import Emulator
from neuro_hw.targets.truenorth.image import NEURONS, Image, unpack_bits
from neuro_hw.targets.truenorth.synthetic import random_chip
from neuro_hw.threads import cpu_count

WARM_UP = 64  # ticks in which the delays fill and the emulator chooses its threads


def time_ours(emulator: Emulator, ticks: int, threads: int) -> tuple[float, int]:
    """The seconds that `ticks` take, and their synaptic events."""
    run = emulator.start(np.zeros(0, np.int64), threads=threads)
    run.advance({}, WARM_UP)
    before, start = run.usage().counts.synaptic_events, time.perf_counter()
    run.advance({}, ticks)
    seconds = time.perf_counter() - start
    run.close()
    return seconds, run.usage().counts.synaptic_events - before


def load_sanafe(image: Image) -> sanafe.SpikingChip:
    """The same crossbars, weights, drives and thresholds, with every delay one tick."""
    cores = image.cores
    architecture = sanafe.load_arch(files("sanafe.examples") / "truenorth.yaml")
    network = sanafe.Network()
    group = network.create_neuron_group(
        "cores", len(cores.neurons), {"reset_mode": "soft", "force_update": True}
    )
    homes = [tile.cores[0] for tile in architecture.tiles]
    for neuron, own in zip(group, cores.neurons, strict=True):
        attributes = {"threshold": float(own["threshold"]), "bias": float(own["leak"])}
        neuron.set_attributes(model_attributes=attributes)
    source, column = np.nonzero(unpack_bits(cores.crossbar[cores.target]))
    axon = cores.target[source]
    target = cores.axon_core[axon] * NEURONS + column
    weights = cores.neurons["weights"][target, cores.axon_types[axon]].astype(float)
    pairs = list(zip(source.tolist(), target.tolist(), strict=True))
    group.connect_neurons_sparse(group, {"weight": weights.tolist()}, pairs)
    for neuron, core in zip(group, cores.neuron_core, strict=True):
        neuron.map_to_core(homes[core])
    chip = sanafe.SpikingChip(architecture)
    chip.load(network)
    return chip


def time_sanafe(chip: sanafe.SpikingChip, ticks: int, threads: int) -> tuple[float, int]:
    start = time.perf_counter()
    result = chip.sim(ticks, timing_model="simple", processing_threads=threads)
    return time.perf_counter() - start, result["spikes"]  # its name for synaptic events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=20.0, help="of each neuron, in Hz")
    parser.add_argument("--ticks", type=int, default=1000)
    parser.add_argument("--peer-side", type=int, default=8, help="SANA-FE runs this² cores")
    parser.add_argument("--peer-ticks", type=int, default=100)
    arguments = parser.parse_args()
    thread_counts = sorted({1, cpu_count()})
    lines = [
        "| Simulator | Cores | Threads | Events a core and tick | ms a tick | Million events/s |",
        "|---|--:|--:|--:|--:|--:|",
    ]

    def row(name: str, cores: int, threads: int, ticks: int, timed: tuple[float, int]) -> float:
        seconds, events = timed
        lines.append(
            f"| {name} | {cores:,} | {threads} | {events / ticks / cores:.0f} "
            f"| {seconds / ticks * 1e3:.2f} | {events / seconds / 1e6:,.1f} |"
        )
        return events / seconds

    emulator, ticks = Emulator(random_chip(arguments.rate)), arguments.ticks
    cores = len(emulator.image.cores)
    ours = max(
        row("neuro-hw", cores, threads, ticks, time_ours(emulator, ticks, threads))
        for threads in thread_counts
    )
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    side, ticks = arguments.peer_side, arguments.peer_ticks
    chip = load_sanafe(random_chip(arguments.rate, side))
    time_sanafe(chip, WARM_UP, 1)
    theirs = max(
        row("SANA-FE", side * side, threads, ticks, time_sanafe(chip, ticks, threads))
        for threads in thread_counts
    )
    print("", *lines, sep="\n")
    print(f"\n{ours / theirs:,.0f}× SANA-FE's rate, in a process of {peak / 1e6:,.0f} MB at most.")


if __name__ == "__main__":
    main()
