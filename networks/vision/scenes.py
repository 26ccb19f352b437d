"""Scenes whose motion and depth are known, as the simulated event camera sees them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from neuro_hw.events import Events
from neuro_hw.events.camera import Camera
from neuro_hw.networks.vision.circuit import Size

Picture = Callable[[np.ndarray, np.ndarray], np.ndarray]  # brightness, 0 to 1, at real x and y

CAMERA = Camera(threshold=0.3, mismatch=0.05, refractory_us=100, noise_hz=0.2)
CONTRAST = 1.0  # from the darkest to the brightest, in log intensity
EDGE_WIDTH = 1.5  # pixels over which the lens spreads an edge
PIXELS_PER_FRAME = 0.25


def _soft(depth: np.ndarray) -> np.ndarray:
    """Brightness at a signed distance inside a bright shape."""
    return np.clip(depth / EDGE_WIDTH + 0.5, 0, 1)


def _along(x: np.ndarray, y: np.ndarray, degrees: float) -> np.ndarray:
    cosine, sine = velocity(1, degrees)
    return x * cosine + y * sine


def velocity(speed: float, degrees: float) -> tuple[float, float]:
    """Angles turn from x towards y, which is clockwise in a picture."""
    return speed * math.cos(math.radians(degrees)), speed * math.sin(math.radians(degrees))


def bars(degrees: float, period: float) -> Picture:
    """Parallel bars, half of each period wide, whose normal points `degrees` from x towards y."""
    return lambda x, y: _soft(np.abs(_along(x, y, degrees) % period - period / 2) - period / 4)


def polygon(sides: int, radius: float, centre: tuple[float, float], degrees: float = 0) -> Picture:
    """A regular polygon round a circle of `radius`. One side's normal points to `degrees`."""

    def picture(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        normals = degrees + np.arange(sides) * 360 / sides
        reach = [_along(x - centre[0], y - centre[1], normal) for normal in normals]
        return _soft(radius - np.max(reach, axis=0))

    return picture


def dots(pitch: float, density: float, seed: int) -> Picture:
    """Random square dots, `pitch` pixels wide, that cover the share `density` of the plane."""
    tile = 512
    lit = (np.random.default_rng(seed).random((tile, tile)) < density).astype(np.float64)

    def cells(position: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        border = np.rint(position / pitch).astype(np.int64)
        return (border - 1) % tile, border % tile, _soft(position - border * pitch)

    def picture(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        (left, right, across), (top, bottom, down) = cells(x), cells(y)
        upper = lit[top, left] * (1 - across) + lit[top, right] * across
        lower = lit[bottom, left] * (1 - across) + lit[bottom, right] * across
        return upper * (1 - down) + lower * down

    return picture


def film(
    picture: Picture,
    motion: tuple[float, float],
    size: Size,
    seconds: float,
    camera: Camera = CAMERA,
) -> Events:
    """The events of a picture that slides past at `motion`, which is (vx, vy) in px/s."""
    y, x = np.mgrid[: size[1], : size[0]].astype(np.float64)
    count = max(1, math.ceil(math.hypot(*motion) * seconds / PIXELS_PER_FRAME))
    frames = (
        np.exp(CONTRAST * (picture(x - motion[0] * t, y - motion[1] * t) - 1))
        for t in np.linspace(0, seconds, count + 1)
    )
    return camera.record(frames, count / seconds)


def moving_polygon(sides: int, slant: float, speed: float, degrees: float) -> Events:
    """A polygon that crosses 16 pixels of a 48×48 sensor, with one side `slant` off its heading."""
    x, y = velocity(-8, degrees)
    picture = polygon(sides, 9 if sides > 3 else 7, (24 + x, 24 + y), degrees + slant)
    return film(picture, velocity(speed, degrees), (48, 48), 16 / speed)


def labelled(events: Events, disparity: float | np.ndarray) -> pd.DataFrame:
    """Left events with the disparity of their pixels."""
    values = np.broadcast_to(disparity, (events.height, events.width))[events.y, events.x]
    return pd.DataFrame({"t": events.t, "x": events.x, "y": events.y, "disparity": values})


def stereogram(
    size: Size,
    far: int,
    near: int,
    motion: tuple[float, float],
    seconds: float,
    pitch: float = 3,
    camera: Camera = CAMERA,
) -> tuple[Events, Events, np.ndarray]:
    """Sliding random dots, with a window in the middle that only two eyes can see to be nearer.

    Returns the left events, the right events and the disparity at each left pixel, which is NaN
    where the right camera cannot see the same point.
    """
    width, height = size
    y, x = np.mgrid[:height, :width]
    window = (abs(x - (width + near) / 2) < width / 4) & (abs(y - height / 2) < max(height / 3, 10))
    in_right = np.roll(window, -near, axis=1)
    pattern = dots(pitch, 0.5, camera.seed)
    offset = 100 * pitch  # the nearer plane shows another part of the pattern

    def left(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return pattern(x, y + offset * window)

    def right(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return pattern(x + np.where(in_right, near, far), y + offset * in_right)

    truth = np.where(window, near, far).astype(np.float64)
    truth[(x < truth) | (x - truth >= width) | (~window & np.roll(in_right, far, axis=1))] = np.nan
    other = replace(camera, seed=camera.seed + 1)
    return (
        film(left, motion, size, seconds, camera),
        film(right, motion, size, seconds, other),
        truth,
    )
