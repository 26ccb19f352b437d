"""Event-camera data: reading, filtering and simulating it."""

from neuro_hw.events.filters import (
    BackgroundFilter,
    crop,
    downsample,
    drop_pixels,
    find_hot_pixels,
    window,
)
from neuro_hw.events.reading import EventFile, read_events, stream_events
from neuro_hw.events.recording import Events

__all__ = [
    "BackgroundFilter",
    "EventFile",
    "Events",
    "crop",
    "downsample",
    "drop_pixels",
    "find_hot_pixels",
    "read_events",
    "stream_events",
    "window",
]
