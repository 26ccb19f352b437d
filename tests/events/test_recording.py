import numpy as np
import pytest
from event_files import random_events

from neuro_hw import Events, InputError


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t": [2, 1]}, "Sort the events"),
        ({"t": [0.5, 1]}, "whole microseconds"),
        ({"t": [0, np.nan]}, "nan"),
        ({"x": [0, 4]}, "outside the 4x3 sensor"),
        ({"y": [-1, 0]}, "outside"),
        ({"x": [0, 2**32]}, "outside"),
        ({"p": [0, 2]}, "0/1 or -1/1"),
        ({"p": [0, -1]}, "ambiguous"),
        ({"p": [1]}, "equally long"),
        ({"width": 0}, "not possible"),
        ({"x": ["a", "b"]}, "numbers"),
    ],
)
def test_bad_events_are_refused(change, message):
    good = {"t": [1, 2], "x": [0, 3], "y": [0, 2], "p": [0, 1], "width": 4, "height": 3}
    with pytest.raises(InputError, match=message):
        Events(**good | change)


@pytest.mark.parametrize("p", [[0, 1], [-1, 1], [False, True], [0.0, 1.0]])
def test_polarity_becomes_zero_or_one(p):
    assert Events([1, 2], [0, 0], [0, 0], p, 1, 1).p.tolist() == [0, 1]


def test_slices_join_to_the_whole():
    events = random_events()
    assert Events.join([events[:50], events[50:50], events[50:]]) == events
    assert len(events[events.p == 1]) == events.p.sum()


def test_structured_arrays_are_sorted_and_sized_with_notes():
    array = np.array([(5, 2, 20, True), (1, 3, 10, False)], "i2,i2,i8,?")
    array.dtype.names = "x", "y", "t", "p"
    events = Events.from_structured(array)
    assert events == Events([10, 20], [1, 5], [3, 2], [0, 1], 6, 4)
    assert len(events.notes) == 2
    assert Events.from_structured(events.to_structured(), 9, 9).notes == ()
