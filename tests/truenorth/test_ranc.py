import copy
import gzip
import json

import nir
import numpy as np
import pytest
from integer_networks import chain, integrate_and_fire, leaky, random_network

import neuro_hw as nh
from neuro_hw.cli import main
from neuro_hw.simulators.truenorth import run_image_file
from neuro_hw.targets.truenorth import ranc

NEURON = {
    "weights": [2, -1, 0, 0],
    "leak": 0,
    "positive_threshold": 2,
    "negative_threshold": -4,
    "reset_potential": 0,
    "reset_mode": 0,
    "current_potential": 0,
    "destination_core_offset": [1, 0],
    "destination_axon": 1,
    "destination_tick": 0,
}
PACKET = {"destination_core": [0, 0], "destination_axon": 0, "destination_tick": 2}
DOCUMENT = {
    "packets": [[PACKET], [], [], []],
    "output_bus": {"coordinates": [1, 0], "num_outputs": 2},
    "cores": [{"coordinates": [0, 0], "axons": [0, 1], "connections": [[1]], "neurons": [NEURON]}],
}


def run_document(document, folder):
    (folder / "cores.json").write_text(json.dumps(document))
    return run_image_file(folder / "cores.json")


@pytest.mark.parametrize("name", ["line", "grid"])
def test_recordings_of_ranc_and_their_round_trip(data, name, tmp_path):
    source, out = data / f"truenorth/{name}.json.gz", tmp_path / "spikes.npy"
    recorded = np.load(data / f"truenorth/{name}.spikes.npz")["spikes"]
    assert main(["run", str(source), "--backend", "truenorth", "--out", str(out)]) == 0
    assert np.array_equal(np.load(out), recorded)
    image, packets = ranc.read(source)
    ranc.write(image, tmp_path / "again.json", {ranc.PACKETS: packets})
    assert np.array_equal(run_image_file(tmp_path / "again.json"), recorded)


def test_a_packet_waits_for_its_tick(tmp_path):
    assert np.argwhere(run_document(DOCUMENT, tmp_path)).tolist() == [[2, 1]]


@pytest.mark.parametrize("seed", [1, 2, 8])
def test_an_exported_network_gives_the_same_spikes_from_its_files_alone(seed, tmp_path):
    network, inputs, layers = random_network(seed)
    nir.write(tmp_path / "net.nir", network)
    out = tmp_path / "out"
    assert (
        main(["compile", str(tmp_path / "net.nir"), "--target", "truenorth", "--out", str(out)])
        == 0
    )
    document, pins, config = (
        json.loads((out / f"{name}.json").read_text()) for name in ("input", "pins", "config")
    )
    wires, output = pins["inputs"]["input"], pins["outputs"][layers[-1]]
    rows = [[] for _ in range(len(inputs) + output["lag"] + 15)]
    for wire, element in enumerate(wires["element"]):
        for step in np.flatnonzero(inputs[:, element]):
            packet = {key: wires[key][wire] for key in ("destination_core", "destination_axon")}
            rows[step + wires["delay"][wire]].append(packet | {"destination_tick": 0})
    bus = run_document(document | {"packets": rows}, tmp_path)
    got = bus[output["lag"] :, output["first"] :][: len(inputs), : output["count"]]
    assert np.array_equal(got, nh.compile(network).run(inputs)["output"].dense())
    cells = np.array([each["coordinates"] for each in (*document["cores"], document["output_bus"])])
    assert (cells >= 0).all()
    assert (cells < (config["num_cores_x"], config["num_cores_y"])).all()


def test_modes_that_ranc_lacks_are_named_and_the_arrays_still_written(tmp_path, capsys):
    nir.write(tmp_path / "net.nir", chain(2, integrate_and_fire(2, 1), leaky(2, 1.5, tau=20)))
    out = tmp_path / "out"
    assert (
        main(["compile", str(tmp_path / "net.nir"), "--target", "truenorth", "--out", str(out)])
        == 0
    )
    assert "lacks leak reversal" in (out / "summary.txt").read_text()
    assert not (out / "input.json").exists()
    assert np.load(out / "cores.npz")["neurons"]["leak_reversal"].sum() == 2


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def test_any_wrong_value_gives_a_result_or_a_clear_error(tmp_path):
    refused = 0
    for *path, last in list(places(DOCUMENT))[1:]:
        for wrong in None, -1, 300, 2**40, 2**70, 1.5, "x", [], [[1], 2], {}, {"neurons": []}:
            document = parent = copy.deepcopy(DOCUMENT)
            for key in path:
                parent = parent[key]
            parent[last] = wrong
            try:
                run_document(document, tmp_path)
            except nh.NeuroHWError:
                refused += 1
    assert refused > 400


def test_a_weight_is_checked_before_it_can_wrap(tmp_path):
    document = copy.deepcopy(DOCUMENT)
    document["cores"][0]["neurons"][0]["weights"][0] = 65538
    with pytest.raises(nh.InputError, match="in core 0, weights is 65538, outside -255 to 255"):
        run_document(document, tmp_path)


def test_broken_files(tmp_path, monkeypatch):
    packed = gzip.compress(json.dumps(DOCUMENT).encode())
    for name, content in ("a.json", b"[" * 10**5), ("b.json.gz", packed[:-20]), ("c.json", packed):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(nh.InputError, match=name):
            run_image_file(tmp_path / name)
    with pytest.raises(nh.InputError, match="No such file"):
        run_image_file(tmp_path / "missing.json")
    monkeypatch.setattr(ranc, "MAX_FILE_BYTES", 100)
    (tmp_path / "big.json.gz").write_bytes(packed)
    with pytest.raises(nh.LimitError):
        run_image_file(tmp_path / "big.json.gz")
