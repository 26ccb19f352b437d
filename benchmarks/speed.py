"""Times neuro-hw beside its peers, checks that the spikes agree, and prints the tables of the docs.

python benchmarks/speed.py            the headline workloads, then a whole TrueNorth
python benchmarks/speed.py grid       dense, sparse and convolutional layers of many sizes
python benchmarks/speed.py sensor     any workloads by name
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from typing import Any

import workloads

HERE = Path(__file__).parent
LABELS = {
    "native": "`native`",
    "loihi": "`loihi`",
    "brian2-1": "Brian2 standalone, 1 thread",
    "brian2-2": "Brian2 standalone, 2 threads",
    "norse": "Norse, batched float32",
    "lava": "Lava, fixed point",
}
PEERS = ("brian2-1", "brian2-2", "norse", "lava")
TURNS, GRID_TURNS = 12, 4
RUNNER_SECONDS = 15  # a slow runner gets no more turns than fit in this
Measured = dict[str, dict[str, Any]]


def runners_for(workload: str) -> list[str]:
    runners = ["native", "brian2-1", "brian2-2"]
    if workload in workloads.GRID:
        # Norse does the same work at any activity, so its only chance is where that is highest.
        return [*runners, "norse"] if workload.endswith("-30") else runners
    # Lava is far behind on the smallest network, and its time grows with the neurons.
    return ["native", "loihi", *runners[1:], "norse", *["lava"] * (workload == "recurrent")]


def measure(runners: list[str], workload: str, builds: Path) -> Measured:
    """Each in a process of its own, so that start-up and memory are its own too.

    Then they take turns, so that a slow spell of the machine hits all alike.
    """
    measured, processes = {}, {}
    with ExitStack() as stack:
        for runner in runners:
            print(f"{workload} on {runner}", file=sys.stderr)
            folder, launched = builds / f"{workload}-{runner}", str(time.time())
            command = [sys.executable, HERE / "runners.py", runner, workload, folder, launched]
            process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
            processes[runner] = stack.enter_context(process)
            measured[runner] = answer(process)
        for turn in range(GRID_TURNS if workload in workloads.GRID else TURNS):
            for runner, process in processes.items():
                if measured[runner]["run"] * (turn + 1) < RUNNER_SECONDS:
                    print(file=process.stdin, flush=True)
                    measured[runner] = answer(process)
    return measured


def answer(process: subprocess.Popen[str]) -> dict[str, Any]:
    for line in process.stdout or ():
        if line.startswith("{"):
            return json.loads(line)
    sys.exit(f"This failed: {process.args}")


def agreement(runner: str, measured: Measured) -> str:
    """Lava is held to `loihi`, whose arithmetic it shares, and all others to `native`."""
    reference = "loihi" if runner == "lava" and "loihi" in measured else "native"
    mine, theirs = measured[runner], measured[reference]
    if runner == reference:
        return f"{mine['spikes']:,}"
    if mine["digest"] == theirs["digest"]:
        return f"as `{reference}`"
    return f"differ ({mine['spikes']:,})"


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


def print_headline(workload: str, measured: Measured) -> None:
    columns = "Run", "× `native`", "Compile", "First result", "Whole process", "Peak memory"
    print_header(workload.capitalize(), *columns, "Output spikes")
    for runner, row in measured.items():
        print_row(
            LABELS[runner],
            f"{row['run'] * 1e3:,.0f} ms",
            f"{row['run'] / measured['native']['run']:,.1f}",
            f"{row['compile']:.1f} s",
            f"{row['first_result']:.1f} s",
            f"{row['process']:.1f} s",
            f"{row['peak_mb']:,.0f} MB",
            agreement(runner, measured),
        )


def print_grid(cells: dict[str, Measured]) -> None:
    print_header(
        "Kind", "Neurons", "Active", "`native`", "Fastest peer", "Speed-up", "Brian2's spikes"
    )
    ratios = []
    for name, measured in cells.items():
        kind, size, percent = name.split("-")
        peer = min((each for each in PEERS if each in measured), key=lambda p: measured[p]["run"])
        ratios.append(measured[peer]["run"] / measured["native"]["run"])
        print_row(
            kind,
            f"{int(size):,}",
            f"{percent}%",
            f"{measured['native']['run'] * 1e3:,.1f} ms",
            f"{measured[peer]['run'] * 1e3:,.1f} ms, {peer}",
            f"{ratios[-1]:.1f}×",
            agreement("brian2-1", measured) if "brian2-1" in measured else "not run",
        )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}×, least {min(ratios):.1f}×.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--builds", type=Path, help="keep Brian2's C++ builds here, to reuse them")
    parser.add_argument("--skip", nargs="+", default=[], choices=[*PEERS, "loihi"])
    options = parser.parse_args()
    names = options.workloads or workloads.HEADLINE
    names = [each for name in names for each in (workloads.GRID if name == "grid" else [name])]
    cells, faults = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            runners = [each for each in runners_for(name) if each not in options.skip]
            measured = measure(runners, name, options.builds or Path(scratch))
            # Norse runs in float32 and `loihi` in integers, so only these must agree exactly.
            exact = {"brian2-1", "brian2-2"}.intersection(runners)
            faults += [(name, each) for each in exact if "differ" in agreement(each, measured)]
            if name in workloads.GRID:
                cells[name] = measured
            else:
                print_headline(name, measured)
    if cells:
        print_grid(cells)
    if not options.workloads:
        subprocess.run([sys.executable, HERE / "truenorth_chip.py"], check=True)
    if faults:
        sys.exit(f"Spikes differ from native's: {faults}")


if __name__ == "__main__":
    main()
