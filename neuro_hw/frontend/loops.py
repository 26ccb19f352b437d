"""Gives every loop its one step, and orders populations so that a step is a single pass."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from neuro_hw.frontend.folding import Sum

Edge = tuple[str, str]


def edges_on_loops(edges: Iterable[Edge]) -> set[Edge]:
    from scipy.sparse.csgraph import connected_components

    pairs = sorted(set(edges))
    if not pairs:
        return set()
    names, ends = np.unique(np.array(pairs, object).ravel(), return_inverse=True)
    source, target = ends.reshape(-1, 2).T
    links = sp.csr_array((np.ones(len(pairs)), (source, target)), (len(names),) * 2)
    _, group = connected_components(links, connection="strong")
    return {pair for pair, same in zip(pairs, group[source] == group[target], strict=True) if same}


def hold_back(
    drives: Mapping[str, Sum], inputs: Sequence[str], relays: Collection[str]
) -> dict[str, Sum]:
    """On a loop without a Delay, a connection that gets no farther from an Input takes a step."""
    terms = [(term, target) for target, drive in drives.items() for term in drive.terms]
    depth = _depths([(term.source, target) for term, target in terms], inputs, relays)
    held = {
        (source, target)
        for source, target in edges_on_loops((t.source, to) for t, to in terms if not t.delay)
        if depth.get(target, math.inf) <= depth.get(source, math.inf)
    }
    return {
        target: replace(
            drive,
            terms=tuple(
                replace(term, delay=1) if not term.delay and (term.source, target) in held else term
                for term in drive.terms
            ),
        )
        for target, drive in drives.items()
    }


def _depths(edges: list[Edge], inputs: Sequence[str], relays: Collection[str]) -> dict[str, int]:
    """The fewest neuron layers from an Input."""
    targets: dict[str, list[str]] = {}
    for source, target in edges:
        targets.setdefault(source, []).append(target)
    depth = dict.fromkeys(inputs, 0)
    pending = deque(inputs)
    while pending:
        source = pending.popleft()
        for target in targets.get(source, ()):
            reached = depth[source] + (target not in relays)
            if reached < depth.get(target, math.inf):
                depth[target] = reached
                pending.append(target)
    return depth
