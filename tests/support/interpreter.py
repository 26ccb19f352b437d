"""A slow, plain reading of a NIR graph. It imports nothing from neuro_hw.

Each value is asked for by node and step, and follows NIR's equations by forward Euler as written.
"""

import itertools
from collections import defaultdict
from functools import cache

import nir
import numpy as np

NEURONS = (nir.I, nir.IF, nir.LI, nir.LIF, nir.CubaLI, nir.CubaLIF, nir.Threshold)


def unnest(graph, prefix=""):
    """Flat nodes and edges. A nested graph's Input and Output stay, as None: they pass on."""
    nodes, edges = {}, []

    def end(name, kind):
        node = graph.nodes[name]
        if not isinstance(node, nir.NIRGraph):
            return prefix + name
        (port,) = [key for key, inner in node.nodes.items() if isinstance(inner, kind)]
        return f"{prefix}{name}.{port}"

    for name, node in graph.nodes.items():
        if isinstance(node, nir.NIRGraph):
            inner_nodes, inner_edges = unnest(node, f"{prefix}{name}.")
            nodes |= inner_nodes
            edges += inner_edges
        else:
            is_port = prefix and isinstance(node, nir.Input | nir.Output)
            nodes[prefix + name] = None if is_port else node
    return nodes, edges + [(end(a, nir.Output), end(b, nir.Input)) for a, b in graph.edges]


def slide(x, weight, stride, padding, dilation, groups):
    """Cross-correlation over any number of axes, one output site at a time."""
    axes = x.ndim - 1
    stride, dilation = np.broadcast_to(stride, axes), np.broadcast_to(dilation, axes)
    span = dilation * (np.array(weight.shape[2:]) - 1) + 1
    if isinstance(padding, str):
        total = span - 1 if padding == "same" else 0 * span
        before, after = total // 2, total - total // 2
    else:
        before = after = np.broadcast_to(padding, axes)
    x = np.pad(x, [(0, 0), *zip(before, after, strict=True)])
    out = np.zeros((len(weight), *((x.shape[1:] - span) // stride + 1)))
    for channel, *site in np.ndindex(out.shape):
        first = channel // (len(weight) // groups) * weight.shape[1]
        window = map(slice, site * stride, site * stride + span, dilation)
        patch = x[(slice(first, first + weight.shape[1]), *window)]
        out[(channel, *site)] = (patch * weight[channel]).sum()
    return out


def stateless(node, x):
    if node is None or isinstance(node, nir.Output):
        return x
    if isinstance(node, nir.Linear):
        return node.weight @ x
    if isinstance(node, nir.Affine):
        return node.weight @ x + node.bias
    if isinstance(node, nir.Scale):
        return node.scale * x
    if isinstance(node, nir.Flatten):
        return x.reshape(*x.shape[: node.start_dim], -1, *x.shape[node.end_dim % x.ndim + 1 :])
    if isinstance(node, nir.Conv1d | nir.Conv2d):
        out = slide(x, node.weight, node.stride, node.padding, node.dilation, node.groups)
        return (out.T + node.bias).T
    ones = np.ones((len(x), 1, *node.kernel_size))
    total = slide(x, ones, node.stride, node.padding, 1, len(x))
    return total / ones[0].size if isinstance(node, nir.AvgPool2d) else total


class Interpreter:
    """After `run`: `outputs`, `voltages`, `currents` and `peaks` (v before the reset) by node."""

    def __init__(self, graph, dt, reset="value"):
        self.dt, self.reset = dt, reset
        self.nodes, edges = unnest(graph)
        self.before = defaultdict(list)
        for source, target in edges:
            self.before[target].append(source)
        self.neurons = [name for name, node in self.nodes.items() if isinstance(node, NEURONS)]
        self.held = self.held_connections()

    def delays(self, node):
        return np.rint(node.delay / self.dt).astype(int)

    def feeders(self, name, undelayed):
        """The neurons and Inputs that reach a node through stateless nodes alone."""
        found, seen, todo = set(), set(), list(self.before[name])
        while todo:
            other = todo.pop()
            node = self.nodes[other]
            if isinstance(node, (*NEURONS, nir.Input)):
                found.add(other)
            elif other not in seen:
                seen.add(other)
                if not (undelayed and isinstance(node, nir.Delay) and self.delays(node).all()):
                    todo += self.before[other]
        return found

    def held_connections(self):
        """Those on a loop without a delay that lead no farther from an Input."""
        distance = {name: 0 for name, node in self.nodes.items() if isinstance(node, nir.Input)}
        for level in range(1, len(self.neurons) + 1):
            reached = [name for name in self.neurons if self.feeders(name, False) & set(distance)]
            distance = dict.fromkeys(reached, level) | distance
        direct = {(a, b) for b in self.neurons for a in self.feeders(b, True)}
        paths = set(direct)
        for via, a, b in itertools.product(self.neurons, repeat=3):
            if (a, via) in paths and (via, b) in paths:
                paths.add((a, b))
        return {(a, b) for a, b in direct if (b, a) in paths and distance[b] <= distance[a]}

    def run(self, inputs):
        steps = len(next(iter(inputs.values())))

        def total(name, step, reader):
            return sum(value(source, step, reader) for source in self.before[name])

        @cache
        def value(name, step, reader):
            """`reader` is the neuron that asks, as long as no delay lies between."""
            node = self.nodes[name]
            if isinstance(node, nir.Input):
                return inputs[name][step].astype(float)
            if isinstance(node, NEURONS):
                return state(name, step - ((name, reader) in self.held))[0]
            if not isinstance(node, nir.Delay):
                return stateless(node, total(name, step, reader))
            delays, out = self.delays(node), np.zeros(node.delay.shape)
            for delay in np.unique(delays[delays <= step]).tolist():
                out += (delays == delay) * total(name, step - delay, None if delay else reader)
            return out

        @cache
        def state(name, step):
            node = self.nodes[name]
            if step < 0:
                return (np.zeros(node.output_type["output"]),) * 4
            return self.update(node, total(name, step, name), *state(name, step - 1)[:3])

        rows = [{name: value(name, step, None) for name in self.nodes} for step in range(steps)]
        self.outputs = {name: np.array([row[name] for row in rows]) for name in self.nodes}
        self.voltages, self.currents, self.peaks = (
            {name: np.array([state(name, t)[k] for t in range(steps)]) for name in self.neurons}
            for k in (1, 2, 3)
        )
        return self

    def update(self, node, x, fired, v, i):
        """The output, voltage, current and peak of the next step."""
        if isinstance(node, nir.Threshold):
            return (x > node.threshold) * 1.0, x, x, x
        dt = self.dt
        if isinstance(node, nir.CubaLI | nir.CubaLIF):
            i = i + dt / node.tau_syn * (node.w_in * x - i)
            v = v + dt / node.tau_mem * (node.v_leak - v + node.r * i)
        elif isinstance(node, nir.LI | nir.LIF):
            i, v = x, v + dt / node.tau * (node.v_leak - v + node.r * x)
        else:
            i, v = x, v + dt * node.r * x
        if not hasattr(node, "v_threshold"):
            return v, v, i, v
        if self.reset == "subtract-late":
            v = v - fired * node.v_threshold
        spikes = v > node.v_threshold
        after = {"value": node.v_reset, "subtract": v - node.v_threshold, "subtract-late": v}
        return spikes * 1.0, np.where(spikes, after[self.reset], v), i, v
