"""What each file format hands to the reader, and the guesses that several formats need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from neuro_hw.errors import InputError
from neuro_hw.events.recording import whole_numbers

Packet = tuple[np.ndarray, ...]  # t, x, y and p as stored, in the file's order
Notes = dict[str, None]  # an ordered set, so that a second pass over a file adds nothing

PACKET_EVENTS = 2**17
UNIT_US = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
# The orders in which data sets and camera software write columns without names.
COLUMN_ORDERS = ("txyp", "xypt", "xytp", "tpxy")
EPOCH_NS = 10**17  # as microseconds, this would be the year 5138


@dataclass(frozen=True)
class Source:
    packets: Callable[[], Iterator[Packet]]  # each call starts from the beginning
    size: tuple[int, int] | None = None  # if the file states it
    unit: str | None = "us"  # of t; None if the file does not say
    least_size: tuple[int, int] = (1, 1)  # below which a size taken from the events does not go


def cut_short(path: Path, whole_bytes: int | None = None) -> InputError:
    cure = "" if whole_bytes is None else f", or keep its first {whole_bytes} bytes"
    return InputError(f"{path} is truncated: it ends inside a record. Copy it again{cure}.")


def check_whole_records(path: Path, offset: int, record_bytes: int) -> None:
    size = path.stat().st_size
    if size < offset:
        raise cut_short(path)
    if rest := (size - offset) % record_bytes:
        raise cut_short(path, size - rest)


def records(path: Path, offset: int, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Fixed-size records from `offset` on, a packet at a time."""
    check_whole_records(path, offset, dtype.itemsize)
    with path.open("rb") as file:
        file.seek(offset)
        while block := file.read(PACKET_EVENTS * dtype.itemsize):
            yield np.frombuffer(block, dtype, len(block) // dtype.itemsize)


def guess_order(path: Path, columns: Sequence[np.ndarray], notes: Notes) -> list[int]:
    """Where t, x, y and p are among four columns without names."""

    def fits(order: str) -> bool:
        t, x, y, p = (columns[order.index(name)] for name in "txyp")
        pixels = all(((each >= 0) & (each % 1 == 0)).all() for each in (x, y))
        rising = np.count_nonzero(t[1:] < t[:-1]) <= len(t) // 20
        # Times that stay within -1 to 1 and are whole would be a column of polarities.
        timelike = len(t) < 4 or not np.isin(t, (-1, 0, 1)).all() or not t.any()
        return bool(pixels and rising and timelike and np.isin(p, (-1, 0, 1)).all())

    with np.errstate(invalid="ignore"):
        orders = [order for order in COLUMN_ORDERS if fits(order)]
    if len(orders) != 1:
        likely = " or ".join(",".join(order) for order in orders)
        raise InputError(
            f"{path} does not name its columns, and their order is ambiguous"
            f"{f' ({likely})' if likely else ''}. Name them t, x, y and p: in a header line, or "
            "as the fields of a structured array."
        )
    notes[f"The columns have no names, and were read as {','.join(orders[0])}."] = None
    return [orders[0].index(name) for name in "txyp"]


def guess_unit(path: Path, t: np.ndarray, notes: Notes) -> str:
    """The unit of times that come without one."""
    t = t[np.isfinite(t)]
    if t.dtype.kind != "f" or not (t % 1).any():
        unit = "ns" if len(t) and t.max() >= EPOCH_NS else "us"
    else:
        # Microseconds written as seconds need more than three decimals; as milliseconds, three.
        fraction = t.astype(np.float64) % 1 * 1e3
        noise = np.maximum(np.spacing(np.abs(t)) * 2e3, 1e-7)
        coarse = (np.abs(fraction - np.rint(fraction)) <= noise).all()
        gaps = np.diff(np.unique(t))
        if coarse or (len(gaps) and np.median(gaps) > 0.5):
            raise InputError(
                f"{path}: the unit of t is ambiguous, as {t[(t % 1).argmax()]} may be seconds, "
                "milliseconds, or microseconds with a thousands point. Remove such points, or give "
                "--time-unit s, ms or us (time_unit= in Python)."
            )
        unit = "s"
    if unit != "us":
        notes[f"t has no unit, and was read as {unit}."] = None
    return unit


def microseconds(t: np.ndarray, unit: str, rounding: bool) -> np.ndarray:
    """Times as int64. Without `rounding`, fractions of a microsecond are an error."""
    if t.dtype.kind in "iu" and unit == "ns":
        t = t // 1000 + (t % 1000 >= 500)
    elif unit != "us" or (rounding and t.dtype.kind == "f"):
        # Whole and fractional parts go apart, since Unix time in seconds fills a float.
        with np.errstate(invalid="ignore", over="ignore"):
            fraction, whole = np.modf(t.astype(np.float64))
            t = np.rint(whole * UNIT_US[unit] + fraction * UNIT_US[unit])
    return whole_numbers(t, "t").astype(np.int64, copy=False)


def check_time_unit(unit: str | None) -> None:
    if unit is not None and unit not in UNIT_US:
        raise InputError(f"Unknown time unit {unit!r}. Choose from: {', '.join(UNIT_US)}.")
