"""What the three float backends owe beyond the conformance cases."""

import gc

import numpy as np
import psutil
import pytest
from broken_backends import flawed
from random_graphs import grow

import neuro_hw as nh
from neuro_hw.conformance.graphs import chain, integrator, linear, raster


@pytest.fixture(params=["native", "brian2", "norse"])
def backend(request):
    if request.param != "native":
        pytest.importorskip(request.param)
    return request.param


@pytest.mark.parametrize(("seed", "reset"), [(3, "value"), (11, "subtract-late"), (20, "subtract")])
def test_runs_do_not_disturb_each_other(backend, seed, reset):
    """Two streams take turns in uneven chunks, between two whole runs."""
    example = grow(seed, layers=3, links=4, binary=False, reset=reset)
    with nh.compile(example.graph, backend, dt=example.dt, reset=reset) as model:
        record = [f"{each.name}:voltage" for each in model.program.populations]
        inputs = model.signals(example.inputs)
        whole = model.run(inputs, record)
        streams = {model.stream(record): [] for _ in range(2)}
        for start, stop in [(0, 1), (1, 2), (2, 9), (9, whole.steps)]:
            for stream, parts in streams.items():
                parts.append(stream.feed({k: v.window(start, stop) for k, v in inputs.items()}))
        results = [nh.Result.join([*parts, stream.flush()]) for stream, parts in streams.items()]
        results.append(
            model.run(inputs, [*record, *(n.replace("voltage", "current") for n in record)])
        )
    for result in results:
        assert result.counts == whole.counts
        for name in record:
            np.testing.assert_allclose(result[name].dense(), whole[name].dense(), 1e-12, 1e-12)


def test_a_network_without_neurons(backend):
    with nh.compile(chain(1, weight=linear(2)), backend, dt=1) as model:
        assert model.run(raster("1.1"))["output"].dense().ravel().tolist() == [2, 0, 2]


def test_compile_run_and_close_leaves_nothing_behind(backend, thorough):
    network = chain(1, weight=linear(*[1] * 20_000), neuron=integrator(20_000, threshold=1.5))
    process = psutil.Process()

    def repeat(times):
        for _ in range(times):
            with nh.compile(network, backend, dt=1) as model:
                assert model.run(raster("11"))["output"].count == 20_000
        gc.collect()
        return process.num_fds(), process.memory_info().rss

    times = 200 if thorough or backend == "native" else 5
    (files, memory), (files_after, memory_after) = repeat(times // 5), repeat(times)
    assert files_after <= files
    assert memory_after - memory < 60e6  # a run that stayed would hold 1 MB


def test_a_backend_that_fails_at_step_2_ends_the_run():
    with nh.compile(chain(1, neuron=integrator(1, 1)), flawed("fails at step 2"), dt=1) as model:
        stream = model.stream()
        with pytest.raises(nh.BackendError, match="step 2"):
            stream.feed(raster("1111"))
        with pytest.raises(nh.InputError, match="ended"):
            stream.feed(raster("1"))
        assert model.run(raster("11"))["output"].count == 1
