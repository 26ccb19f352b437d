"""A Program as a batched, differentiable `torch.nn.Module` on Norse's neuron steps."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from neuro_hw.backend import Carried
from neuro_hw.errors import InputError
from neuro_hw.program import Population, Program, Projection, Readout
from neuro_hw.simulators.norse.connections import connection, constant, operator, parameter
from neuro_hw.simulators.norse.neurons import Neurons, NeuronState

AS_DEFINED = Carried({}, {})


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
        self.name, self.shape = layer.name, layer.shape
        self.origins = [(each.source, each.delay) for each in projections]
        self.connections = torch.nn.ModuleList(connection(each.weights) for each in projections)
        self.starts = [bias.start for bias in layer.biases]
        self.biases = torch.nn.ParameterList(parameter(bias.values) for bias in layer.biases)

    def forward(
        self, projections: Sequence[Projection], carried: Carried, like: torch.Tensor
    ) -> Callable[[State, torch.Tensor], torch.Tensor]:
        """The function that gives the sum for `state.step`, from the state and a (batch,) zero."""
        operators = [
            operator(module, each.weights, carried.weights.get(each))
            for module, each in zip(self.connections, projections, strict=True)
        ]
        biases = list(zip(self.starts, self.biases, strict=True))
        if layer := carried.populations.get(self.name):
            biases = [(start, values - values.detach()) for start, values in biases]
            biases += [(each.start, constant(each.values, like)) for each in layer.biases]

        def total(state: State, zero: torch.Tensor) -> torch.Tensor:
            drive = zero.new_zeros(len(zero), *self.shape)
            for (source, delay), weigh in zip(self.origins, operators, strict=True):
                if delay <= state.step:
                    signal = state.past[source][-1 - delay]
                    drive = drive + weigh(signal.reshape(len(zero), -1)).reshape(drive.shape)
            for start, values in biases:
                if start <= state.step:
                    drive = drive + values
            return drive

        return total


class Network(torch.nn.Module):
    """The whole Program, in float64 until it is cast. Weights, biases and time constants learn."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        populations = program.populations
        self.neurons = torch.nn.ModuleList(map(Neurons, populations))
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

    def carried(self, inputs: Mapping[str, torch.Tensor]) -> Carried:
        """The values that act in a forward pass in place of the module's own."""
        return AS_DEFINED

    def steps(
        self,
        frames: Iterable[Mapping[str, torch.Tensor]],
        state: State,
        carried: Carried = AS_DEFINED,
    ) -> Iterator[State]:
        """Advance `state` by each frame of (batch, *shape) inputs, and yield it each time."""
        layers = zip(self.program.populations, self.drives, self.neurons, strict=True)
        updates = [
            (each.name, drive(self.program.into(each.name), carried, self.zero), neurons(carried))
            for each, drive, neurons in layers
        ]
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
        A name in `record` may end in ":voltage" or ":current".
        """
        columns = self._columns(inputs)
        return self._run(columns, self.carried(columns), state or State(), record)

    def _columns(
        self, inputs: torch.Tensor | Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        ports = self.program.inputs
        names = [each.name for each in ports]
        given = inputs if isinstance(inputs, Mapping) else dict.fromkeys(names[:1], inputs)
        if not names or set(given) != set(names):
            raise InputError(f"The network has the inputs {names}. Give a dict by those names.")
        columns = {name: torch.as_tensor(given[name]).to(self.zero) for name in names}
        lead = columns[names[0]].shape[:2]
        for port, column in zip(ports, columns.values(), strict=True):
            fits = column.shape[:2] == lead and column.shape[2:].numel() == port.size
            if column.ndim < 3 or not column.numel() or not fits:
                raise InputError(
                    f"Input {port.name!r} takes (steps, batch, {', '.join(map(str, port.shape))}), "
                    f"but got {tuple(column.shape)}. Put time first, and the batch second."
                )
        return {port.name: columns[port.name].reshape(*lead, *port.shape) for port in ports}

    def _run(
        self,
        columns: Mapping[str, torch.Tensor],
        carried: Carried,
        state: State,
        record: Sequence[str],
    ) -> dict[str, torch.Tensor]:
        frames = (
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        )
        zero = self.zero.expand(next(iter(columns.values())).shape[1])
        outputs = [self.program.readouts[name] for name in self.program.outputs]
        sums = [
            drive(each.projections, carried, self.zero)
            for each, drive in zip(outputs, self.readouts, strict=True)
        ]
        probes = {name: self._probe(name) for name in record if name not in self.program.outputs}
        rows: dict[str, list[torch.Tensor]] = defaultdict(list)
        for now in self.steps(frames, state, carried):
            for output, total in zip(outputs, sums, strict=True):
                value = total(now, zero) if output.alias is None else now.output(output.alias)
                rows[output.name].append(value.reshape(-1, *output.shape))
            for name, (layer, quantity) in probes.items():
                rows[name].append(getattr(now.neurons[layer], quantity))
        return {name: torch.stack(row) for name, row in rows.items()}

    def _probe(self, name: str) -> tuple[str, str]:
        known = [each.name for each in self.program.populations]
        if name in known:
            return name, "output"
        layer, _, quantity = name.rpartition(":")
        if layer not in known or quantity not in NeuronState._fields:
            raise InputError(f"{name!r} is not a neuron node. Choose from: {', '.join(known)}.")
        return layer, quantity
