"""Loops over events that cannot be written as array operations."""

import numpy as np

from neuro_hw.jit import kernel


@kernel
def supported(
    t: np.ndarray, x: np.ndarray, y: np.ndarray, last: np.ndarray, window: int
) -> np.ndarray:
    """Whether a neighbour fired within `window`. `last` has a border, so edges need no test."""
    keep = np.empty(len(t), np.bool_)
    for event in range(len(t)):
        row, column = y[event] + 1, x[event] + 1
        latest = max(last[row, column - 1], last[row, column + 1])
        for beside in range(column - 1, column + 2):
            latest = max(latest, last[row - 1, beside], last[row + 1, beside])
        keep[event] = latest >= t[event] - window
        last[row, column] = t[event]
    return keep


@kernel
def level_crossings(heights: np.ndarray, slack: float) -> np.ndarray:
    """Falls and rises (steps, 2, size) of a whole-number level that follows `heights` from 0."""
    steps, size = heights.shape
    fired = np.zeros((steps, 2, size), np.bool_)
    level = np.zeros(size)
    for step in range(steps):
        for index in range(size):
            gap = heights[step, index] - level[index]
            if abs(gap) + slack >= 1:
                fired[step, 1 if gap > 0 else 0, index] = True
                level[index] += 1 if gap > 0 else -1
    return fired
