"""Cutting and cleaning events. Each filter gives the same events however they are chunked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from neuro_hw import limits
from neuro_hw.errors import InputError
from neuro_hw.events.recording import MAX_TIME_US, Events

MAX_FILTERED_PIXELS = 2**26
_NEIGHBOURS = [(dy, dx) for dy in range(3) for dx in range(3) if (dy, dx) != (1, 1)]


def crop(events: Events, x: int, y: int, width: int, height: int) -> Events:
    """The events in a rectangle, whose corner (x, y) becomes pixel (0, 0)."""
    if not (0 <= x < x + width <= events.width and 0 <= y < y + height <= events.height):
        raise InputError(
            f"A crop of {width}x{height} at x = {x}, y = {y} does not lie within the "
            f"{events.width}x{events.height} sensor. Move or shrink it."
        )
    kept = events[
        (events.x >= x) & (events.x < x + width) & (events.y >= y) & (events.y < y + height)
    ]
    return replace(kept, x=kept.x - x, y=kept.y - y, width=width, height=height)


def window(events: Events, start_us: float | None = None, stop_us: float | None = None) -> Events:
    """The events with start_us <= t < stop_us, on the recording's own clock."""
    low = 0 if start_us is None else np.searchsorted(events.t, start_us)
    high = len(events) if stop_us is None else np.searchsorted(events.t, stop_us)
    return events[low:high]


def downsample(events: Events, factor: int) -> Events:
    """Merge each square of factor × factor pixels into one. Every event is kept."""
    if not 1 <= factor <= max(events.size):
        raise InputError(f"The down-sampling factor must be from 1 to {max(events.size)}.")
    width, height = (-(-side // factor) for side in events.size)
    return replace(events, x=events.x // factor, y=events.y // factor, width=width, height=height)


def _padded_frame(events: Events, fill: int) -> np.ndarray:
    cure = "Check the sensor size, or crop first."
    limits.check(events.width * events.height, MAX_FILTERED_PIXELS, "The number of pixels", cure)
    return np.full((events.height + 2, events.width + 2), fill, np.int64)


class BackgroundFilter:
    """Drops an event unless one of the eight pixels around it fired in the last `window_us`.

    Call it on one chunk after another. It remembers when each pixel last fired.
    """

    def __init__(self, window_us: float = 10_000) -> None:
        if not 0 < window_us < MAX_TIME_US:
            raise InputError(f"The background filter's window must be above 0, not {window_us}.")
        self.window_us = round(window_us)
        self._last: np.ndarray | None = None

    def __call__(self, events: Events) -> Events:
        from neuro_hw.events.kernels import supported  # brings in numba

        if self._last is None:
            self._last = _padded_frame(events, np.iinfo(np.int64).min)
        elif self._last.shape != (events.height + 2, events.width + 2):
            raise InputError("The sensor size changed. Use one BackgroundFilter per recording.")
        return events[supported(events.t, events.x, events.y, self._last, self.window_us)]


def find_hot_pixels(
    events: Events | Iterable[Events], ratio: float = 10, least_events: int = 20
) -> np.ndarray:
    """A (height, width) mask of the pixels that fire `ratio` times as often as their neighbours.

    The measure is the second busiest neighbour, so a thin edge stays and a hot pair goes.
    """
    counts = None
    for chunk in [events] if isinstance(events, Events) else events:
        counts = _padded_frame(chunk, 0) if counts is None else counts
        np.add.at(counts.reshape(-1), (chunk.y + 1) * (chunk.width + 2) + chunk.x + 1, 1)
    if counts is None:
        raise InputError("Finding hot pixels needs at least one chunk of events.")
    own = counts[1:-1, 1:-1]
    y, x = np.nonzero(own >= max(least_events, 1))
    around = np.sort([counts[y + dy, x + dx] for dy, dx in _NEIGHBOURS], axis=0)
    hot = np.zeros(own.shape, bool)
    hot[y, x] = own[y, x] > ratio * around[-2]
    return hot


def drop_pixels(events: Events, mask: np.ndarray) -> Events:
    """The events of the pixels that a (height, width) mask does not mark."""
    if np.shape(mask) != (events.height, events.width):
        raise InputError(
            f"The mask has shape {np.shape(mask)}, but must be {events.height, events.width}."
        )
    return events[~np.asarray(mask, bool)[events.y, events.x]]
