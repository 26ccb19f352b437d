"""Small NIR files that claim far more than they hold."""

import h5py
import nir
import numpy as np

from neuro_hw.conformance.graphs import chain, delay, gate


def claiming(path, shape, wait=0.0):
    """A layer of any shape behind a delay, with single numbers as parameters."""
    network = chain(1, wait=delay(wait), cells=gate(1, dt=1e-3))
    network.metadata = {"dt": 1e-3}
    nir.write(path, network)
    with h5py.File(path, "a") as file:
        for name in ("input", "output"):
            del file[f"node/nodes/{name}/shape"]
            file[f"node/nodes/{name}/shape"] = np.atleast_1d(shape)


def unwritten(path, size):
    """Its parameters are arrays that were declared and never written, so they take no room."""
    claiming(path, size)
    with h5py.File(path, "a") as file:
        cells = file["node/nodes/cells"]
        for name in ("tau", "r", "v_leak", "v_threshold"):
            del cells[name]
            cells.create_dataset(name, (size,), "f4", chunks=(2**20,), fillvalue=1)


def nested(path, depth):
    claiming(path, 1)
    with h5py.File(path, "a") as file:
        file.move("node", "innermost")
        group = file.create_group("node")
        for level in range(depth):
            nodes = group.create_group("nodes")
            group["type"], group["edges"] = "NIRGraph", [["input", "inner"], ["inner", "output"]]
            for name in ("input", "output"):
                nodes[f"{name}/type"], nodes[f"{name}/shape"] = name.title(), [1]
            if level < depth - 1:
                group = nodes.create_group("inner")
        nodes["inner"] = file["innermost"]
        del file["innermost"]
        file["node/metadata/dt"] = 1e-3
