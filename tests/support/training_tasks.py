"""Small event-camera tasks, and untrained networks for them."""

import nir
import numpy as np

import neuro_hw as nh
from neuro_hw.events.camera import Camera
from neuro_hw.networks.vision import scenes
from neuro_hw.training import tune

DT = 1e-3
STEPS = 30
SIDE = 10
CLASSES = 4


def drifting_dots(count, seed):
    """Random dots that drift one of four ways, give or take 25°, before a noisy sensor."""
    rng = np.random.default_rng(seed)
    picture = scenes.dots(3, 0.3, seed)
    samples, labels = [], np.arange(count) % CLASSES
    for label in labels:
        motion = scenes.velocity(rng.uniform(150, 250), 90 * label + rng.uniform(-25, 25))
        left, top = rng.uniform(0, 1000, 2)
        camera = Camera(threshold=0.4, mismatch=0.1, noise_hz=10, seed=int(rng.integers(2**31)))

        def view(x, y, left=left, top=top):
            return picture(x + left, y + top)

        samples.append(scenes.film(view, motion, (SIDE, SIDE), STEPS * DT, camera))
    return nh.Dataset.of(samples, labels)


def lif(shape, tau):
    """A weight of 1 reaches the threshold."""
    ones = np.ones(shape)
    return nir.LIF(tau=ones * tau * DT, r=ones * tau, v_leak=ones * 0, v_threshold=ones)


def cuba(shape, tau_syn, tau_mem):
    ones = np.ones(shape)
    taus = {"tau_syn": ones * tau_syn * DT, "tau_mem": ones * tau_mem * DT}
    return nir.CubaLIF(**taus, r=ones * tau_mem, v_leak=ones * 0, v_threshold=ones, w_in=ones)


def untrained(kind, seed):
    """A convolution of "lif" or "cuba" neurons, and a dense layer of LIF neurons."""
    rng = np.random.default_rng(seed)
    shape = (8, 4, 4)
    kernel = rng.normal(0.02, 0.25, (8, 2, 4, 4))
    graph = nir.NIRGraph.from_list(
        nir.Conv2d((SIDE, SIDE), kernel, 2, 0, 1, 1, np.zeros(8)),
        lif(shape, 5) if kind == "lif" else cuba(shape, 3, 4),
        nir.Flatten({"input": np.array(shape)}, 0),
        nir.Linear(rng.normal(0.02, 0.1, (CLASSES, 128))),
        lif(CLASSES, 10),
    )
    graph.metadata["dt"] = DT
    return graph


def trained_in_float(graph, train, test, seed, epochs=10, **settings):
    settings = {"learning_rate": 0.1, "time_constants": "fixed", **settings}
    return tune(
        graph, train, None, held_out=test, epochs=epochs, seed=seed, steps=STEPS, **settings
    )
