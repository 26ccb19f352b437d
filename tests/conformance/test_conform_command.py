import nir
import numpy as np
import pytest
from broken_backends import FLAWS, flawed

from neuro_hw import registry
from neuro_hw.cli import main
from neuro_hw.conformance.graphs import chain, delay, gate, raster
from neuro_hw.conformance.suite import CASES


@pytest.fixture(autouse=True)
def test_backends(monkeypatch):
    """Each flaw is a backend's name."""
    load = registry.load
    monkeypatch.setattr(
        registry, "load", lambda kind, name: flawed(name) if name in FLAWS else load(kind, name)
    )


@pytest.fixture
def network(tmp_path):
    nir.write(tmp_path / "net.nir", chain(2, delay=delay(0, 3), cell=gate(2)))
    return str(tmp_path / "net.nir")


def test_the_suite_on_native(capsys):
    assert main(["conform", "--backends", "native"]) == 0
    output = capsys.readouterr().out
    assert "failed" not in output
    assert all(case in output for case in CASES)


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_broken_backend_exits_with_1(flaw, capsys):
    assert main(["conform", "--backends", flaw]) == 1
    assert "(failed): 'neuron', neuron [" in capsys.readouterr().out


def test_a_network_names_the_first_divergence(network, tmp_path, capsys):
    np.save(tmp_path / "in.npy", raster("1......", ".1....."))
    given = ["--dt", "1", "--input", str(tmp_path / "in.npy"), "--backends", "native,late delay"]
    assert main(["conform", network, *given]) == 1
    output = capsys.readouterr().out
    assert "late delay: Node 'cell', neuron [1], step 4" in output
    assert "cell 2 2 0.5000 1.0000 0.44" in " ".join(output.split())


def test_one_backend_and_no_input_get_a_reference_and_random_spikes(network, capsys):
    pytest.importorskip("brian2")
    assert main(["conform", network, "--dt", "1", "--backends", "native"]) == 0
    printed = capsys.readouterr()
    assert "against brian2" in printed.out
    assert "native: no divergence" in printed.out
    assert "at random" in printed.err


def test_a_library_network_runs_its_stimulus(capsys):
    assert main(["conform", "flow", "--backends", "native,loihi"]) == 0
    assert "loihi: no divergence" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--backends", "abacus"], "Unknown backend"),
        (["--dt", "1"], "Name a NETWORK"),
        (["--backends", "native", "--chip", "loihi1"], "no chip"),
        (["missing.nir"], "missing.nir"),
    ],
)
def test_bad_input_exits_with_2(arguments, words, capsys):
    assert main(["conform", *arguments]) == 2
    assert words in capsys.readouterr().err
