"""The library networks give on Lava the spikes that they give on a CPU."""

import nir
import numpy as np
import pandas as pd
import pytest

import neuro_hw as nh
from neuro_hw import registry
from neuro_hw.events import crop

pytest.importorskip("lava")


def on_both(network, inputs, steps=None):
    results = []
    for backend in ("lava", "native"):
        with nh.compile(network, backend) as model:
            names = [each.name for each in model.program.populations]
            results.append(model.run(inputs, record=names, steps=steps))
    for name in names:
        assert results[0][name] == results[1][name]
    assert results[0].counts == results[1].counts
    assert results[0]["output"].count


def flow(width, height):
    network = registry.network("flow")
    return network.build(network.settings(), (width, height)).graph


def test_flow_from_a_file_on_random_input(tmp_path):
    nir.write(tmp_path / "flow.nir", flow(48, 40))
    on_both(tmp_path / "flow.nir", np.random.default_rng(0).random((150, 2, 40, 48)) < 0.01)


@pytest.mark.thorough
def test_flow_on_a_window_of_a_real_recording(data):
    on_both(flow(64, 64), crop(nh.read_events(data / "flow" / "pipe.csv"), 170, 90, 64, 64))


@pytest.mark.thorough
def test_flow_at_full_size(data):
    on_both(flow(304, 240), nh.read_events(data / "flow" / "pipe.csv", size=(304, 240)), steps=50)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["head-direction", "grid"])
def test_five_seconds_of_navigation(name):
    answers = []
    for backend in ("lava", "native"):
        with nh.Pipeline(name, backend) as pipeline:
            (table,) = pipeline.stimulus().recordings
            answers.append(pipeline.run(table[table["t"] <= 5]))
    assert answers[0].result.counts.spikes == answers[1].result.counts.spikes > 0
    pd.testing.assert_frame_equal(answers[0].table, answers[1].table)
