import numpy as np
import pytest

from neuro_hw import InputError, LimitError
from neuro_hw.events.camera import DARK, Camera


def ramp(*levels, shape=(1, 1)):
    """Frames with these log intensities."""
    return [np.full(shape, np.exp(level) - DARK) for level in levels]


def test_events_come_at_each_threshold_crossing():
    events = Camera(threshold=0.2).record(ramp(0, 0.5, -0.3), fps=10)
    assert list(events.p) == [1, 1, 0, 0, 0]
    assert events.t == pytest.approx([40_000, 80_000, 137_500, 162_500, 187_500], abs=1)


def test_the_frame_rate_does_not_change_a_steady_ramp():
    camera = Camera(threshold=0.13, mismatch=0.1, refractory_us=70_000)
    coarse = camera.record(ramp(0, 2, shape=(3, 4)), fps=1)
    fine = camera.record(ramp(*np.linspace(0, 2, 51), shape=(3, 4)), fps=50)
    assert coarse.t == pytest.approx(fine.t, abs=1)


def test_a_refractory_pixel_reports_late_and_less():
    events = Camera(0.1, refractory_us=3000).record(ramp(0, 1, 1, 1, 1, 1), fps=1000)
    assert events.t == pytest.approx([100, 3100], abs=1)


def test_mismatch_spreads_the_thresholds():
    events = Camera(0.2, mismatch=0.1).record(ramp(0, 1, shape=(40, 40)), fps=1)
    _, first = np.unique(events.y * 40 + events.x, return_index=True)
    assert np.log(events.t[first] / 200_000).std() == pytest.approx(0.1, rel=0.1)


def test_noise_and_hot_pixels_have_their_rates_and_follow_the_seed():
    camera, still = (
        Camera(noise_hz=2, hot_pixels=3, hot_pixel_hz=500),
        ramp(0, 0, 0, shape=(30, 40)),
    )
    events = camera.record(still, fps=2)
    counts = np.sort(np.bincount(events.y * 40 + events.x, minlength=1200))
    assert counts[-3:] == pytest.approx(500, rel=0.2)
    assert counts[:-3].mean() == pytest.approx(2, rel=0.1)
    assert events == camera.record(iter(still), fps=2)


def test_bytes_floats_and_colour_give_the_same_events():
    frames = np.random.default_rng(0).integers(0, 256, (4, 5, 6), np.uint8)
    events = Camera().record(frames, 100)
    assert (events.width, events.height) == (6, 5)
    assert Camera().record(frames / 255, 100) == events
    assert len(Camera().record(np.repeat(frames[..., None], 3, -1), 100)) == len(events)


@pytest.mark.parametrize(
    ("frames", "fps", "message"),
    [
        (ramp(0), 1, "two frames"),
        (np.ones((4, 4)), 1, "Frame 0"),
        (ramp(0) + ramp(0, shape=(2, 2)), 1, "one size"),
        ([np.ones((1, 1)), -np.ones((1, 1))], 1, "negative"),
        ([np.full((1, 1), np.nan)] * 2, 1, "non-finite"),
        (ramp(0, 1), 0, "fps"),
    ],
)
def test_bad_frames_are_named(frames, fps, message):
    with pytest.raises(InputError, match=message):
        Camera().record(frames, fps)


def test_bad_cameras_are_refused():
    with pytest.raises(InputError, match="threshold"):
        Camera(threshold=0)
    with pytest.raises(LimitError):
        Camera(noise_hz=1e6).record(ramp(0, 0, shape=(100, 100)), fps=1)
