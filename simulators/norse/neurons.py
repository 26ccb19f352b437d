"""One population as a torch module on Norse's neuron steps."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from neuro_hw.backend import Carried, LinearLeak
from neuro_hw.program import Population
from neuro_hw.simulators.norse.connections import constant, parameter, straight_through

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of torch.jit.script
    from norse.torch.functional.iaf import IAFFeedForwardState, IAFParameters, iaf_feed_forward_step
    from norse.torch.functional.leaky_integrator_box import (
        LIBoxParameters,
        LIBoxState,
        li_box_feed_forward_step,
    )
    from norse.torch.functional.superspike import super_fn

RETENTIONS = ("current_retention", "voltage_retention")
_FIXED = ("current_gain", "voltage_gain", "drift", "threshold", "reset_value")
SHARPNESS = 2.0  # of the surrogate, whose slope is a quarter at 1 / SHARPNESS thresholds away


class NeuronState(NamedTuple):
    output: torch.Tensor
    voltage: torch.Tensor
    current: torch.Tensor


Step = Callable[[torch.Tensor, NeuronState | None], NeuronState]


class Neurons(torch.nn.Module):
    """Calling it gives the function of one step, from the drive and the last state.

    A time constant learns as its `stretch`, the logarithm of its ratio to the one it started
    with, so it stays positive and moves alike at any size. An IF neuron has none.

    Norse's LIF steps tie the input's gain to the leak, so they cannot do without one. A step here
    is therefore its leaky integrator for the decay, then its integrate-and-fire neuron.
    """

    def __init__(self, layer: Population) -> None:
        super().__init__()
        self.layer = layer
        self.filtered = bool(layer.current_retention.any())
        leaky = not layer.relay and bool((layer.voltage_retention < 1).any())
        self.stretch = torch.nn.ParameterDict()
        for name, present in zip(RETENTIONS, (self.filtered, leaky), strict=True):
            if present:
                self.stretch[name] = parameter(np.zeros((1,) * len(layer.shape)))
        for name in (*RETENTIONS, *_FIXED):
            values = getattr(layer, name)
            self.register_buffer(name, None if values is None else parameter(values).detach())

    def retention(self, name: str, start: torch.Tensor) -> torch.Tensor:
        """One of RETENTIONS as learnt so far. No time constant falls below dt."""
        if name not in self.stretch:
            return start
        value = start - (1 - start) * torch.expm1(-self.stretch[name].to(start))
        return straight_through(value.clamp(min=0), value)

    def forward(self, carried: Carried) -> Step:
        current_retention, voltage_retention = (
            self.retention(name, getattr(self, name)) for name in RETENTIONS
        )
        fixed = [getattr(self, name) for name in _FIXED]
        like, reset = self.drift, self.layer.reset
        leak = _exponential(voltage_retention)
        if chip := carried.populations.get(self.layer.name):
            fixed = [
                None if own is None else constant(getattr(chip, name), like)
                for name, own in zip(_FIXED, fixed, strict=True)
            ]
            kept = constant(chip.current_retention, like)
            current_retention = straight_through(kept, current_retention)
            kept = constant(chip.voltage_retention, like)
            if linear := carried.leaks.get(chip.name):
                leak = _linear(linear, kept, leak, reset != "value")
                reset = "subtract" if reset == "subtract-late" else reset
            else:
                leak = _exponential(straight_through(kept, voltage_retention))
        current_gain, voltage_gain, drift, threshold, reset_value = fixed
        fade = _exponential(current_retention) if self.filtered else None
        if threshold is not None:
            height = torch.maximum(threshold.abs(), (threshold - reset_value).abs())
            slope = SHARPNESS / torch.where(height > 0, height, 1.0)

        def step(drive: torch.Tensor, last: NeuronState | None) -> NeuronState:
            last = last or NeuronState(*[torch.zeros_like(drive)] * 3)
            current = current_gain * drive
            if fade:
                current = fade(last.current, last.output) + current
            voltage = leak(last.voltage, last.output)
            charge = voltage_gain * current + drift
            if threshold is None:
                voltage = voltage + charge
                return NeuronState(voltage, voltage, current)

            if reset == "subtract-late":
                charge = charge - last.output * threshold
            after_spike = reset_value
            if reset != "value":
                after_spike = voltage + charge - (threshold if reset == "subtract" else 0)
            firing = IAFParameters(threshold, after_spike, "heaviside", 0.0)
            spikes, (left,) = iaf_feed_forward_step(charge, IAFFeedForwardState(voltage), firing)
            if torch.is_grad_enabled():
                # Norse's SuperSpike ignores its alpha, so the distance is scaled instead.
                soft = super_fn((voltage + charge - threshold) * slope) / SHARPNESS
                spikes = straight_through(spikes, soft)
                # A gradient through the spike of a reset to a value would be unstable.
                if reset == "subtract":
                    left = voltage + charge - spikes * threshold
            return NeuronState(spikes, left, current)

        return step


Leak = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # from the last value and output


def _exponential(retention: torch.Tensor) -> Leak:
    box = LIBoxParameters(tau_mem_inv=1 - retention, v_leak=0.0)
    return lambda value, _: li_box_feed_forward_step(0.0, LIBoxState(value), box, dt=1.0)[0]


def _linear(linear: LinearLeak, kept: torch.Tensor, smooth: Leak, subtracts: bool) -> Leak:
    """The chip's leak, with the gradient of the exponential one that it stands in for."""
    decay, depth, grain = (constant(each, kept) for each in linear)

    def leak(value: torch.Tensor, spikes: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            whole = (value / grain).round() * grain
            lost = whole.sign() * decay
            lost = lost * (1 - spikes) if subtracts else lost
            left = torch.maximum(whole * kept - lost, -depth)
        return straight_through(left, smooth(value, spikes))

    return leak
