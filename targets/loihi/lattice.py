"""Finds the quantum of which all of a population's weights are whole multiples, if there is one."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

FILE_NOISE = 3e-7  # relative; a few roundings to float32, in which networks are usually saved
FLOAT_NOISE = 1e-12


@dataclass(frozen=True)
class Lattice:
    quantum: float
    levels: int  # the largest value, in quanta
    error: float  # the furthest that a value lies off it, relative to that value

    @property
    def perfect(self) -> bool:
        return self.error <= FLOAT_NOISE


def find_lattice(arrays: Iterable[np.ndarray], max_levels: int) -> Lattice | None:
    parts = [np.zeros(1)]
    for array in arrays:
        # Trained weights give themselves away in a sample, which saves sorting them all.
        if array.size > 8 * max_levels and len(np.unique(array.flat[: 8 * max_levels])) > (
            4 * max_levels
        ):
            return None
        parts.append(np.unique(np.abs(array)))
    values = np.unique(np.concatenate(parts))[1:]
    if not len(values):
        return Lattice(1.0, 0, 0.0)
    return _fit(values, max_levels, FLOAT_NOISE) or _fit(values, max_levels, FILE_NOISE)


def _fit(values: np.ndarray, max_levels: int, tolerance: float) -> Lattice | None:
    """Divide the smallest of the sorted values further for as long as another does not fit."""
    quantum = float(values[0])
    while values[-1] < (max_levels + 0.5) * quantum:
        ratios = values / quantum
        errors = np.abs(ratios - np.round(ratios)) / ratios
        if errors.max() <= tolerance:
            return Lattice(quantum, round(ratios[-1]), float(errors.max()))
        misfit = float(ratios[np.argmax(errors > tolerance)])
        room = int(max_levels / ratios[-1])
        for limit in (2**power for power in range(1, room.bit_length() + 1)):
            fraction = Fraction(misfit).limit_denominator(limit)
            if abs(fraction - misfit) <= tolerance * misfit and fraction.denominator > 1:
                quantum /= fraction.denominator
                break
        else:
            return None
    return None
