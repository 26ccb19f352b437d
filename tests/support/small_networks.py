"""A network whose output is easy to foresee, for tests of commands and sweeps."""

import nir
import numpy as np


def relay(size=3, name="neurons", dt=1e-3):
    """Each input spike makes its own neuron fire in the same step."""
    ones = np.ones(size)
    neurons = nir.LIF(tau=ones * 1e-3, r=ones, v_leak=0 * ones, v_threshold=ones / 2)
    nodes = {
        "input": nir.Input(np.array([size])),
        "weights": nir.Linear(np.eye(size)),
        name: neurons,
        "output": nir.Output(np.array([size])),
    }
    edges = [("input", "weights"), ("weights", name), (name, "output")]
    return nir.NIRGraph(nodes, edges, metadata={"dt": dt} if dt else {})


def labelled_samples(count, size=3, steps=20):
    """In each sample, the input that its label names is the busiest."""
    random = np.random.default_rng(0)
    labels = np.arange(count) % size
    samples = random.random((count, steps, size)) < 0.2
    samples[np.arange(count), :, labels] = True
    return list(samples.astype(np.int8)), labels.tolist()
