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
