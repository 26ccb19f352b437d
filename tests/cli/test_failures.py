import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import nir
import numpy as np
import pytest
from event_files import random_events, write_csv
from small_networks import relay

from neuro_hw import progress, registry
from neuro_hw.cli import COMMANDS, terminal

PROGRAM = [sys.executable, "-m", "neuro_hw.cli"]


@pytest.fixture
def files(cli):
    nir.write("net.nir", relay())
    nir.write("no_dt.nir", relay(dt=None))
    nir.write("odd.nir", relay())
    with h5py.File("odd.nir", "a") as file:
        file["node/nodes/neurons/type"][()] = "Izhikevich"
    np.save("in.npy", np.ones((5, 3)))
    write_csv("events.csv", random_events())
    Path("year.csv").write_text("t,x,y,p\n0,0,0,1\n31536000000000,9,9,1\n")
    Path("out.csv").write_text("earlier")


def assert_untouched():
    assert Path("out.csv").read_text() == "earlier"
    assert not list(Path().glob(".partial*"))


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ("missing.nir", "neither a file nor a library network"),
        ("flow --input missing.csv", "Check the path"),
        ("events.csv --steps 5", "not a NIR file"),
        ("flow --backend loihi3", "Choose from: brian2"),
        ("flow --backend brian2", "pip install"),
        ("odd.nir --input in.npy", "unsupported type 'Izhikevich'"),
        ("no_dt.nir --input in.npy", "--dt"),
        ("net.nir", "Give --input"),
        ("net.nir --input events.csv", "input"),
        ("net.nir --input in.npy in.npy", "INPUT_NODE=FILE"),
        ("net.nir --input in.npy --record nothing", "nothing"),
        ("net.nir --input in.npy --crop 2x2", "--crop works on"),
        ("net.nir --input in.npy --chip loihi1", "runs on no chip"),
        ("net.nir --steps 0", "1 or more"),
        ("flow --set speed=3", "Choose from: min_speed"),
        ("flow --set compact=maybe", "true or false"),
        ("flow --set compact", "NAME=VALUE"),
        ("flow --dt 0.5", "leave out --dt"),
        ("flow --size 3", "WIDTHxHEIGHT"),
        ("flow --input events.csv --size 8x8", "outside the 8x8 sensor"),
        ("flow --input events.csv --crop 64x64", "Move or shrink"),
        ("flow --input events.csv --start 9", "No event"),
        ("flow --input events.csv events.csv", "takes 1 input"),
        ("flow --input year.csv", "past the limit"),
        ("flow --plot flow.doc", "must end in"),
        ("grid --input events.csv", "no column vx, vy"),
    ],
)
def test_bad_input_gets_a_short_message_and_spoils_nothing(
    cli, files, monkeypatch, arguments, cure
):
    monkeypatch.setattr(registry, "is_installed", lambda *modules: "brian2" not in modules)
    message = cli(f"run {arguments} --out out.csv", status=2).err.partition("error: ")[2]
    assert cure in message
    assert len(message) < 400
    assert_untouched()


def test_the_input_is_never_the_output(cli, files):
    assert "would replace an input" in cli("run flow -i events.csv -o ./events.csv", status=2).err


def test_usage_errors_have_status_two(cli):
    assert "--frobnicate" in cli("run flow --frobnicate", status=2).err
    assert "No such command" in cli("walk", status=2).err


def test_ctrl_c_and_termination_leave_the_earlier_output(files):
    for sign in (signal.SIGINT, signal.SIGTERM):
        command = [*PROGRAM, "run", "net.nir", "--steps", "90000000", "--out", "out.csv"]
        with subprocess.Popen(
            command,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            while process.poll() is None and not list(Path().glob(".partial*/*")):
                time.sleep(0.01)
            process.send_signal(sign)
            assert "Traceback" not in process.communicate(timeout=120)[1]
        assert process.returncode == 128 + sign
        assert_untouched()


@pytest.mark.parametrize("out", ["out.csv", "out.npz"])
def test_a_full_disk_leaves_the_earlier_output(cli, files, out):
    np.save("in.npy", np.random.default_rng(0).integers(0, 2, (9000, 3)))
    cli("run net.nir --input in.npy")  # so that imports and caches are out of the way
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limit[1]))
    try:
        message = cli(f"run net.nir --input in.npy --out {out}", status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert f"Cannot write {out}" in message
    assert_untouched()


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROGRAM, "--version"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_help_lists_every_command_without_heavy_imports():
    script = "import sys; from neuro_hw.cli import main; main(['--help']); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    words = set(done.stdout.split())
    assert not done.stderr
    assert {*COMMANDS, "map"} <= words
    assert not {"numpy", "pandas", "numba", "h5py", "rich"} & words


def test_long_work_shows_progress_on_stderr(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "QUIET_S", 0.01)
    with terminal.showing_progress():
        progress.report("Counting", 1, 4)
        deadline = time.monotonic() + 60
        while not (shown := capsys.readouterr()).err and time.monotonic() < deadline:
            time.sleep(0.01)
    assert shown.err.startswith("Counting 25%")
    assert not shown.out
