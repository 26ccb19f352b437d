"""The cost model: energy and latency from a run's counts, its placement and a chip profile."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from neuro_hw.cost.chip import Chip, Coefficients
from neuro_hw.cost.units import counted, si
from neuro_hw.cost.usage import Usage
from neuro_hw.errors import InputError

PARTS = ("static", "synapses", "neuron updates", "spikes", "hops")
RANGED = (
    "energy",
    "static_energy",
    "dynamic_energy",
    "latency",
    "live_power",
    "live_step_energy",
    "live_latency",
)


@dataclass(frozen=True, eq=False)
class Cost:
    """Estimates for one run, in joules, seconds and watts.

    Plain figures are for a chip that has the whole input at hand and runs at its own pace.
    `live_` figures are for a chip that a sensor feeds with one step every dt.
    """

    chip: Chip
    usage: Usage
    steps: int  # of the input
    dt: float
    lag: int
    reading: int = field(default=0, repr=False)  # which of `chip.costs` prices the run

    @property
    def coefficients(self) -> Coefficients:
        return self.chip.costs[self.reading]

    @property
    def cores(self) -> int:
        return self.usage.cores

    @property
    def chips(self) -> int:
        mesh = self.chip.mesh
        return len(np.unique(self.usage.tiles // (mesh.width, mesh.height), axis=0))

    @property
    def time_by_part(self) -> dict[str, float]:
        if "tick_time" in self.coefficients.figures:
            return {"ticks": self.usage.steps * self.coefficients["tick_time"]}
        seconds = self.usage.timing[self.reading].tolist()
        return dict(zip(("busiest core", "network", "barrier"), seconds, strict=False))

    @property
    def latency(self) -> float:
        """From the first step of input to the last step of output."""
        return sum(self.time_by_part.values())

    @property
    def step_time(self) -> float:
        """The mean over the run."""
        return self.latency / max(self.usage.steps, 1)

    @property
    def slowest_step(self) -> float:
        if "tick_time" in self.coefficients.figures:
            return self.coefficients["tick_time"]
        return float(self.usage.timing[self.reading, 3])

    @property
    def lag_time(self) -> float:
        return self.lag * self.step_time

    def time_to(self, step: int, live: bool = False) -> float:
        """From the start until the output of a step of the network is out, at the mean pace."""
        if live:
            return (step + 1) * self.live_step_time + self.live_latency
        return (step + 1 + self.lag) * self.step_time

    @property
    def keeps_up(self) -> bool:
        """Whether even the slowest step is over before the sensor has the next one."""
        return self.slowest_step <= self.dt * (1 + 1e-6)

    @property
    def static_power(self) -> float:
        """Of the cores in use."""
        return self.cores * self.coefficients["static_power"]

    @property
    def whole_chip_static_power(self) -> float:
        """Of every core of the chips in use."""
        return self.chips * self.chip.mesh.cores * self.coefficients["static_power"]

    @property
    def static_energy(self) -> float:
        return self.static_power * self.latency

    @property
    def dynamic_energy(self) -> float:
        return float(np.concatenate(list(self._dynamic_rows().values())).sum())

    @property
    def energy(self) -> float:
        return self.static_energy + self.dynamic_energy

    @property
    def whole_chip_energy(self) -> float:
        return self.whole_chip_static_power * self.latency + self.dynamic_energy

    @property
    def live_step_time(self) -> float:
        """A chip that is faster than its sensor waits, and still draws static power."""
        return max(self.dt, self.step_time)

    @property
    def live_step_energy(self) -> float:
        return self.static_power * self.live_step_time + self.dynamic_energy / max(
            self.usage.steps, 1
        )

    @property
    def live_power(self) -> float:
        return self.live_step_energy / self.live_step_time

    @property
    def live_latency(self) -> float:
        """From the end of a step's input to that step's output."""
        return self.lag * self.live_step_time + self.step_time

    @property
    def energy_by_part(self) -> dict[str, float]:
        dynamic = {part: float(rows.sum()) for part, rows in self._dynamic_rows().items()}
        return {"static": self.static_energy, **dynamic}

    @property
    def energy_by_layer(self) -> dict[str, dict[str, float]]:
        """By layer and part. Layers share a core's static energy by their numbers of neurons."""
        usage = self.usage
        totals = {
            part: np.bincount(usage.layer, rows, len(usage.layers))
            for part, rows in self._rows().items()
        }
        return {
            name: {part: float(totals[part][number]) for part in PARTS}
            for number, name in enumerate(usage.layers)
        }

    @property
    def live_power_by_layer(self) -> dict[str, dict[str, float]]:
        live_time = self.live_step_time * max(self.usage.steps, 1)
        seconds = dict.fromkeys(PARTS, live_time) | {"static": self.latency or 1}
        return {
            name: {part: joules / seconds[part] for part, joules in parts.items()}
            for name, parts in self.energy_by_layer.items()
        }

    @property
    def energy_by_core(self) -> dict[str, np.ndarray]:
        """By part, one value for each core, in the order of `usage.tiles`."""
        dynamic = {
            part: np.bincount(self.usage.core, rows, self.cores)
            for part, rows in self._dynamic_rows().items()
        }
        static = np.full(self.cores, self.coefficients["static_power"] * self.latency)
        return {"static": static, **dynamic}

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest value of each figure over the profile's readings."""
        readings = [
            Cost(self.chip, self.usage, self.steps, self.dt, self.lag, number)
            for number in range(len(self.chip.costs))
        ]
        values = {name: [getattr(each, name) for each in readings] for name in RANGED}
        return {name: (min(found), max(found)) for name, found in values.items()}

    def to_dict(self) -> dict[str, Any]:
        """Plain numbers and text, ready for JSON."""
        figures = (
            *RANGED,
            *("cores", "chips", "lag", "lag_time", "step_time", "slowest_step", "keeps_up"),
            *("static_power", "whole_chip_static_power", "whole_chip_energy"),
            *("energy_by_part", "energy_by_layer", "time_by_part", "ranges"),
        )
        head = {"chip": self.chip.name, "estimate": True, "grade": self.chip.grade}
        return head | {name: getattr(self, name) for name in figures}

    def __repr__(self) -> str:
        return (
            f"<Cost on {self.chip.name}, estimated ({self.chip.grade}): {si(self.energy, 'J')}, "
            f"of which {si(self.static_energy, 'J')} static, in {si(self.latency, 's')} "
            f"on {counted(self.cores, 'core')}>"
        )

    def _dynamic_rows(self) -> Mapping[str, np.ndarray]:
        usage, price = self.usage, self.coefficients
        return {
            "synapses": usage.synaptic_events * price["synapse_energy"],
            "neuron updates": usage.neuron_updates * price["update_energy"],
            "spikes": usage.spikes * price["spike_energy"]
            + usage.messages * price["message_energy"],
            "hops": usage.hops_x * price["hop_x_energy"] + usage.hops_y * price["hop_y_energy"],
        }

    def _rows(self) -> Mapping[str, np.ndarray]:
        usage = self.usage
        weight = usage.neurons + 1e-9  # so that a core without neurons is still shared out
        share = weight / np.bincount(usage.core, weight, self.cores)[usage.core]
        static = share * self.coefficients["static_power"] * self.latency
        return {"static": static, **self._dynamic_rows()}


def estimate(usage: Usage, chip: Chip, *, steps: int, dt: float, lag: int) -> Cost:
    """Price a run of `steps` steps of `dt` seconds, whose output trails by `lag` steps."""
    if "tick_time" not in chip.costs[0].figures and len(usage.timing) != len(chip.costs):
        raise InputError(
            f"This run was not timed with the profile {chip.name}. Run it again with that chip."
        )
    return Cost(chip, usage, steps, dt, lag)
