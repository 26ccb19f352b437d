"""An event-camera simulator: frames in, the events that a sensor would have sent out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Real

import numpy as np

from neuro_hw.errors import InputError
from neuro_hw.events.recording import Events
from neuro_hw.limits import check

DARK = 1e-3  # added before the logarithm, as a share of white, so that black stays finite
LUMA = np.array([0.299, 0.587, 0.114])
MAX_EVENTS_PER_FRAME = 100_000_000
_RANGES = {
    "threshold": (0.01, 10),
    "mismatch": (0, 1),
    "refractory_us": (0, 1e9),
    "noise_hz": (0, 1e6),
    "hot_pixels": (0, 1e9),
    "hot_pixel_hz": (0, 1e6),
    "seed": (0, math.inf),
}


@dataclass(frozen=True)
class Camera:
    """A sensor whose pixels fire when their log intensity has moved since their last event."""

    threshold: float = 0.2  # in the natural logarithm of intensity
    mismatch: float = 0.0  # standard deviation of each pixel's log threshold, ON and OFF apart
    refractory_us: float = 0.0  # the least time between two changes that a pixel reports
    noise_hz: float = 0.0  # background events per pixel and second
    hot_pixels: int = 0
    hot_pixel_hz: float = 100.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, Real) or not low <= float(value) <= high:
                raise InputError(f"The camera's {name} is {value!r}. Give {low:g} to {high:g}.")

    def record(self, frames: Iterable[np.ndarray], fps: float) -> Events:
        """The events for frames of linear intensity, the first of which is taken at t = 0.

        A frame is (height, width) or RGB (height, width, 3). White is 1, or for 8- and 16-bit
        integers the largest value. Log intensity is taken to move linearly between frames.
        """
        return Events.join(list(self.stream(frames, fps)))

    def stream(self, frames: Iterable[np.ndarray], fps: float) -> Iterator[Events]:
        """As `record`, with one chunk for each frame after the first."""
        if not isinstance(fps, Real) or not 1e-3 <= fps <= 1e6:
            raise InputError(f"fps is {fps!r}. Give 0.001 to 1,000,000 frames a second.")
        pixels = None
        levels = itertools.starmap(_log_intensity, enumerate(frames))
        for number, (before, after) in enumerate(itertools.pairwise(levels)):
            if after.shape != before.shape:
                raise InputError(
                    f"Frame {number + 1} has the shape {after.shape}, but those before it have "
                    f"{before.shape}. Give frames of one size."
                )
            pixels = pixels or _Pixels(self, before)
            yield pixels.watch(before, after, number * 1e6 / fps, (number + 1) * 1e6 / fps)
        if pixels is None:
            raise InputError("An event camera sees only change. Give it at least two frames.")


def _log_intensity(number: int, frame: np.ndarray) -> np.ndarray:
    image = np.asarray(frame)
    colour = image.ndim == 3 and image.shape[2] in (3, 4)
    if image.dtype.kind not in "buif" or not image.size or not (colour or image.ndim == 2):
        raise InputError(
            f"Frame {number} holds {image.dtype} of shape {image.shape}. Give a sequence of "
            "numeric frames, each (height, width) or (height, width, 3)."
        )
    white = np.iinfo(image.dtype).max if image.dtype in (np.uint8, np.uint16) else 1
    grey = (image[..., :3] @ LUMA if colour else image.astype(np.float64)) / white
    if not 0 <= grey.min() <= grey.max() < math.inf:
        raise InputError(
            f"Frame {number} has negative or non-finite values. Give intensities, not their logs."
        )
    return np.log(grey + DARK)


Burst = tuple[np.ndarray, np.ndarray, np.ndarray]  # time, flat pixel, polarity


class _Pixels:
    """What each pixel remembers from frame to frame."""

    def __init__(self, camera: Camera, first: np.ndarray) -> None:
        self._camera = camera
        self._random = np.random.default_rng(int(camera.seed))
        spread = np.exp(camera.mismatch * self._random.standard_normal((2, first.size)))
        self._off, self._on = np.maximum(camera.threshold * spread, _RANGES["threshold"][0])
        self._hot = self._random.permutation(first.size)[: int(camera.hot_pixels)]
        self._reference = first.flatten()
        self._ready = np.zeros(first.size)

    def watch(self, before: np.ndarray, after: np.ndarray, start: float, stop: float) -> Events:
        camera, seconds = self._camera, (stop - start) / 1e6
        noise = seconds * (camera.noise_hz * after.size + camera.hot_pixel_hz * len(self._hot))
        expected = noise + np.abs(after - before).sum() / camera.threshold
        cure = "Raise the threshold or the frame rate, or lower the noise."
        check(expected, MAX_EVENTS_PER_FRAME, "The number of events in one frame", cure)
        bursts = [
            *self._changes(before.ravel(), after.ravel(), start, stop),
            *self._noise(start, stop),
        ]
        time, pixel, polarity = map(np.concatenate, zip(*bursts, strict=True))
        order = np.argsort(time, kind="stable")
        height, width = after.shape
        y, x = np.divmod(pixel[order], width)
        return Events(time[order].astype(np.int64), x, y, polarity[order], width, height)

    def _beyond(self, level: np.ndarray, pixel: np.ndarray | slice) -> np.ndarray:
        change = level - self._reference[pixel]
        return (change >= self._on[pixel]) | (-change >= self._off[pixel])

    def _changes(
        self, before: np.ndarray, after: np.ndarray, start: float, stop: float
    ) -> Iterator[Burst]:
        """Round by round, the next event of every pixel that still has one before `stop`."""
        everywhere = slice(None)
        pixel = np.flatnonzero(self._beyond(before, everywhere) | self._beyond(after, everywhere))
        while len(pixel := pixel[self._ready[pixel] <= stop]):
            slope = (after[pixel] - before[pixel]) / (stop - start)
            time = np.maximum(self._ready[pixel], start)
            level = before[pixel] + slope * (time - start)
            overdue = self._beyond(level, pixel)  # it crossed while the pixel was refractory
            crosses = ~overdue & self._beyond(after[pixel], pixel)
            goal = self._reference[pixel] + np.where(slope > 0, self._on[pixel], -self._off[pixel])
            time[crosses] += (goal - level)[crosses] / slope[crosses]
            level[crosses] = goal[crosses]
            pixel, time, level = (each[overdue | crosses] for each in (pixel, time, level))
            yield np.minimum(time, stop), pixel, (level > self._reference[pixel]).astype(np.int8)
            self._reference[pixel] = level
            self._ready[pixel] = time + self._camera.refractory_us

    def _noise(self, start: float, stop: float) -> Iterator[Burst]:
        random, seconds, size = self._random, (stop - start) / 1e6, len(self._ready)
        count = random.poisson(self._camera.noise_hz * size * seconds)
        polarity = random.integers(0, 2, count, np.int8)
        yield random.uniform(start, stop, count), random.integers(0, size, count), polarity
        counts = random.poisson(self._camera.hot_pixel_hz * seconds, len(self._hot))
        hot = np.repeat(self._hot, counts)
        yield random.uniform(start, stop, len(hot)), hot, np.ones(len(hot), np.int8)
