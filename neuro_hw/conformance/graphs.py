"""Shorthand for the cases' graphs and rasters. Unless a case says otherwise, dt is 1."""

from __future__ import annotations

import io
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import nir
import numpy as np
from numpy.typing import ArrayLike

Shape = int | Sequence[int]


def graph(edges: str, **nodes: Any) -> nir.NIRGraph:
    """Edges are written as paths, such as "input > a > output, a > back > a"."""
    paths = [[name.strip() for name in path.split(">")] for path in edges.split(",")]
    pairs = [pair for path in paths for pair in pairwise(path)]
    return nir.NIRGraph(nodes, pairs, type_check=False)


def chain(shape: Shape, out: Shape | None = None, /, **nodes: Any) -> nir.NIRGraph:
    """An Input of `shape`, the nodes in a row, and an Output shaped like the last or as `out`."""
    last = [*nodes.values()][-1]
    ends = {"input": source(shape), "output": sink(out or last.output_type["output"])}
    return graph(" > ".join(["input", *nodes, "output"]), **ends, **nodes)


def source(shape: Shape) -> nir.Input:
    return nir.Input(np.atleast_1d(shape))


def sink(shape: Shape) -> nir.Output:
    return nir.Output(np.atleast_1d(shape))


def neurons(kind: type, shape: Shape, **parameters: ArrayLike) -> Any:
    return kind(**{name: np.full(shape, value, float) for name, value in parameters.items()})


def integrator(shape: Shape, threshold: ArrayLike, v_reset: float = 0) -> nir.IF:
    return neurons(nir.IF, shape, r=1, v_threshold=threshold, v_reset=v_reset)


def leaky(shape: Shape, tau: float, r: float, threshold: float, v_leak: float = 0) -> nir.LIF:
    return neurons(nir.LIF, shape, tau=tau, r=r, v_leak=v_leak, v_threshold=threshold)


def gate(shape: Shape, threshold: float = 0.5, dt: float = 1) -> nir.LIF:
    """A neuron without memory, which fires when this step's input is above the threshold."""
    return leaky(shape, tau=dt, r=1, threshold=threshold)


def linear(*rows: ArrayLike) -> nir.Linear:
    return nir.Linear(np.array(rows, float).reshape(len(rows), -1))


def affine(weight: float, bias: ArrayLike) -> nir.Affine:
    return nir.Affine(np.full((1, 1), weight, float), np.array(bias, float, ndmin=1))


def delay(*seconds: float) -> nir.Delay:
    return nir.Delay(np.array(seconds, float))


def conv2d(size: tuple[int, int], weight: ArrayLike, **geometry: Any) -> nir.Conv2d:
    kernel = np.array(weight, float, ndmin=4)
    geometry = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1} | geometry
    return nir.Conv2d(size, kernel, bias=np.zeros(len(kernel)), **geometry)


def pool(kind: type, size: int, stride: int, padding: int = 0) -> Any:
    return kind(np.full(2, size), np.full(2, stride), np.full(2, padding))


def raster(*rows: str) -> np.ndarray:
    """(steps, neurons) from one string per neuron, with a step per character: "1.." fires first."""
    return np.array([[mark == "1" for mark in row] for row in rows], int).T


def picture(*rows: str) -> np.ndarray:
    """One step of one channel, from one string per row of pixels."""
    return raster(*rows).T[None, None]


def fires(steps: int, *times: Sequence[int]) -> np.ndarray:
    """(steps, neurons) from each neuron's spike steps."""
    return np.array([np.isin(np.arange(steps), each) for each in times], int).T


def trace(*values: float) -> np.ndarray:
    """One neuron's value at each step."""
    return np.array(values, float)[:, None]


def saved(network: nir.NIRGraph) -> bytes:
    file = io.BytesIO()
    nir.write(file, network)
    return file.getvalue()
