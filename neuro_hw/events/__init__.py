"""Event-camera data: reading, filtering and simulating it."""

from neuro_hw.events.recording import Events

__all__ = ["Events"]
