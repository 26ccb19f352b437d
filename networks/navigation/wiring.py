"""Builds plain NIR graphs of memoryless neurons, which both chips hold exactly."""

from __future__ import annotations

from typing import Any

import nir
import numpy as np
from scipy import sparse


class Wiring:
    def __init__(self, dt: float) -> None:
        self.dt = dt
        self.sizes: dict[str, int] = {}
        self._nodes: dict[str, nir.NIRNode] = {}
        self._edges: list[tuple[str, str]] = []

    def input(self, name: str, size: int) -> None:
        self.sizes[name] = size
        self._nodes[name] = nir.Input(np.array([size]))

    def layer(self, name: str, size: int, threshold: float | np.ndarray) -> None:
        """Cells that fire when one step's input passes the threshold, and remember nothing."""
        self.sizes[name] = size
        self._nodes[name] = nir.LIF(
            tau=np.full(size, self.dt),
            r=np.ones(size),
            v_leak=np.zeros(size),
            v_threshold=np.full(size, threshold, np.float64),
            v_reset=np.zeros(size),
        )

    def output(self, name: str, source: str) -> None:
        self._nodes[name] = nir.Output(np.array([self.sizes[source]]))
        self._edges.append((source, name))

    def connect(self, source: str, target: str, weights: Any, delay: int = 1) -> None:
        """Add the node `{source}_to_{target}`. Weights are (target, source), sparse or dense."""
        name = f"{source}_to_{target}"
        self._nodes[name] = nir.Linear(sparse.coo_array(weights, dtype=np.float32).toarray())
        self._edges += [(self._delayed(source, delay), name), (name, target)]

    def graph(self) -> nir.NIRGraph:
        return nir.NIRGraph(self._nodes, self._edges, metadata={"dt": self.dt})

    def _delayed(self, source: str, steps: int) -> str:
        if not steps:
            return source
        name = f"{source}_delay_{steps}"
        if name not in self._nodes:
            self._nodes[name] = nir.Delay(np.full(self.sizes[source], steps * self.dt))
            self._edges.append((source, name))
        return name
