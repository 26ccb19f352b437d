"""Networks small enough to count by hand."""

import nir
import numpy as np

from neuro_hw.cost.usage import Usage


def neurons(size, threshold=0.5):
    """With dt = 1 ms, each adds its input to v and never leaks."""
    return nir.IF(r=np.full(size, 1000.0), v_threshold=np.full(size, threshold))


def chain(inputs, **nodes):
    nodes = {"input": nir.Input(np.atleast_1d(inputs)), **nodes}
    last = list(nodes.values())[-1]
    nodes["output"] = nir.Output(last.output_type["output"])
    edges = list(zip(list(nodes), list(nodes)[1:], strict=False))
    return nir.NIRGraph(nodes, edges, metadata={"dt": 1e-3}, type_check=False)


def two_layers(hidden="hidden"):
    """Input 0 fires hidden 0 and 1, input 1 fires hidden 2; hidden 0 and 2 each fire a class."""
    first = np.array([[1.0, 0], [1, 0], [0, 1]])
    second = np.array([[1.0, 0, 0], [0, 0, 1]])
    layers = {"w1": nir.Linear(first), hidden: neurons(3), "w2": nir.Linear(second)}
    return chain(2, **layers, classes=neurons(2))


def pulses(*channels, steps=10):
    """One spike a step, on each of the channels in turn."""
    raster = np.zeros((steps, 2))
    raster[np.arange(len(channels)), channels] = 1
    return raster


def rounded_on_a_chip(hidden="hidden"):
    """Leaky, with weights that no chip holds exactly, and an input on which that shows."""
    rng = np.random.default_rng(0)
    ones = np.ones(60)
    leaky = nir.LIF(tau=0.013 * ones, r=13 * ones, v_leak=0 * ones, v_threshold=ones)
    graph = chain(30, weights=nir.Linear(rng.normal(0.03, 0.2, (60, 30))), **{hidden: leaky})
    return graph, rng.random((200, 30)) < 0.2


def usage(steps, tiles, layers=("layer",), timing=((0, 0, 0, 0),) * 3, **columns):
    """One row a core unless `core` says otherwise. Columns that are left out are zero."""
    columns.setdefault("core", range(len(tiles)))
    names = ("layer", "neurons", "synaptic_events", "spikes", "messages", "hops_x", "hops_y")
    columns = dict.fromkeys(names, [0] * len(columns["core"])) | columns
    arrays = {name: np.array(values) for name, values in columns.items()}
    return Usage(steps, layers, np.array(tiles), timing=np.array(timing, float), **arrays)
