"""Event-camera data: reading, filtering and simulating it."""

from neuro_hw.events.camera import Camera
from neuro_hw.events.filters import (
    BackgroundFilter,
    crop,
    downsample,
    drop_pixels,
    find_hot_pixels,
    window,
)
from neuro_hw.events.reading import EventFile, read_events, read_input, stream_events
from neuro_hw.events.recording import Events

__all__ = [
    "BackgroundFilter",
    "Camera",
    "EventFile",
    "Events",
    "crop",
    "downsample",
    "drop_pixels",
    "find_hot_pixels",
    "read_events",
    "read_input",
    "stream_events",
    "window",
]
