"""Counts and times a run on a chip whose steps take as long as their work, such as Loihi.

A core updates its neurons and sends their spikes while it receives spikes and walks their
synapses. A step lasts for the longer of those two on the busiest core, then for the network, and
then for the barrier. The network adds the farthest message's trip, and holds up a core that sends
faster than its receivers work: each message blocks the sender's link for the time that it takes
to receive, shared among the links of its path.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from neuro_hw.cost.floorplan import BACKLOG_SCALE, HOST, Floorplan, Wiring
from neuro_hw.cost.usage import Usage
from neuro_hw.jit import kernel
from neuro_hw.signals import Signal, Spikes

__all__ = ["Floorplan", "Meter", "Wiring"]

# Loads are gathered for a window of steps at a time, small enough to stay in the CPU's cache.
_WINDOW_CELLS = 2**14
_TIMES = ("update", "spike", "message", "receive", "synapse", "hop_x", "hop_y")
# A core's load is three words, each holding two counts, so that a message costs one addition.
_SENT, _RECEIVED, _BACKLOG = 0, 1, 2
_HALF, _LOW = 32, 2**32 - 1


class Meter:
    """One run's accounts. Its memory does not grow with the steps."""

    def __init__(self, plan: Floorplan) -> None:
        self._plan = plan
        self._steps = 0
        self._tables = plan.tables
        self._fired = {
            name: np.zeros(len(each.home), np.int64) for name, each in plan.routes.items()
        }
        cores = len(plan.tiles)
        self._neurons = np.bincount(plan.core, plan.neurons, cores)
        self._times = np.array([[each[f"{t}_time"] for t in _TIMES] for each in plan.chip.costs])
        self._timing = np.zeros((len(self._times), 4))
        self._window = max(_WINDOW_CELLS // (cores + 1), 1)
        self._load = np.zeros((0, cores + 1, 3), np.int64)
        self._farthest = np.zeros(self._window, np.int64)

    def feed(self, signals: Mapping[str, Signal], steps: int) -> None:
        """The next `steps` of every source, in the chip's time. A value other than 0 is a spike."""
        window = min(self._window, steps)
        if len(self._load) < window:
            self._load = np.zeros((window, *self._load.shape[1:]), np.int64)
        sources = []
        for name, tables in self._tables.items():
            signal = signals[name]
            spikes = signal if isinstance(signal, Spikes) else Spikes.from_dense(signal.values)
            if spikes.count:
                sources.append((spikes.step, spikes.index, *tables, self._fired[name]))
        done = [0] * len(sources)
        for start in range(0, steps, self._window):
            stop = min(start + window, steps)
            for number, source in enumerate(sources):
                done[number] = _gather(
                    *source, done[number], start, stop, self._load, self._farthest
                )
            _settle(
                self._load, self._farthest, stop - start, self._neurons, self._times, self._timing
            )
        self._steps += steps

    def usage(self) -> Usage:
        plan = self._plan
        rows = len(plan.core)
        events = np.zeros(rows, np.int64)
        sent = np.zeros((rows + 1, 4), np.int64)  # the last row is the host's
        for name, routes in plan.routes.items():
            fired = self._fired[name]
            events += fired @ routes.by_row
            each = np.column_stack(
                [np.ones_like(fired), np.diff(routes.by_core.indptr), routes.hops]
            )
            np.add.at(sent, routes.home, each * fired[:, None])
        timing = self._timing.copy()
        for reading, costs in zip(timing, plan.chip.costs, strict=True):
            barrier = np.interp(plan.tiles_used, *zip(*costs["barrier_time"], strict=True))
            reading[2:] += barrier * self._steps, barrier
        spikes, messages, hops_x, hops_y = sent[:HOST].T
        return Usage(
            *(self._steps, plan.layers, plan.tiles, plan.core, plan.layer, plan.neurons),
            *(events, spikes, messages, hops_x, hops_y, timing),
        )


@kernel
def _gather(
    step: np.ndarray,
    index: np.ndarray,
    route_of: np.ndarray,
    routes: np.ndarray,
    messages: np.ndarray,
    fired: np.ndarray,
    spike: int,
    start: int,
    stop: int,
    load: np.ndarray,
    farthest: np.ndarray,
) -> int:
    """Add the spikes before step `stop` to the window's loads, and return the next spike."""
    while spike < len(step) and step[spike] < stop:
        now, route = np.uint64(step[spike] - start), route_of[np.uint64(index[spike])]
        spike += 1
        # Neighbours often fire together and share a route, which is then walked once for all.
        count = 1
        while spike < len(step) and step[spike] == step[spike - 1]:
            if route_of[np.uint64(index[spike])] != route:
                break
            spike += 1
            count += 1
        fired[route] += count
        first, last = routes[route, 0], routes[route, 1]
        sender = routes[route, 2]
        load[now, sender, _SENT] += count * (np.int64(last - first) << _HALF | 1)
        load[now, sender, _BACKLOG] += count * (
            np.int64(routes[route, 5]) << _HALF | routes[route, 4]
        )
        farthest[now] = max(farthest[now], routes[route, 3])
        for message in range(first, last):
            synapses = np.int64(messages[message, 1])
            load[now, messages[message, 0], _RECEIVED] += count * (synapses << _HALF | 1)
    return spike


@kernel
def _settle(
    load: np.ndarray,
    farthest: np.ndarray,
    steps: int,
    neurons: np.ndarray,
    times: np.ndarray,
    timing: np.ndarray,
) -> None:
    """Add the window's step times to `timing`, and clear the window."""
    for now in range(steps):
        hops, hops_y = farthest[now] >> 16, farthest[now] & 0xFFFF
        for reading in range(len(times)):
            update, spike, message = times[reading, 0], times[reading, 1], times[reading, 2]
            receive, synapse = times[reading, 3], times[reading, 4]
            busiest = blocked = 0.0
            for core in range(len(neurons)):
                sent, received = load[now, core, _SENT], load[now, core, _RECEIVED]
                sending = neurons[core] * update + (sent & _LOW) * spike + (sent >> _HALF) * message
                receiving = (received & _LOW) * receive + (received >> _HALF) * synapse
                busiest = max(busiest, sending, receiving)
                backlog = load[now, core, _BACKLOG]
                blocked = max(blocked, (backlog & _LOW) * receive + (backlog >> _HALF) * synapse)
            network = (hops - hops_y) * times[reading, 5] + hops_y * times[reading, 6]
            network += max(blocked / BACKLOG_SCALE - busiest, 0.0)
            timing[reading, 0] += busiest
            timing[reading, 1] += network
            timing[reading, 3] = max(timing[reading, 3], busiest + network)
        farthest[now] = 0
        for core in range(len(neurons) + 1):
            load[now, core, _SENT] = load[now, core, _RECEIVED] = load[now, core, _BACKLOG] = 0
