import numpy as np
import pytest
from event_files import random_events, rows

from neuro_hw import Events, InputError, events

EVENTS = random_events(2000, (20, 16))


def test_crop_moves_the_corner_to_the_origin():
    cropped = events.crop(EVENTS, 3, 4, 5, 6)
    expected = [[t, x - 3, y - 4, p] for t, x, y, p in rows(EVENTS) if 3 <= x < 8 and 4 <= y < 10]
    assert (rows(cropped).tolist(), cropped.size) == (expected, (5, 6))
    with pytest.raises(InputError, match="20x16"):
        events.crop(EVENTS, 16, 0, 5, 5)


def test_a_window_includes_its_start_only():
    assert events.window(EVENTS, EVENTS.t[5], EVENTS.t[9]) == EVENTS[5:9]
    assert events.window(EVENTS, stop_us=EVENTS.t[9]) == EVENTS[:9]


def test_downsampling_keeps_a_partial_edge():
    small = events.downsample(EVENTS, 3)
    assert (small.size, len(small), small.x[0], small.y[0]) == ((7, 6), 2000, 6, 5)


@pytest.mark.parametrize("chunk", [7, 2000])
def test_the_background_filter_keeps_events_with_a_recent_neighbour(chunk):
    t, x, y, _ = rows(EVENTS).T
    near = np.maximum(abs(x[:, None] - x), abs(y[:, None] - y)) == 1
    age = t[:, None] - t
    expected = EVENTS[(near & (age > 0) & (age <= 900)).any(axis=1)]
    denoise = events.BackgroundFilter(900)
    kept = Events.join(denoise(EVENTS[at : at + chunk]) for at in range(0, 2000, chunk))
    assert kept == expected
    assert 100 < len(kept) < 1900


def test_hot_pixels_go_and_a_thin_outline_stays():
    hot, line = [(0, 0), (9, 9), (10, 9)], [(4, 2), (5, 3), (4, 4), (3, 3)]
    x, y = np.tile(np.array(hot + line).T, 300)
    busy = Events(np.arange(len(x)), x, y, np.ones(len(x)), 20, 16)
    mask = events.find_hot_pixels([EVENTS, busy[:999], busy[999:]])
    assert {(x, y) for y, x in np.argwhere(mask)} == set(hot)
    assert len(events.drop_pixels(busy, mask)) == 300 * len(line)
