"""Runs the populations with real-valued input on the host, and the rest on a spike-only chip."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from neuro_hw import registry
from neuro_hw.backend import Engine, Options, Probe, Session
from neuro_hw.program import Program
from neuro_hw.signals import Signal, Trace
from neuro_hw.targets.host import host_note, split_host

if TYPE_CHECKING:
    from neuro_hw.cost.usage import Usage


def prepare_hosted(
    program: Program, options: Options, prepare_chip: Callable[[Program, Options], Engine]
) -> Engine:
    """`prepare_chip` gets a Program, and calibration samples, in which every input is spikes."""
    host_program, chip_program = split_host(program)
    if host_program is None:
        return prepare_chip(chip_program, options)
    host = registry.backend("native").prepare(host_program, Options())
    samples = []
    for sample in options.calibration:
        steps = max(signal.steps for signal in sample.values())
        # One Program serves every sample, so those of zeros and ones are real-valued too.
        inputs = {
            name: Trace(signal.dense().astype(float)) if program.is_graded(name) else signal
            for name, signal in sample.items()
        }
        session = host.start(_handed_over(host_program, chip_program))
        samples.append(_chip_inputs(chip_program, inputs, session.advance(inputs, steps)))
        session.close()
    chip = prepare_chip(chip_program, replace(options, calibration=samples))
    return HostedEngine(host_program, host, chip_program, chip)


def _handed_over(host: Program, chip: Program) -> list[Probe]:
    return [Probe(each.name) for each in host.populations if each.name in chip.layers]


def _chip_inputs(
    chip: Program, inputs: Mapping[str, Signal], from_host: Mapping[Probe, Signal]
) -> dict[str, Signal]:
    return {
        each.name: inputs[each.name] if each.name in inputs else from_host[Probe(each.name)]
        for each in chip.inputs
    }


class HostedEngine(Engine):
    def __init__(
        self, host_program: Program, host: Engine, chip_program: Program, chip: Engine
    ) -> None:
        self.host_program, self.host = host_program, host
        self.chip_program, self.chip = chip_program, chip
        self.hosted = tuple(each.name for each in host_program.populations)
        self.notes = (host_note(host_program), *chip.notes)
        self.lags, self.cores, self.exact = chip.lags, chip.cores, chip.exact
        self.concurrent = host.concurrent and chip.concurrent

    def start(self, probes: Sequence[Probe]) -> Session:
        return _HostedSession(self, probes)

    def close(self) -> None:
        self.chip.close()
        self.host.close()


class _HostedSession(Session):
    def __init__(self, engine: HostedEngine, probes: Sequence[Probe]) -> None:
        self._engine, self._probes = engine, probes
        on_host = [each for each in probes if each.population in engine.hosted]
        handed_over = _handed_over(engine.host_program, engine.chip_program)
        self._host = engine.host.start(list(dict.fromkeys([*on_host, *handed_over])))
        self._chip = engine.chip.start([each for each in probes if each not in on_host])

    def advance(self, inputs: Mapping[str, Signal], steps: int) -> dict[Probe, Signal]:
        found = self._host.advance(inputs, steps)
        found |= self._chip.advance(_chip_inputs(self._engine.chip_program, inputs, found), steps)
        return {probe: found[probe] for probe in self._probes}

    def activity(self, population: str) -> np.ndarray:
        return (self._host if population in self._engine.hosted else self._chip).activity(
            population
        )

    def usage(self) -> Usage | None:
        return self._chip.usage()

    def close(self) -> None:
        self._chip.close()
        self._host.close()
