"""Run the conformance cases on every backend, and rewrite the table in docs/conformance.md."""

from itertools import groupby
from pathlib import Path

from neuro_hw.conformance.suite import CASES, run_suite
from neuro_hw.files import replacing

BACKENDS = ("brian2", "native", "norse", "loihi", "lava", "truenorth")
PAGE = Path(__file__).parents[1] / "docs" / "conformance.md"
MARK = "<!-- benchmarks/support_table.py writes the rest of this page. -->\n"


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |".replace("*", r"\*")


def main() -> None:
    outcomes = [run_suite(backend) for backend in BACKENDS]
    rule = "|---" * (1 + len(BACKENDS)) + "|"
    lines = ["", row("Cases", *BACKENDS), rule]
    labels = [[outcome.label for outcome in each.values()] for each in outcomes]
    for label in sorted(set().union(*labels), key=lambda label: ("passed" not in label, label)):
        lines.append(row(label, *(each.count(label) for each in labels)))
    for topic, cases in groupby(CASES.values(), lambda case: case.topic):
        lines += ["", f"### {topic}", "", row("Case", *BACKENDS), rule]
        for case in cases:
            found = (each[case.name].label for each in outcomes)
            lines.append(row(f"`{case.name}`: {case.summary}", *found))
    introduction = PAGE.read_text("utf-8").partition(MARK)[0]
    with replacing(PAGE) as draft:
        draft.write_text(introduction + MARK + "\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main()
