"""Prints the experiments of docs/training.md: `training.py [accuracy] [energy] [time] [nmnist]`.

The last needs NEURO_HW_DATA. All are seeded.
"""

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from neuro_hw.training import Tuned, tune

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import training_tasks as tasks

SEEDS = range(3)
CHIPS = ("loihi", "truenorth")
Rows = Iterator[tuple[object, ...]]


@cache
def shapes(seed: int) -> tuple[Any, Any]:
    return tasks.moving_shapes(480, 2 * seed), tasks.moving_shapes(400, 2 * seed + 1)


@cache
def in_float(kind: str, seed: int) -> Any:
    return tasks.trained_in_float(tasks.untrained(kind, seed), *shapes(seed), seed).graph


def tuned(kind: str, seed: int, chip: str, **settings: Any) -> Tuned:
    train, test = shapes(seed)
    settings |= {"batch_size": 32, "steps": tasks.STEPS, "seed": seed}
    return tune(in_float(kind, seed), train, chip, held_out=test, **settings)


def percent(runs: list[Tuned], which: str) -> str:
    return ", ".join(f"{100 * getattr(each, which).accuracy:.2f}" for each in runs)


def accuracy() -> Rows:
    yield "Network", "Chip", "Float (%)", "Chip, as compiled (%)", "Chip, tuned (%)"
    for kind in ("dense", "conv"):
        for chip in CHIPS:
            runs = [tuned(kind, seed, chip, epochs=3) for seed in SEEDS]
            yield kind, chip, *(percent(runs, each) for each in ("reference", "before", "after"))


def energy() -> Rows:
    yield "Chip", "Before (%)", "After (%)", "Before (nJ)", "After (nJ)"
    for chip in CHIPS:
        runs = [tuned("dense", s, chip, **tasks.FRUGAL) for s in SEEDS]
        joules = (
            ", ".join(f"{1e9 * getattr(each, which).dynamic_energy:.0f}" for each in runs)
            for which in ("before", "after")
        )
        yield chip, percent(runs, "before"), percent(runs, "after"), *joules


def time() -> Rows:
    yield "Time constants", "Accuracy (%)", "Mean (%)", "Spikes a sample"
    data = [(tasks.flickers(320, 2 * seed), tasks.flickers(200, 2 * seed + 1)) for seed in SEEDS]
    variants: dict[str, dict[str, Any]] = {
        "uniform, fixed": {},
        "drawn, fixed": {"spread": 0.7},
        "uniform, learnt by layer": {"time_constants": "layer"},
        "drawn, learnt by neuron": {"spread": 0.7, "time_constants": "neuron"},
    }
    for name, settings in variants.items():
        runs = [
            tasks.trained_in_float(
                tasks.untrained_for_time(s), *data[s], s, 24, steps=2 * tasks.STEPS, **settings
            )
            for s in SEEDS
        ]
        mean = 100 * np.mean([each.after.accuracy for each in runs])
        spikes = ", ".join(f"{each.after.spikes:.0f}" for each in runs)
        yield name, percent(runs, "after"), f"{mean:.1f}", spikes


def nmnist() -> Rows:
    yield "Network", "Right, of 25", "Output error"
    result = tasks.tuned_sinabs(Path(os.environ["NEURO_HW_DATA"]))
    for name in ("reference", "before", "after"):
        score = getattr(result, name)
        yield name, round(25 * score.accuracy), f"{score.output_error:.1%}"


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (accuracy, energy, time, nmnist)}
    for chosen in sys.argv[1:] or ["accuracy", "energy", "time"]:
        print(f"\n{chosen}")
        for row in experiments[chosen]():
            print("|", " | ".join(map(str, row)), "|", flush=True)
