"""A Program as a batched, differentiable `torch.nn.Module` on Norse's neuron steps."""

from __future__ import annotations

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from neuro_hw.program import Population, Program, Projection, Readout
from neuro_hw.simulators.norse.connections import connection, parameter

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch.jit.script
    from norse.torch.functional.iaf import IAFFeedForwardState, IAFParameters, iaf_feed_forward_step
    from norse.torch.functional.leaky_integrator_box import (
        LIBoxParameters,
        LIBoxState,
        li_box_feed_forward_step,
    )


class NeuronState(NamedTuple):
    output: torch.Tensor
    voltage: torch.Tensor
    current: torch.Tensor


@dataclass
class State:
    """What a run carries from step to step, by layer name. A new one is at rest."""

    step: int = 0
    neurons: dict[str, NeuronState] = field(default_factory=dict)
    past: dict[str, deque[torch.Tensor]] = field(default_factory=dict)  # outputs, newest last

    def output(self, name: str) -> torch.Tensor:
        return self.past[name][-1]


class Drive(torch.nn.Module):
    """The sum of the projections and biases into one population or readout."""

    def __init__(self, layer: Population | Readout, projections: Sequence[Projection]) -> None:
        super().__init__()
        self.shape = layer.shape
        self.origins = [(each.source, each.delay) for each in projections]
        self.connections = torch.nn.ModuleList(connection(each.weights) for each in projections)
        self.starts = [bias.start for bias in layer.biases]
        self.biases = torch.nn.ParameterList(parameter(bias.values) for bias in layer.biases)

    def forward(self) -> Callable[[State, torch.Tensor], torch.Tensor]:
        """The function that gives the sum for `state.step`, from the state and a (batch,) zero."""
        operators = [each() for each in self.connections]
        biases = list(zip(self.starts, self.biases, strict=True))

        def total(state: State, zero: torch.Tensor) -> torch.Tensor:
            drive = zero.new_zeros(len(zero), *self.shape)
            for (source, delay), operator in zip(self.origins, operators, strict=True):
                if delay <= state.step:
                    signal = state.past[source][-1 - delay]
                    drive = drive + operator(signal.reshape(len(zero), -1)).reshape(drive.shape)
            for start, values in biases:
                if start <= state.step:
                    drive = drive + values
            return drive

        return total


class Neurons(torch.nn.Module):
    """One population. Its retentions are parameters, and its other coefficients are buffers.

    Norse's LIF steps tie the input's gain to the leak, so they cannot do without one. A step here
    is therefore its leaky integrator for the decay, then its integrate-and-fire neuron.
    """

    def __init__(self, layer: Population, surrogate: str, alpha: float) -> None:
        super().__init__()
        self.reset, self.surrogate, self.alpha = layer.reset, surrogate, alpha
        self.voltage_retention = parameter(layer.voltage_retention)
        filtered = layer.current_retention.any()
        self.current_retention = parameter(layer.current_retention) if filtered else None
        for name in ("current_gain", "voltage_gain", "drift", "threshold", "reset_value"):
            values = getattr(layer, name)
            self.register_buffer(name, None if values is None else parameter(values).detach())

    def forward(self, drive: torch.Tensor, last: NeuronState | None = None) -> NeuronState:
        last = last or NeuronState(*[torch.zeros_like(drive)] * 3)
        current = self.current_gain * drive
        if self.current_retention is not None:
            current = _decay(last.current, self.current_retention) + current
        voltage = _decay(last.voltage, self.voltage_retention)
        charge = self.voltage_gain * current + self.drift
        if self.threshold is None:
            voltage = voltage + charge
            return NeuronState(voltage, voltage, current)

        if self.reset == "value":
            after_spike = self.reset_value
        elif self.reset == "subtract":
            after_spike = voltage + charge - self.threshold
        else:
            charge = charge - last.output * self.threshold
            after_spike = voltage + charge
        method = self.surrogate if torch.is_grad_enabled() else "heaviside"
        firing = IAFParameters(self.threshold, after_spike, method, self.alpha)
        spikes, fired = iaf_feed_forward_step(charge, IAFFeedForwardState(voltage), firing)
        return NeuronState(spikes, fired.v, current)


def _decay(value: torch.Tensor, retention: torch.Tensor) -> torch.Tensor:
    leak = LIBoxParameters(tau_mem_inv=1 - retention, v_leak=0.0)
    return li_box_feed_forward_step(0.0, LIBoxState(value), leak, dt=1.0)[0]


class Network(torch.nn.Module):
    """The whole Program, in float64 until it is cast. Weights, biases and retentions can learn.

    `surrogate` and `alpha` choose among Norse's surrogate gradients.
    """

    def __init__(self, program: Program, surrogate: str = "super", alpha: float = 100.0) -> None:
        super().__init__()
        self.program = program
        populations = program.populations
        self.neurons = torch.nn.ModuleList(Neurons(each, surrogate, alpha) for each in populations)
        self.drives = torch.nn.ModuleList(
            Drive(each, program.into(each.name)) for each in populations
        )
        outputs = [program.readouts[name] for name in program.outputs]
        self.readouts = torch.nn.ModuleList(Drive(each, each.projections) for each in outputs)
        self.depths = dict.fromkeys(program.layers, 1)
        for drive in (*self.drives, *self.readouts):
            for source, delay in drive.origins:
                self.depths[source] = max(self.depths[source], delay + 1)
        self.register_buffer("zero", torch.zeros(1, dtype=torch.float64), persistent=False)

    def steps(self, frames: Iterable[Mapping[str, torch.Tensor]], state: State) -> Iterator[State]:
        """Advance `state` by each frame of (batch, *shape) inputs, and yield it each time."""
        layers = zip(self.program.populations, self.drives, self.neurons, strict=True)
        updates = [(layer.name, drive(), neurons) for layer, drive, neurons in layers]
        for frame in frames:
            zero = self.zero.expand(max(map(len, frame.values()), default=1))
            for name, depth in self.depths.items():
                # Every layer gets its slot first, so that a delay counts alike in any direction.
                state.past.setdefault(name, deque(maxlen=depth)).append(frame.get(name))
            for name, drive, neurons in updates:
                state.neurons[name] = neurons(drive(state, zero), state.neurons.get(name))
                state.past[name][-1] = state.neurons[name].output
            yield state
            state.step += 1

    def forward(
        self,
        inputs: torch.Tensor | Mapping[str, torch.Tensor],
        state: State | None = None,
        record: Sequence[str] = (),
    ) -> dict[str, torch.Tensor]:
        """From (steps, batch, *shape) inputs, each Output and each population in `record` alike.

        With several Inputs, pass a dict by name. To go on from an earlier call, pass its State.
        """
        if not isinstance(inputs, Mapping):
            (only,) = self.program.inputs
            inputs = {only.name: inputs}
        columns = [inputs[each.name].to(self.zero) for each in self.program.inputs]
        names = [each.name for each in self.program.inputs]
        frames = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
        zero = self.zero.expand(columns[0].shape[1])
        outputs = [self.program.readouts[name] for name in self.program.outputs]
        sums = [drive() for drive in self.readouts]
        rows: dict[str, list[torch.Tensor]] = defaultdict(list)
        for now in self.steps(frames, state or State()):
            for output, total in zip(outputs, sums, strict=True):
                value = total(now, zero) if output.alias is None else now.output(output.alias)
                rows[output.name].append(value.reshape(-1, *output.shape))
            for name in dict.fromkeys(record):
                rows[name].append(now.output(name))
        return {name: torch.stack(row) for name, row in rows.items()}
