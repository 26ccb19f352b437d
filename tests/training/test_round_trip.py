import io

import nir
import numpy as np
import pytest
from random_graphs import grow

import neuro_hw as nh
from neuro_hw.training import from_torch, to_torch

pytest.importorskip("norse")


def saved(graph):
    file = io.BytesIO()
    nir.write(file, graph)
    return file


def assert_same_spikes(one, other, inputs):
    names = [each.name for each in one.populations if not each.relay]
    first, second = (nh.compile(each).run(inputs, record=names) for each in (one, other))
    for name in (*names, *one.outputs):
        got, wanted = (each[name].dense().reshape(each.steps, -1) for each in (second, first))
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("reset", ["value", "subtract", "subtract-late"])
@pytest.mark.parametrize("binary", [True, False])
def test_random_graphs_keep_every_spike(binary, reset, thorough):
    for seed in range(100 if thorough else 12):
        case = grow(seed, 3, 2, binary, reset)
        program = nh.load(case.graph, case.dt, case.reset)
        assert_same_spikes(program, nh.load(from_torch(to_torch(program))), case.inputs)


@pytest.mark.parametrize(
    ("name", "dt", "reset"),
    [("cnn_sinabs", 1, "subtract"), ("braille_subtract", 1e-4, "subtract-late")],
)
def test_real_networks_come_back_as_stock_nir(data, name, dt, reset):
    program = nh.load(data / f"nir/{name}.nir", dt, reset)
    graph = nir.read(saved(from_torch(to_torch(program))))
    assert (graph.metadata["dt"], graph.metadata["reset"]) == (dt, reset)
    convolutions = sum(isinstance(each, nir.Conv2d) for each in graph.nodes.values())
    assert convolutions == (3 if name == "cnn_sinabs" else 0)
    spikes = np.random.default_rng(0).random((100, *program.inputs[0].shape)) < 0.05
    assert_same_spikes(program, nh.load(graph), spikes)
