"""A sweep's rows boiled down to one per point, and the picture of quality against energy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neuro_hw.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LABELS = 12  # beyond this many points, only the front is labelled


def _point_columns(table: pd.DataFrame) -> list[str]:
    return list(table.columns[: table.columns.get_loc("sample")])


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """A row per point with its means over the samples.

    `pareto` marks the points that no other beats in both energy and accuracy, or task error. A
    point that failed on any sample is left off the front, since its means cover easier work.
    """
    groups = table.groupby(_point_columns(table), dropna=False, sort=False)
    means = ("error", "spikes", "synaptic_events", "energy", "latency", "power")
    summary = groups.agg(
        samples=("sample", "size"),
        failed=("problem", "count"),
        accuracy=("correct", "mean"),
        error_name=("error_name", "first"),
        cores=("cores", "max"),
        **{name: (name, "mean") for name in means},
    ).reset_index()
    summary = summary.astype(dict.fromkeys(("accuracy", *means), float))
    summary["pareto"] = False
    for _, part, loss in _comparable(summary):
        energy = part["energy"].to_numpy()
        order = np.lexsort((loss, energy))
        best = np.minimum.accumulate(loss[order])
        leaders = order[np.append(True, best[1:] < best[:-1])]
        front = set(zip(energy[leaders], loss[leaders], strict=True))
        summary.loc[part.index, "pareto"] = [
            pair in front for pair in zip(energy, loss, strict=True)
        ]
    return summary


def _comparable(summary: pd.DataFrame) -> list[tuple[str, pd.DataFrame, np.ndarray]]:
    """The points that have an energy, by their measure of quality, with a loss to keep low."""
    # With no core in use the host did the work, and 0 J would beat every real point.
    priced = summary[(summary["energy"] > 0) & (summary["failed"] == 0)]
    classified = priced[priced["accuracy"].notna()]
    found = (
        [("accuracy", classified, -classified["accuracy"].to_numpy())] if len(classified) else []
    )
    for name, part in priced[priced["error"].notna()].groupby("error_name", sort=False):
        found.append((str(name), part, part["error"].to_numpy()))
    return found


def varied_columns(summary: pd.DataFrame) -> list[str]:
    """The columns that tell the points apart."""
    names = summary.columns[: summary.columns.get_loc("samples")]
    return [name for name in names if summary[name].nunique(dropna=False) > 1]


def plot(table: pd.DataFrame) -> Figure:
    """Accuracy or task error against energy, with the Pareto front. A panel for each measure."""
    from matplotlib.figure import Figure

    summary = summarise(table)
    panels = _comparable(summary)
    if not panels:
        raise InputError(
            "No point has both an energy and a score to plot. Sweep over a chip, with labelled "
            "samples or a library network's built-in stimulus."
        )
    figure = Figure(figsize=(7 * len(panels), 4.8), layout="constrained")
    for axes, (name, part, loss) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        _draw(axes, part.assign(quality=np.abs(loss)))
        axes.set_ylabel(name, parse_math=False)
    return figure


def _draw(axes: Any, points: pd.DataFrame) -> None:
    front = points[points["pareto"]].sort_values("energy")
    (line,) = axes.step(front["energy"], front["quality"], "k--", where="post", linewidth=1)
    marks = {
        str(chip): axes.scatter(part["energy"], part["quality"], zorder=3)
        for chip, part in points.groupby("chip", sort=False)
    }
    names = [name for name in varied_columns(points) if name != "chip"]
    if points.groupby("chip")["backend"].nunique().max() == 1:
        names = [name for name in names if name != "backend"]
    for _, point in (points if len(points) <= _MAX_LABELS else front).iterrows():
        label = "\n".join(f"{name}={point[name]}" for name in names if pd.notna(point[name]))
        place = point["energy"], point["quality"]
        axes.annotate(label, place, (5, 4), textcoords="offset points", size=8, parse_math=False)
    legend = axes.legend([*marks.values(), line], [*marks, "Pareto front"])
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set(xscale="log", xlabel="estimated energy per sample (J)")
    axes.margins(0.15)
    axes.grid(alpha=0.3)
