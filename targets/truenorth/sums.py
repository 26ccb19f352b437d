"""Two ways to bring a neuron's inputs down to the axons of one core.

Counting is exact and costly: spikes of one binary digit are counted within a tick, and the count
is passed on in binary. Partial sums are cheap, and late by up to a quantum.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from neuro_hw.targets.truenorth import blocks
from neuro_hw.targets.truenorth.blocks import Block, Synapses
from neuro_hw.targets.truenorth.image import ranks, starts

COUNT_TICKS = 2
DIGITS = 7  # a higher one fills an axon's weight alone, so counting it would save nothing
COUNTER_INPUTS = 127
FEWEST_COUNTED = 3

SUM_LEVELS = 15  # four axons spell it, with the sign left to the choice of adder
SUM_INPUTS = 64  # so that a core's axons serve every adder with the same sources
MOST_LANES = 8
BUSY_SHARE = 0.35  # of its inputs firing in every tick, an adder can still keep up with


@dataclass(frozen=True, eq=False)
class Counting:
    """One round of counting. Its own neurons are numbered from `first`."""

    first: int
    terms: Synapses  # of each counter
    sizes: np.ndarray
    result: Synapses  # what the targets read instead

    def blocks(self) -> list[Block]:
        """A ladder of gates, of which the kth fires at k spikes, and the bits read from it."""
        rungs = blocks.gates(ranks(self.sizes) + 1)
        ladder = Block("counters", self.first, rungs, blocks.shared(self.terms, self.sizes))
        widths = _bit_lengths(self.sizes)
        place, counter = ranks(widths), np.repeat(np.arange(len(widths)), widths)
        # Bit b flips at each multiple of 2**b, so it is the alternating sum of those rungs.
        flips = self.sizes[counter] >> place
        bit, nth = np.repeat(np.arange(len(flips)), flips), ranks(flips)
        rung = starts(self.sizes)[counter[bit]] + ((nth + 1) << place[bit]) - 1
        synapses = Synapses.of(bit, self.first + rung, 1, 1 - 2 * (nth % 2))
        bits = Block("counters", ladder.end, blocks.gates(np.ones(len(flips), int)), synapses)
        return [ladder, bits] if len(rungs) else []


def count(synapses: Synapses, first: int) -> Counting:
    """All inputs, counted or not, reach their targets COUNT_TICKS later."""
    size, sign = np.abs(synapses.level), np.sign(synapses.level)
    member, digit = np.nonzero(size[:, None] >> np.arange(DIGITS) & 1)
    group = (synapses.target[member] * np.int64(DIGITS) + digit) * 2 + (sign[member] < 0)
    order = np.argsort(group, kind="stable")
    totals = np.unique(group, return_counts=True)[1]
    # A top bit that is barely needed nearly doubles the weights, so its few terms wait a round.
    full = 2 ** _bit_lengths(totals) - 1
    taken = np.where(totals >= 0.75 * full, totals, full // 2)
    taken[taken < FEWEST_COUNTED] = 0
    order = order[ranks(totals) < np.repeat(taken, totals)]
    member, digit, totals = member[order], digit[order], taken[taken > 0]
    counter = _chunks(totals, COUNTER_INPUTS)
    sizes = np.bincount(counter)
    terms = Synapses.of(counter, synapses.source[member], synapses.delay[member], 1)

    left = synapses.level - sign * np.bincount(member, 1 << digit, len(synapses))
    direct = Synapses.of(synapses.target, synapses.source, synapses.delay + COUNT_TICKS, left)
    widths = _bit_lengths(sizes)
    example = np.repeat(starts(sizes), widths)
    bits = Synapses.of(
        synapses.target[member[example]],
        first + sizes.sum() + np.arange(len(example)),
        1,
        sign[member[example]] << (digit[example] + ranks(widths)),
    )
    return Counting(first, terms, sizes, Synapses.join([direct[left != 0], bits]))


def rounds_of_adding(fan_in: int, axons: int) -> int:
    """How many layers of adders bring a fan-in down to `axons`."""
    rounds = 1
    while 4 * (chunks := -(-fan_in // SUM_INPUTS)) > axons:
        fan_in, rounds = 4 * chunks, rounds + 1
    return rounds


def add_up(
    synapses: Synapses, quantum: np.ndarray, largest: int, axons: int, first: int, again: bool
) -> tuple[Block, Synapses]:
    """Adders for the excitation and the inhibition of each run of sources, and what they send.

    Synapses of level 0 keep their place in the runs, so that all targets cut theirs alike.
    `quantum` is the finest that each target wants. It grows, up to `largest`, where `axons` would
    not keep up. `again` means that the sources are adders, which may all be busy at once.
    """
    fan_in = np.bincount(synapses.target, minlength=len(quantum))
    group = _chunks(fan_in, SUM_INPUTS) * 2 + (synapses.level < 0)
    order = np.flatnonzero(synapses.level)
    order = order[np.argsort(group[order], kind="stable")]
    terms = synapses[order]
    _, example, adder = np.unique(group[order], return_index=True, return_inverse=True)
    target = terms.target[example]
    flow = np.bincount(adder, np.abs(terms.level)) * (1.0 if again else BUSY_SHARE)
    most = np.clip(axons // np.bincount(target)[target], 2, SUM_INPUTS if again else MOST_LANES)
    quantum = quantum.copy()
    np.maximum.at(quantum, target, np.minimum(np.ceil(flow / most), largest).astype(np.int64))
    lanes = np.minimum(np.ceil(flow / quantum[target]).astype(np.int64), most)
    positive = replace(terms, target=adder.astype(np.int32), level=np.abs(terms.level))
    block = blocks.adders(first, positive, lanes, quantum[target])
    level = np.repeat(np.sign(terms.level[example]) * quantum[target], lanes)
    return block, Synapses.of(np.repeat(target, lanes), np.arange(first, block.end), 1, level)


def _chunks(totals: np.ndarray, most: int) -> np.ndarray:
    """Cut each run into equal chunks of at most `most`, and give each member its chunk's number."""
    chunks = -(-totals // most)
    within = ranks(totals) * np.repeat(chunks, totals) // np.repeat(totals, totals)
    return np.repeat(starts(chunks), totals) + within


def _bit_lengths(values: np.ndarray) -> np.ndarray:
    return np.frexp(values)[1].astype(np.int64)
