"""Hopeless jobs get a clear answer under a 2 GB cap, and files stay data."""

import pickle
import resource
import subprocess
import sys
from pathlib import Path

import h5py
import nir
import numpy as np
import pytest
from hostile_files import claiming, nested, unwritten
from small_networks import relay

import neuro_hw as nh
from neuro_hw import limits
from neuro_hw.conformance.graphs import chain, delay, gate

YEAR = 365 * 86400
# By file: what writes it, and the answer.
HOPELESS = {
    "billion.nir": (lambda path: claiming(path, 10**9), "past the limit of 200,000,000"),
    "cube.nir": (lambda path: claiming(path, (1000,) * 3), "past the limit of 200,000,000"),
    "unwritten.nir": (lambda path: unwritten(path, 10**9), "unpacked size"),
    "deep.nir": (lambda path: nested(path, 1000), "past the limit of 32"),
    "late.nir": (lambda path: claiming(path, 3, YEAR), "past the limit of 100,000"),
    "flat.nir": (lambda path: claiming(path, limits.MAX_NEURONS), "does not fit"),
    "wide.nir": (lambda path: claiming(path, (2, 10_000, 10_000)), "does not fit"),
}
ASK = """
import sys
import neuro_hw as nh
from neuro_hw.cli import main

for name in sys.argv[1:]:
    network, inputs, steps = ("camera.nir", name, None) if ".csv" in name else (name, None, 3)
    given = ["--input", inputs] if inputs else ["--steps", "3"]
    assert main(["run", network, *given]) == 2, name
    try:
        nh.compile(network).run(inputs, steps=steps)
    except nh.LimitError as error:
        print(error)
"""


def test_hopeless_jobs_under_a_memory_cap(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread reserves address space
    for name, (write, _) in HOPELESS.items():
        write(name)
    claiming("camera.nir", (2, 10, 10))
    Path("year.csv").write_text(f"t,x,y,p\n0,0,0,1\n{YEAR * 10**6},9,9,1\n")
    answers = {name: answer for name, (_, answer) in HOPELESS.items()}
    answers["year.csv"] = "The number of steps"
    done = subprocess.run(
        [sys.executable, "-c", ASK, *answers],
        capture_output=True,
        text=True,
        timeout=300,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2),
    )
    assert done.returncode == 0, done.stderr
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    for answer, *given in zip(answers.values(), errors, done.stdout.splitlines(), strict=True):
        assert all(answer in each for each in given), given


def test_the_deepest_nesting_and_the_longest_delay_run(tmp_path):
    nested(tmp_path / "deep.nir", limits.MAX_NESTING)
    claiming(tmp_path / "late.nir", 1, limits.MAX_DELAY_STEPS * 1e-3)
    for name, step in (("deep.nir", 0), ("late.nir", limits.MAX_DELAY_STEPS)):
        with nh.compile(tmp_path / name) as model:
            assert model.run([[1]], steps=step + 2)["output"].step.tolist() == [step]


def test_graphs_in_memory_meet_the_same_limits():
    endless = chain(1, it=gate(1))
    endless.nodes["it"] = endless
    crowded = chain(1, **dict.fromkeys(map(str, range(limits.MAX_NODES)), gate(1)))
    summed = chain(1, a=delay(60_000), b=delay(60_000))
    varied = chain(200, a=delay(*range(200)), b=delay(*range(200)))
    for network, message in (
        (endless, "nesting"),
        (crowded, "number of nodes"),
        (summed, "total delay"),
        (varied, "fewer distinct delays"),
    ):
        with pytest.raises(nh.LimitError, match=message):
            nh.load(network, 1)


def test_a_long_trace_is_refused_before_the_run():
    with nh.compile(relay(1000)) as model, pytest.raises(nh.LimitError, match="with a stream"):
        model.run(steps=limits.MAX_STEPS, record="neurons:voltage")


@pytest.fixture(params=["nir", "result"])
def sample(request, tmp_path):
    """A file, one of its arrays, and what opens it."""
    path = tmp_path / "sample.h5"
    if request.param == "nir":
        nir.write(path, relay())
        return path, "node/nodes/neurons/tau", nh.load
    with nh.compile(relay()) as model:
        model.run(np.eye(3)).save(path)
    return path, "signals/0/step", nh.Result.load


@pytest.mark.parametrize("way", ["link", "soft link", "raw file", "virtual", "plugin", "cycle"])
def test_a_file_cannot_reach_outside_itself(sample, way):
    path, name, load = sample
    other = str(path.with_name("other"))
    with h5py.File(path, "a") as file:
        values = file.pop(name)[()]
        with h5py.File(other, "w") as outside:
            outside["values"] = values
        if way == "link":
            file[name] = h5py.ExternalLink(other, "values")
        elif way == "soft link":
            file["outside"] = h5py.ExternalLink(other, "/")
            file[name] = h5py.SoftLink("/outside/values")
        elif way == "raw file":
            values.tofile(other)
            file.create_dataset(name, (3,), values.dtype, external=[(other, 0, values.nbytes)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((3,), values.dtype)
            layout[:] = h5py.VirtualSource(other, "values", (3,))
            file.create_virtual_dataset(name, layout)
        elif way == "plugin":
            file.create_dataset(name, data=values, compression=40_000, allow_unknown_filter=True)
        else:
            file[name] = file["/"]
    with pytest.raises(nh.NeuroHWError, match="never followed"):
        load(path)


def test_pickles_and_expressions_are_never_run(sample, tmp_path):
    path, name, load = sample
    marker, content = tmp_path / "ran", path.read_bytes()

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    for payload in (np.void(pickle.dumps(Payload())), f"open({str(marker)!r}, 'w')"):
        for entry in (name, "node/nodes/neurons/type" if load is nh.load else "header"):
            path.write_bytes(content)
            with h5py.File(path, "a") as file:
                del file[entry]
                file[entry] = payload
            with pytest.raises(nh.NeuroHWError):
                load(path)
    assert not marker.exists()


def test_the_chip_of_a_result_is_never_a_path(tmp_path):
    (tmp_path / "chip.toml").write_text(nh.load_chip("loihi1").text)
    with nh.compile(relay()) as model:
        model.run(steps=1).save(tmp_path / "run.h5")
    with h5py.File(tmp_path / "run.h5", "a") as file:
        header = file.pop("header").asstr()[()]
        file["header"] = header.replace('"chip": null', f'"chip": "{tmp_path}/chip.toml"')
    with pytest.raises(nh.InputError, match=r"Bad chip profile in .*run\.h5"):
        nh.Result.load(tmp_path / "run.h5")


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert (f"{value >> 30} GiB" if "BYTES" in name else f"| {value:,}") in page, name
