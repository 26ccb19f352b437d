"""Random leak-free networks with whole weights, which TrueNorth must carry exactly."""

from itertools import pairwise

import nir
import numpy as np

STEPS = 90


def integrate_and_fire(shape, threshold, reset=0.0):
    ones = np.ones(shape)
    return nir.IF(r=ones, v_threshold=ones * threshold, v_reset=ones * reset)


def leaky(shape, threshold, tau, rest=0.0, reset=0.0):
    """At dt = 1 an input adds itself to the voltage. With tau = 1 nothing is kept."""
    ones = np.ones(shape)
    return nir.LIF(
        tau=ones * tau,
        r=ones * tau,
        v_leak=ones * rest,
        v_threshold=ones * threshold,
        v_reset=ones * reset,
    )


def graph(nodes, edges, **metadata):
    return nir.NIRGraph(nodes, edges, metadata={"dt": 1.0} | metadata, type_check=False)


def chain(shape, *steps, **metadata):
    """An input, then the nodes in a row, named n0, n1 and so on."""
    nodes = {"input": nir.Input(np.array(shape, ndmin=1))}
    nodes |= {f"n{place}": node for place, node in enumerate(steps)}
    nodes["output"] = nir.Output(np.array(steps[-1].v_threshold.shape))
    return graph(nodes, list(pairwise(nodes)), **metadata)


def random_network(seed):
    """A graph, its input and its spiking nodes: wide layers, skips, loops, biases and delays."""
    rng = np.random.default_rng(seed)
    sizes = {"input": int(rng.choice([3, 20, 70, 300]))}
    nodes, edges = {"input": nir.Input(np.array([sizes["input"]]))}, []
    reset = str(rng.choice(["value", "value", "subtract", "subtract-late"]))
    unit = rng.choice([1.0, 0.25, 3.0])

    def link(source, target, top, most, delay):
        name, shape = f"{source}-{target}-{len(nodes)}", (sizes[target], sizes[source])
        weight = rng.integers(-top, top + 2, shape) * (rng.random(shape) < most / shape[1])
        bias = rng.integers(-top, top + 1, shape[0]) * rng.choice([0, 0, 1, 1, 90])
        nodes[name] = nir.Affine(weight * unit, bias * unit)
        nodes[f"{name}-delay"] = nir.Delay(np.broadcast_to(delay, shape[0]) * 1.0)
        edges.extend([(source, name), (name, f"{name}-delay"), (f"{name}-delay", target)])

    for layer in range(rng.integers(1, 5)):
        name, earlier = f"layer{layer}", list(sizes)
        size = sizes[name] = int(rng.choice([1, 7, 40, 40, 270, 400]))
        top = int(rng.choice([1, 2, 4, 8, 30]))
        threshold = (rng.integers(1, 5 * top + 1, size) + 0.5 * rng.integers(2)) * unit
        if rng.random() < 0.3:
            nodes[name] = leaky(size, threshold, tau=1)
        else:
            nodes[name] = integrate_and_fire(size, threshold, rng.integers(-2, 2) * unit)
        delays = [0, 0, 1, 14, 15, 16, 31, 47, rng.choice([0, 3, 20], size)]
        most = 300 if size <= 7 else rng.choice([5, 40])
        link(earlier[-1], name, top, most, delays[rng.integers(len(delays))])
        if rng.random() < 0.5:
            link(str(rng.choice(earlier)), name, top, 10, delays[rng.integers(len(delays))])
        if rng.random() < 0.3:
            link(name, name, top, 8, rng.choice([1, 1, 20]))
    nodes["output"] = nir.Output(np.array([size]))
    edges.append((name, "output"))
    spikes = rng.random((STEPS, sizes["input"])) < rng.choice([0.05, 0.3, 0.9])
    return graph(nodes, edges, reset=reset), spikes.astype(int), list(sizes)[1:]
