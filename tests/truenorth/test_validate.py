from dataclasses import replace

import numpy as np
import pytest

from neuro_hw.errors import UnsupportedError
from neuro_hw.simulators.truenorth.emulator import emulate
from neuro_hw.targets.truenorth.image import Pins
from neuro_hw.targets.truenorth.synthetic import random_chip
from neuro_hw.targets.truenorth.validate import violations

CORRUPTIONS = {
    "core 1: the number of axons is 257": (lambda c: c.axon_counts, 1, 257),
    "core 2: the number of neurons is 300": (lambda c: c.neuron_counts, 2, 300),
    "core 1, neuron 44: a weight is 256": (lambda c: c.neurons["weights"], (300, 2), 256),
    "a weight is -256": (lambda c: c.neurons["weights"], (0, 0), -256),
    "the leak is 256": (lambda c: c.neurons["leak"], 0, 256),
    "the threshold is -1": (lambda c: c.neurons["threshold"], 0, -1),
    "the potential is 524288": (lambda c: c.neurons["potential"], 0, 2**19),
    "the reset is 3": (lambda c: c.neurons["reset"], 0, 3),
    "the delay is 0, outside 1 to 15": (lambda c: c.delay, 5, 0),
    "the delay is 16": (lambda c: c.delay, 5, 16),
    "core 0, axon 5: the type is 4": (lambda c: c.axon_types, 5, 4),
    "the target axon is 1024": (lambda c: c.target, 5, 1024),
    "but the cores need": (lambda c: c.neuron_counts, 0, 255),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_a_corrupted_image_never_runs(message):
    image = random_chip(side=2)
    assert not violations(image)
    array, index, value = CORRUPTIONS[message]
    array(image.cores)[index] = value
    with pytest.raises(UnsupportedError, match=message):
        emulate(image, 1)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_route_may_be_255_cores_long_and_no_longer(axis):
    image = random_chip(side=2)
    image.positions[3, axis] = 255
    assert not violations(image)
    image.positions[3, axis] = 256
    assert "the route is" in violations(image)[0]


def test_every_kind_of_violation_is_listed():
    image = random_chip(side=2)
    image.cores.delay[:3] = 99
    image.positions[0] = image.positions[1]
    found = violations(replace(image, outputs={"out": Pins.straight(np.array([7]))}))
    assert len(found) == 3
    assert "(and 2 more)" in found[0]
    assert "neuron 7: the number of destinations is 2" in found[1]
    assert "taken more than once" in found[2]


def test_a_synapse_onto_a_missing_neuron():
    image = random_chip(side=1)
    cores = image.cores
    fewer = {name: getattr(cores, name)[:200] for name in ("neurons", "target", "delay")}
    image = replace(image, cores=replace(cores, neuron_counts=np.array([200]), **fewer))
    assert violations(image) == ["core 0, axon 0: it joins a neuron that the core lacks"]
