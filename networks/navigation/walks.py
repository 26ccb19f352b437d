"""Simulated motion, as input tables with `true_*` columns. A rate holds until the next row."""

from __future__ import annotations

import numpy as np
import pandas as pd

ROW_SECONDS = 0.02


def head_turns(seconds: float, peak_rate: float = 6.0, seed: int = 0) -> pd.DataFrame:
    """Smooth turns to either side, as `t,omega,true_heading`."""
    t = _times(seconds)
    omega = peak_rate * smooth_noise(t, 0.4, np.random.default_rng(seed))
    return pd.DataFrame({"t": t, "omega": omega, "true_heading": _integral(omega)})


def wander(
    seconds: float,
    speed: float = 0.3,
    arena: float | None = None,
    drift: tuple[float, float] = (0.0, 0.0),
    seed: int = 0,
) -> pd.DataFrame:
    """A winding walk at `speed` m/s plus a steady `drift`, as `t,vx,vy,true_x,true_y`.

    With `arena`, it bounces off the walls of a square that many metres wide round the origin.
    """
    t, random = _times(seconds), np.random.default_rng(seed)
    course = random.uniform(0, 2 * np.pi) + _integral(3 * smooth_noise(t, 0.5, random))
    path = _integral(speed * np.column_stack([np.cos(course), np.sin(course)]) + drift)
    if arena:
        path = np.abs((path - arena / 2) % (2 * arena) - arena) - arena / 2
    vx, vy = np.diff(path, axis=0, append=path[-1:]).T / ROW_SECONDS
    return pd.DataFrame({"t": t, "vx": vx, "vy": vy, "true_x": path[:, 0], "true_y": path[:, 1]})


def smooth_noise(t: np.ndarray, scale: float, random: np.random.Generator) -> np.ndarray:
    """Values within ±1 that change over about `scale`, for t from 0."""
    knots = random.uniform(-1, 1, int(t[-1] / scale) + 2)
    return np.interp(t / scale, np.arange(len(knots)), knots)


def _times(seconds: float) -> np.ndarray:
    return np.arange(round(seconds / ROW_SECONDS) + 1) * ROW_SECONDS


def _integral(rates: np.ndarray) -> np.ndarray:
    return (rates.cumsum(axis=0) - rates) * ROW_SECONDS
