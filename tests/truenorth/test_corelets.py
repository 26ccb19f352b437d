import numpy as np
import pytest

from neuro_hw.errors import NetworkError
from neuro_hw.simulators.truenorth.emulator import emulate
from neuro_hw.targets.truenorth.corelet import Assembly, core
from neuro_hw.targets.truenorth.layout import merge_cores, place
from neuro_hw.targets.truenorth.library import adder, delay_line, splitter, winner_take_all


def run(corelet, ticks, **inputs):
    return {k: each.dense() for k, each in emulate(place(corelet), ticks, inputs)[0].items()}


def spikes(ticks, width, seed=0):
    return (np.random.default_rng(seed).random((ticks, width)) < 0.3).astype(int)


@pytest.mark.parametrize(("width", "ways"), [(1, 256), (300, 3), (5, 100)])
def test_splitter(width, ways):
    given = spikes(9, width)
    outputs = run(splitter(width, ways), 9, **{"in": given})
    assert len(outputs) == ways
    assert all((each == given).all() for each in outputs.values())


@pytest.mark.parametrize("ticks", [1, 15, 16, 31, 400])
def test_delay_line(ticks):
    given = spikes(20, 30)
    out = run(delay_line(30, ticks), ticks + 20, **{"in": given})["out"]
    assert (out[ticks:] == given).all()
    assert not out[:ticks].any()


def test_adder_queues_spikes_that_meet():
    out = run(adder(1, 3), 5, in0=[[1], [0]], in1=[[1], [1]], in2=[[1], [0]])["out"]
    assert out.ravel().tolist() == [1, 1, 1, 1, 0]
    terms = {f"in{term}": spikes(20, 200, term) for term in range(2)}
    assert (
        run(adder(200), 45, **terms)["out"].sum(axis=0) == sum(terms.values()).sum(axis=0)
    ).all()


def test_winner_take_all_starts_afresh_after_each_win():
    given = np.zeros((9, 3), int)
    given[[0, 1, 2], 1] = given[[0, 1, 5, 6, 7], 2] = given[[0, 6], 0] = 1
    out = run(winner_take_all(3, threshold=3), 9, **{"in": given})["out"]
    assert np.argwhere(out).tolist() == [[2, 1], [7, 2]]


def echo(width, ticks):
    assembly = Assembly()
    split, line, both = map(
        assembly.add, (splitter(width, 2), delay_line(width, ticks), adder(width))
    )
    assembly.connect(split.outputs["out0"], line.inputs["in"])
    assembly.connect(split.outputs["out1"], both.inputs["in0"], delay=2)
    assembly.connect(line.outputs["out"], both.inputs["in1"])
    return assembly.build(split.inputs, both.outputs)


def test_corelets_nest_and_merge():
    assembly, inner = Assembly(), echo(2, 20)
    first, second = assembly.add(inner), assembly.add(inner)
    assembly.connect(first.outputs["out"][::-1], second.inputs["in"])
    whole = assembly.build({"sound": first.inputs["in"]}, {"echoes": second.outputs["out"]})
    merged = merge_cores(whole)
    assert (len(whole.cores), len(merged.cores)) == (6, 1)
    for corelet in whole, merged:
        out = run(corelet, 60, sound=[[1, 0]])["echoes"]
        assert np.argwhere(out).tolist() == [[5, 1], [25, 1], [26, 1], [45, 1]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: core(np.ones((257, 1))), "at most 256 axons"),
        (lambda: core([[2]]), "crossbar holds 2"),
        (lambda: core([[1]], weights=65537), "weights holds 65537"),
        (lambda: core([[1]], leak=0.5), "whole numbers"),
        (lambda: core([[1]], leek=1), "no 'leek'"),
        (lambda: core([[1]], reset="soft"), "reset must be"),
        (lambda: core([[1]], threshold=[1, 2]), "fit the shape"),
        (lambda: splitter(1, 257), "ways is 257"),
        (lambda: delay_line(1, 0), "ticks is 0"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(NetworkError, match=message):
        build()


def test_bad_wiring_is_named():
    assembly = Assembly()
    part = assembly.add(core(np.eye(2)))
    axons, neurons = part.inputs["in"], part.outputs["out"]
    with pytest.raises(NetworkError, match="2 output pins to 1 input"):
        assembly.connect(neurons, axons[0])
    with pytest.raises(NetworkError, match="from the outputs"):
        assembly.connect(axons, neurons)
    with pytest.raises(NetworkError, match="this assembly"):
        Assembly().connect(neurons, axons)
    with pytest.raises(NetworkError, match="from 1 to 15"):
        assembly.connect(neurons, axons, delay=16)
    assembly.connect(neurons, axons)
    with pytest.raises(NetworkError, match="splitter"):
        assembly.build(outputs={"out": neurons[0]})
