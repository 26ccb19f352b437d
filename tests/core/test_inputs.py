"""Every form of input means the same spikes."""

from fractions import Fraction

import numpy as np
import pytest
from small_networks import relay

import neuro_hw as nh
from neuro_hw.conformance.graphs import chain, gate, graph, linear, sink, source

RASTER = np.random.default_rng(0).random((9, 3)) < 0.4
SENSOR = (2, 2, 3)


@pytest.fixture(scope="module")
def model():
    with nh.compile(relay()) as model:
        yield model


def events(*t, x=0, y=0, p=0):
    return nh.Events(np.array(t), *(np.broadcast_to(each, len(t)) for each in (x, y, p)), 3, 2)


def camera(dt=1e-3, **options):
    return nh.compile(chain(SENSOR, cells=gate(SENSOR, dt=dt)), dt=dt, **options)


def two_inputs(shape):
    nodes = {"a": source(shape), "b": source(shape), "x": sink(shape), "y": sink(shape)}
    return nh.compile(graph("a > x, b > y", **nodes), dt=1e-3)


def test_arrays_lists_files_and_dicts(model, tmp_path):
    np.save(tmp_path / "in.npy", RASTER)
    expected = nh.Spikes.from_dense(RASTER)
    for given in (
        *(RASTER.astype(kind) for kind in (bool, np.uint8, np.float16, ">f8")),
        *(np.asfortranarray(RASTER), RASTER[:, None], RASTER.tolist(), expected),
        *(tmp_path / "in.npy", str(tmp_path / "in.npy"), {"input": RASTER}),
    ):
        assert model.run(given)["output"] == expected


def test_torch_tensors(model):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(RASTER)
    for given in (tensor, tensor.bfloat16(), tensor.float().requires_grad_()):
        assert model.run(given)["output"] == nh.Spikes.from_dense(RASTER)


def test_counts_and_real_values_are_not_clipped():
    with nh.compile(chain(1, double=linear([2])), dt=1) as model:
        for values in ([0, 1], [3, 0], [-1, 1], [0.25, 1]):
            assert (model.run(np.c_[values])["output"].values == 2 * np.c_[values]).all()


def test_steps_cut_or_pad(model):
    for steps in (0, 4, 12):
        expected = nh.Spikes.from_dense(RASTER).window(0, steps)
        assert model.run(RASTER, steps=steps)["output"] == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "There is no input"),
        (RASTER.T, "Put time first"),
        (np.stack([RASTER] * 2), "run_batch"),
        (np.full((2, 3), np.nan), "NaN"),
        ([[1, 0, 0], [1]], "not a signal"),
        (7, "not a signal"),
        ({"in": RASTER}, "no Input 'in'"),
        (events(0), r"need an Input of shape \[2, 2, 3\]"),
    ],
)
def test_refusals(model, given, message):
    with pytest.raises(nh.InputError, match=message):
        model.run(given)


def test_events_and_tonic_arrays_index_polarity_row_and_column():
    given = events(5000, 5999, 6000, 8500, x=[2, 0, 1, 2], y=[0, 1, 1, 1], p=[1, 0, 0, 1])
    tonic = given.to_structured()[["x", "y", "t", "p"]]
    with camera() as model:
        for each in (given, tonic):
            result = model.run(each)
            fired = np.argwhere(result["output"].dense()).tolist()
            assert fired == [[0, 0, 1, 0], [0, 1, 0, 2], [1, 0, 1, 1], [3, 1, 1, 2]]
            assert (result.start_us, result.steps) == (5000, 4)


def test_events_of_one_pixel_and_step_merge_and_are_counted():
    with camera() as model:
        result = model.run(events(0, 1, 999, 1000))
    assert (result["output"].count, result.merged_events) == (2, 2)


@pytest.mark.parametrize(
    "step_us", [Fraction(1000, 3), Fraction(5, 2), Fraction(100), Fraction(1, 2)]
)
def test_steps_need_not_be_whole_microseconds(step_us):
    times = [0, 99, 100, 333, 334, 999, 1000, 3000, 29_999, 30_000]
    with camera(float(step_us) * 1e-6) as model:
        result = model.run(events(*(1_700_000_000_000_000 + t for t in times)))
    assert result["output"].step.tolist() == sorted({t // step_us for t in times})


def test_a_network_that_counts_steps_takes_a_frame_length():
    with camera(1) as usual, camera(1, step_time=5e-3) as slow:
        assert [each.run(events(0, 10_000)).steps for each in (usual, slow)] == [11, 3]
        assert "1 ms of events" in usual.run(events(0)).notes[0]


def test_several_recordings_share_one_clock():
    with two_inputs(SENSOR) as model:
        result = model.run({"a": events(7500, 9000), "b": events(4000)})
    assert (result["x"].step.tolist(), result["y"].step.tolist()) == ([3, 5], [0])


def test_several_arrays():
    with two_inputs(3) as model:
        assert model.run({"b": RASTER})["x"] == nh.Spikes.silent((3,), 9)
        for given, message in ((RASTER, "Give a dict"), ({"a": RASTER, "b": RASTER[1:]}, "length")):
            with pytest.raises(nh.InputError, match=message):
                model.run(given)


def test_spikes_built_by_hand_may_come_in_any_order(model):
    given = nh.Spikes((3,), 5, [3, 1, 0, 1], [0, 1, 2, 1])
    assert model.run(given)["output"] == nh.Spikes.of((3,), 5, [0, 1, 3], [2, 1, 0])


@pytest.mark.parametrize(
    ("step", "index"),
    [
        ([5], [0]),
        ([-1], [0]),
        ([0], [3]),
        ([0.5], [0]),
        ([0, 1], [0]),
        ([0, 1, 2], [0, 3, 1]),
        ([0, 1, 2], [1, -1, 2]),
    ],
)
def test_spikes_that_have_no_place_in_the_signal_are_refused(model, step, index):
    with pytest.raises(nh.InputError, match="got Spikes whose"):
        model.run(nh.Spikes((3,), 5, np.array(step), np.array(index)))


def test_a_trace_is_checked_and_copied_as_an_array_is(model):
    buffer = np.full((4, 3), 0.75)
    wanted = model.run(buffer, "input")
    with model.stream("input") as stream:
        first = stream.feed(nh.Trace(buffer), steps=2)
        buffer[:] = np.nan
        assert nh.Result.join([first, stream.flush()]).signals == wanted.signals
    with pytest.raises(nh.InputError, match="NaN"):
        model.run(nh.Trace(buffer))


def test_a_stream_refuses_an_array_that_waiting_events_would_hide():
    with (
        nh.compile(chain(12, cell=gate(12)), dt=1, step_time=1e-3) as model,
        model.stream() as stream,
    ):
        stream.feed(events(0, 1000))
        with pytest.raises(nh.InputError, match="both events and arrays"):
            stream.feed(np.ones((3, 12)))


def test_an_empty_structured_array_fits_a_flat_input():
    nothing = np.zeros(0, [(name, int) for name in "txyp"])
    with nh.compile(chain(12, cell=gate(12)), dt=1, step_time=1e-3) as model:
        assert model.run(nothing, steps=3)["output"] == nh.Spikes.silent((12,), 3)


def test_only_successive_chunks_of_one_stream_can_be_joined(model):
    with model.stream() as stream:
        first, _, last = stream.feed(RASTER), stream.feed(RASTER), stream.flush()
    for results in [first, last], model.run_batch([RASTER, RASTER]):
        with pytest.raises(nh.InputError, match="do not follow one another"):
            nh.Result.join(results)


def test_a_program_keeps_its_own_dt_and_reset():
    program = nh.load(relay())
    for settings in ({"dt": 0.5}, {"reset": "subtract"}):
        with pytest.raises(nh.InputError, match="already has"):
            nh.compile(program, **settings)
