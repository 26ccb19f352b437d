"""Prints the figures in docs/flow.md and docs/stereo.md.

    python benchmarks/vision_accuracy.py [flow] [speed] [orchard] [stereo] [cores]

The real recordings are read from the folder that NEURO_HW_DATA names, and left out without it.
"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import neuro_hw as nh
from neuro_hw.events import Camera
from neuro_hw.networks.vision import scenes
from neuro_hw.networks.vision.circuit import Velocity, flow_errors
from neuro_hw.networks.vision.orchard import share_in_tune
from neuro_hw.networks.vision.stereo import compare_with_labels

DATA = Path(os.environ["NEURO_HW_DATA"]) if os.environ.get("NEURO_HW_DATA") else None
SHAPES = {
    "square, face on": (4, 0),
    "diamond": (4, 45),
    "disc": (40, 0),
    "square, turned by 20°": (4, 20),
    "triangle": (3, 0),
}
MOTIONS = [(40, 0), (60, 20), (80, 45), (113, 180), (140, 110), (226, 270), (280, 200)]


def rows_of(name: str, recording: object, **settings: object) -> pd.DataFrame:
    chunks = nh.Pipeline(name, settings=settings).chunks(recording)
    return pd.concat([chunk.table for chunk in chunks])


def spin(x: np.ndarray, y: np.ndarray) -> Velocity:
    """The rotation that was fitted to the pipe."""
    return 2.22 * (128 - y), 2.22 * (x - 148)


def off_centre(table: pd.DataFrame) -> pd.DataFrame:
    return table[np.hypot(table["x"] - 148, table["y"] - 128) >= 40]


def medians(errors: pd.DataFrame) -> str:
    return (
        f"speed {(errors['speed'] - 1).abs().median():.1%}, "
        f"direction {errors['direction'].median():.1f}°, endpoint {errors['endpoint'].median():.1%}"
    )


def flow() -> None:
    for compact in (False, True) if DATA else ():
        pipe = rows_of("flow", DATA / "flow/pipe.csv", compact=compact)
        boxes = rows_of("flow", DATA / "flow/boxes.aedat", compact=compact)
        print(f"compact={compact}")
        print(f"  pipe: {len(pipe):,} estimates, {medians(flow_errors(off_centre(pipe), spin))}")
        print(f"  boxes: {len(boxes):,} estimates, median vx {boxes['vx'].median():.1f} px/s")
    for pace in (20, 50, 100, 200, 500, 1000):
        errors = []
        for degrees in range(0, 360, 40):
            motion = scenes.velocity(pace, degrees)
            events = scenes.film(scenes.bars(degrees, 64), motion, (32, 32), 64 / pace)
            errors.append(flow_errors(rows_of("flow", events), motion))
        print(f"bars at {pace} px/s: {medians(pd.concat(errors))}")


def speed() -> None:
    if not DATA:
        return
    path = DATA / "flow/pipe.csv"
    events = nh.read_events(path)
    for name in ("flow", "flow-orchard"):
        nh.Pipeline(name).run()
        start = time.perf_counter()
        rows_of(name, path)
        print(f"{name}: {time.perf_counter() - start:.2f} s for {events.duration_us / 1e6:.2f} s")
    cuts = np.searchsorted(events.t, np.arange(events.t[0], events.t[-1] + 1001, 1000))
    delays = []
    with nh.Pipeline("flow").stream() as stream:
        stream.feed(events[:0])
        for chunk in map(slice, cuts, cuts[1:]):
            start = time.perf_counter()
            stream.feed(events[chunk])
            delays.append(1000 * (time.perf_counter() - start))
    median, worst = np.percentile(delays, (50, 99))
    print(f"flow, a 1 ms chunk: median {median:.2f} ms, 99th percentile {worst:.2f} ms")


def orchard() -> None:
    for layer in (1, 2):
        print(f"layer {layer}")
        pipeline = nh.Pipeline("flow-orchard", settings={"layer": layer})
        for name, shape in SHAPES.items():
            tables = [pipeline.run(scenes.moving_polygon(*shape, *each)).table for each in MOTIONS]
            truths = [scenes.velocity(*each) for each in MOTIONS]
            share = np.average(
                list(map(share_in_tune, tables, truths)), weights=list(map(len, tables))
            )
            print(f"  {name}: {share:.0%} in tune")
        if DATA:
            pipe = off_centre(rows_of("flow-orchard", DATA / "flow/pipe.csv", layer=layer))
            share = share_in_tune(pipe, spin)
            print(f"  pipe: {share:.0%} in tune, {medians(flow_errors(pipe, spin))}")


def stereo_scenes() -> Iterator[tuple[str, nh.Events, nh.Events, pd.DataFrame]]:
    if DATA:
        for name, size in (("boxes", (240, 180)), ("fan", (128, 128))):
            left, right = (
                nh.read_events(DATA / f"stereo/{name}_{eye}.csv", size=size)
                for eye in ("left", "right")
            )
            labels = DATA / "stereo/boxes_truth.csv"
            yield (
                name,
                left,
                right,
                pd.read_csv(labels) if name == "boxes" else scenes.labelled(left, 8),
            )
    for name, *scene in (
        ("random dots", (50, 20), 0.3, 3, scenes.CAMERA),
        ("fast, fine dots", (200, 0), 0.15, 2, Camera(0.2, 0.1, 300, noise_hz=1)),
        ("slow, noisy dots", (15, 8), 0.6, 4, Camera(0.3, 0.15, 300, noise_hz=2)),
    ):
        left, right, truth = scenes.stereogram((96, 72), 4, 12, *scene)
        yield name, left, right, scenes.labelled(left, truth)


def stereo() -> None:
    for name, left, right, labels in stereo_scenes():
        print(name)
        for cooperation in (True, False):
            pipeline = nh.Pipeline("stereo", settings={"cooperation": cooperation})
            answer = pipeline.run(left, right)
            answered, errors = compare_with_labels(answer.table, labels)
            _, raw = compare_with_labels(pipeline.circuit.raw_answers(answer.result), labels)
            print(
                f"  cooperation={cooperation}: {answered:.0%} answered, "
                f"{np.mean(errors <= 1.5):.1%} within 1.5 px, "
                f"{np.mean(errors <= 2):.1%} within 2 px; "
                f"output spikes {np.mean(raw <= 1.5):.0%} within 1.5 px"
            )


def cores() -> None:
    pipeline = nh.Pipeline("flow", "truenorth", size=(304, 240), settings={"compact": True})
    cost = pipeline.model.run(np.zeros((1, 2, 240, 304))).cost
    print(f"compact flow at 304×240: {cost.cores:,} TrueNorth cores")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (flow, speed, orchard, stereo, cores)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
