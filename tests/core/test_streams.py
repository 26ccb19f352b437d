"""Any chunking, joined and flushed, gives `run`; so does a batch."""

from dataclasses import replace
from itertools import pairwise

import nir
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import grow
from small_networks import relay

import neuro_hw as nh
from neuro_hw.conformance.graphs import conv2d, delay, graph, integrator, sink, source

SENSOR, STEPS, EVENTS = (2, 3, 4), 30, 200
RECORD = ["first", "second", "conv", "second:voltage"]


@pytest.fixture(scope="module", params=["native", "loihi", "truenorth"])
def model(request):
    random = np.random.default_rng(0)
    network = graph(
        "input > conv > first > flat > dense > second > output, second > back > second, "
        "second > wait > mix > late",
        input=source(SENSOR),
        conv=conv2d((3, 4), random.integers(1, 3, (1, 2, 2, 2))),
        first=integrator((1, 2, 3), 3.5),
        flat=nir.Flatten(np.array([1, 2, 3]), 0),
        dense=nir.Linear(random.integers(1, 3, (3, 6)) * 1.0),
        second=integrator(3, [4.5, 6.5, 9.5]),
        back=nir.Linear(np.roll(np.eye(3), 1, 0)),
        wait=delay(0, 2, 7),
        mix=nir.Affine(np.ones((2, 3)), np.array([0.5, 0])),
        output=sink(3),
        late=sink(2),
    )
    with nh.compile(network, request.param, dt=1) as model:
        yield model


def assert_streams_like_run(model, whole, chunks, record):
    expected = model.run(whole, record)
    with model.stream(record) as stream:
        parts = [*map(stream.feed, chunks), stream.flush()]
    assert [part.first_step for part in parts] == np.cumsum(
        [0, *(p.steps for p in parts[:-1])]
    ).tolist()
    joined = nh.Result.join(parts)
    for name in expected:
        # Spikes must be equal. Real values may round otherwise in a matrix product of other size.
        np.testing.assert_allclose(joined[name].dense(), expected[name].dense(), 1e-12, 1e-12)
    for field in ("steps", "layer_counts", "chip_counts", "merged_events", "start_us"):
        assert getattr(joined, field) == getattr(expected, field), field
    assert repr(joined.cost) == repr(expected.cost)
    return expected


def spans(cuts, length):
    return [slice(*ends) for ends in pairwise([0, *sorted(cuts), length])]


@settings(max_examples=25)
@given(
    st.integers(0, 99),
    st.lists(st.integers(0, STEPS), max_size=12),
    st.sampled_from([bool, np.int8, float]),
)
def test_any_chunking_of_an_array(model, seed, cuts, kind):
    raster = (np.random.default_rng(seed).random((STEPS, *SENSOR)) < 0.2).astype(kind)
    chunks = [raster[span] for span in spans(cuts, STEPS)]
    assert assert_streams_like_run(model, raster, chunks, RECORD)["output"].count


@settings(max_examples=25)
@given(st.integers(0, 99), st.lists(st.integers(0, EVENTS), max_size=12))
def test_any_chunking_of_events(model, seed, cuts):
    random = np.random.default_rng(seed)
    t = 123_456 + np.cumsum(random.choice([0, 50, 100, 4000], EVENTS, p=[0.3, 0.3, 0.38, 0.02]))
    columns = {
        name: random.integers(0, side, EVENTS) for name, side in zip("pyx", SENSOR, strict=True)
    }
    events = nh.Events(t, **columns, width=4, height=3)
    chunks = [
        replace(events, **{name: getattr(events, name)[span] for name in "txyp"})
        for span in spans(cuts, EVENTS)
    ]
    assert assert_streams_like_run(model, events, chunks, RECORD)["output"].count


def test_random_graphs_in_chunks(thorough):
    for seed in range(300 if thorough else 30):
        example = grow(seed, 3, 3, True, "subtract-late")
        cuts = np.random.default_rng(seed).integers(0, 15, 5)
        chunks = [{k: v[span] for k, v in example.inputs.items()} for span in spans(cuts, 14)]
        with nh.compile(example.graph, dt=example.dt, reset=example.reset) as model:
            record = [each.name for each in model.program.populations if each.spiking]
            assert_streams_like_run(model, example.inputs, chunks, record)


def test_a_batch_runs_each_sample_from_rest(model):
    random = np.random.default_rng(0)
    samples = [random.random((steps, *SENSOR)) < 0.2 for steps in (20, 1, 0, 33, 20)]
    results = model.run_batch(iter(samples), iter(RECORD))
    for sample, result in zip(samples, results, strict=True):
        alone = model.run(sample, RECORD)
        assert (result.signals, result.counts) == (alone.signals, alone.counts)
    with pytest.raises(nh.InputError, match="Put time first"):
        model.run_batch([*samples, np.ones((5, 7))])


def test_a_refused_chunk_leaves_the_stream_as_it_was():
    with nh.compile(relay()) as model, model.stream() as stream:
        first = stream.feed(np.eye(3, dtype=bool))
        for chunk in (np.ones((2, 5)), np.full((2, 3), 0.5)):
            with pytest.raises(nh.InputError):
                stream.feed(chunk)
        joined = nh.Result.join([first, stream.feed(np.eye(3, dtype=bool)), stream.flush()])
    assert joined["output"].index.tolist() == [0, 1, 2] * 2
    with pytest.raises(nh.InputError, match="has ended"):
        stream.feed(steps=1)
    with pytest.raises(nh.InputError, match="is closed"):
        model.run(steps=1)


def test_a_stream_of_bools_may_go_on_with_zeros_and_ones_of_another_type():
    with nh.compile(relay()) as model, model.stream() as stream:
        stream.feed(steps=2)
        assert stream.feed(np.eye(3))["output"].count == 3
