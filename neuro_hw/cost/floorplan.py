"""Where each neuron sits and where its spikes go, in the compact form that the meter reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from neuro_hw.cost.chip import Chip

HOST = -1
BACKLOG_SCALE = 64  # backlogs are fractions, kept as whole numbers of this many parts


class Wiring(NamedTuple):
    source: str
    target: str
    synapses: sp.csr_array  # (source neurons, cores): how many synapses a spike reaches there


@dataclass(frozen=True, eq=False)
class Routes:
    """One source's neurons. Those with the same core and the same fan-out share a route."""

    route_of: np.ndarray  # by neuron
    home: np.ndarray  # by route: the sender's row of the floorplan, or HOST
    by_row: sp.csr_array  # (routes, rows): synapses
    by_core: sp.csr_array  # (routes, cores): synapses, with one entry for each message
    hops: np.ndarray  # (routes, 2): along x and y, summed over the messages
    farthest: np.ndarray  # (routes, 2): the hops of the message that goes farthest
    backlog: np.ndarray  # (routes, 2): messages and synapses, each over the links of its path


@dataclass(frozen=True, eq=False)
class Floorplan:
    """Rows are layers' shares of cores, as in `Usage`."""

    chip: Chip
    tiles: np.ndarray
    layers: tuple[str, ...]
    core: np.ndarray
    layer: np.ndarray
    neurons: np.ndarray
    routes: Mapping[str, Routes]

    @cached_property
    def tiles_used(self) -> int:
        return len(np.unique(self.tiles, axis=0))

    @cached_property
    def tables(self) -> dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """By source, for the meter's kernel: each neuron's route, the routes and their messages.

        A route is its first and last message, its sender's core (the host's is past the last),
        its farthest trip as `hops << 16 | hops along y`, and its backlog. A message is a core and
        its synapses.
        """
        sender = np.append(self.core, len(self.tiles))
        tables = {}
        for name, each in self.routes.items():
            bounds = each.by_core.indptr
            trip = each.farthest.sum(axis=1) << 16 | each.farthest[:, 1]
            routes = np.column_stack(
                [bounds[:-1], bounds[1:], sender[each.home], trip, each.backlog]
            )
            messages = np.column_stack([each.by_core.indices, each.by_core.data])
            tables[name] = each.route_of, routes.astype(np.uint32), messages.astype(np.uint32)
        return tables

    @classmethod
    def build(
        cls,
        chip: Chip,
        tiles: np.ndarray,
        core_of: Mapping[str, np.ndarray],
        wiring: Iterable[Wiring],
    ) -> Floorplan:
        """`tiles` holds each core's router, and `core_of` each neuron's core, by layer.

        A source that is not in `core_of` is the host's. Its spikes cost nothing until they arrive.
        """
        tiles = np.asarray(tiles, np.int64).reshape(-1, 2)
        census = np.zeros((len(core_of), len(tiles)), np.int64)
        for number, cores in enumerate(core_of.values()):
            census[number] = np.bincount(np.ravel(cores), minlength=len(tiles))
        layer, core = np.nonzero(census)
        rows = np.cumsum(census > 0).reshape(census.shape) - 1
        row_at = dict(zip(core_of, rows, strict=True))

        fan_outs = {
            name: sp.csr_array((np.size(cores), len(core)), dtype=np.int64)
            for name, cores in core_of.items()
        }
        for source, target, synapses in wiring:
            part = _relabel(sp.csr_array(synapses), row_at[target], len(core))
            fan_outs[source] = fan_outs[source] + part if source in fan_outs else part
        routes = {}
        for name, fan_out in fan_outs.items():
            on_chip = name in core_of
            home = row_at[name][core_of[name]].ravel() if on_chip else np.array(HOST)
            routes[name] = _routes(fan_out, np.broadcast_to(home, fan_out.shape[0]), core, tiles)
        return cls(chip, tiles, tuple(core_of), core, layer, census[layer, core], routes)


def _relabel(matrix: sp.csr_array, column: np.ndarray, columns: int) -> sp.csr_array:
    """A copy with each column moved to a new place. Columns that meet add up."""
    parts = matrix.data.astype(np.int64), column[matrix.indices], matrix.indptr.copy()
    moved = sp.csr_array(parts, (matrix.shape[0], columns))
    moved.sum_duplicates()
    moved.eliminate_zeros()
    return moved


def _routes(fan_out: sp.csr_array, home: np.ndarray, core: np.ndarray, tiles: np.ndarray) -> Routes:
    first, route_of = _alike(fan_out, home)
    by_row, home = fan_out[first], home[first]
    by_core = _relabel(by_row, core, len(tiles))
    route = np.repeat(np.arange(len(first)), np.diff(by_core.indptr))
    sender = home[route]
    distance = np.abs(tiles[by_core.indices] - tiles[core[sender]]) * (sender != HOST)[:, None]
    hops = np.stack([np.bincount(route, axis, len(first)) for axis in distance.T], axis=1)
    farthest = np.zeros((len(first), 2), np.int64)
    sending = np.flatnonzero(np.diff(by_core.indptr))
    longest_last = np.lexsort((distance.sum(axis=1), route))
    farthest[sending] = distance[longest_last[by_core.indptr[sending + 1] - 1]]
    # A path is its hops, the link out of the sender and the link into the receiver.
    share = BACKLOG_SCALE / (distance.sum(axis=1) + 2) * (sender != HOST)
    backlog = [np.bincount(route, each, len(first)) for each in (share, share * by_core.data)]
    return Routes(
        *(route_of, home, by_row, by_core, hops.astype(np.int64), farthest),
        np.rint(np.stack(backlog, axis=1)).astype(np.int64),
    )


def _alike(fan_out: sp.csr_array, home: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Group neurons by a 64-bit fingerprint: one neuron of each group, and each neuron's group."""
    keys = np.random.default_rng(0).integers(2**64, size=(2, fan_out.shape[1] + 1), dtype=np.uint64)
    prints = fan_out.astype(np.uint64) @ keys[0, 1:] + keys[1][home]
    # Neighbours are mostly alike, so only the first of each stretch needs sorting.
    starts = np.flatnonzero(np.append(True, prints[1:] != prints[:-1]))
    _, first, group = np.unique(prints[starts], return_index=True, return_inverse=True)
    return starts[first], np.repeat(group.astype(np.uint32), np.diff(starts, append=len(prints)))
