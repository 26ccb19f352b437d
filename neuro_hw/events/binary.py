"""Formats with one fixed-size record per event: AEDAT 2.0, DAT and N-MNIST."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from neuro_hw.errors import InputError
from neuro_hw.events.source import Notes, Packet, Source, cut_short, records

# A 32-bit clock that goes back further than this was reset; less is jitter in the read-out.
RESET_US = 100_000
_TEXT_LINE = re.compile(rb"[^\x00-\x08\x0b\x0c\x0e-\x1f]*\n")
_AEDAT_RECORD = np.dtype([("address", ">u4"), ("t", ">u4")])
_DAT_RECORD = np.dtype([("t", "<u4"), ("address", "<u4")])
_JAER_CHIPS = {
    "dvs128": (128, 128),
    "tmpdiff128": (128, 128),
    "davis128": (128, 128),
    "davis208": (208, 192),
    "davis240": (240, 180),
    "davis346": (346, 260),
    "davis640": (640, 480),
}


def text_header(path: Path, marker: bytes) -> tuple[str, int]:
    """The lines that open a binary file, in lower case, and their length in bytes."""
    lines: list[bytes] = []
    with path.open("rb") as file:
        # The first record may begin with the marker too, but it does not read as a line of text.
        while (line := file.readline(2**20)).startswith(marker) and _TEXT_LINE.fullmatch(line):
            if len(line) < 4 and lines and line.endswith(b"\r\n") != lines[0].endswith(b"\r\n"):
                break
            lines.append(line)
            if line.strip().lower() in (b"% end", b"#end of ascii header"):
                break
    header = b"".join(lines)
    return header.decode("latin-1").lower(), len(header)


def header_size(header: str) -> tuple[int, int] | None:
    """The sensor size in a Prophesee header."""
    if match := re.search(r"geometry (\d{1,9})x(\d{1,9})", header):
        return int(match[1]), int(match[2])
    width, height = (re.search(rf"\b{side}[ =](\d{{1,9}})", header) for side in ("width", "height"))
    return (int(width[1]), int(height[1])) if width and height else None


class _Clock:
    """Unwraps 32-bit microseconds, which overflow every 72 minutes."""

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.last: tuple[int, int] | None = None  # as stored, and unwrapped

    def unwrap(self, stored: np.ndarray) -> np.ndarray:
        t = stored.astype(np.int64)
        if not len(t):
            return t
        last_stored, last = self.last or (int(t[0]), int(t[0]))
        steps = np.diff(t, prepend=last_stored)
        if steps.min() < -RESET_US or steps.max() >= 2**31 or last != last_stored:
            steps = (steps + 2**31) % 2**32 - 2**31
            if (reset := steps < -RESET_US).any():
                steps[reset] = 0
                self.notes["The camera's clock jumps back, so later times were moved on."] = None
            t = last + np.cumsum(steps)
        self.last = int(stored[-1]), int(t[-1])
        return t


def open_aedat2(path: Path, notes: Notes) -> Source:
    header, offset = text_header(path, b"#")
    named = re.search(r"aechip: *(\S+)", header)
    chip = named[1].rpartition(".")[2] if named else ""
    size = next((size for name, size in _JAER_CHIPS.items() if name in chip), None)
    if chip and not size and "davis" not in chip:
        raise InputError(
            f"{path} comes from the chip {chip!r}, whose addresses are not known here; those of "
            "DVS128 and DAVIS cameras are. Export the events from jAER as a text table."
        )
    davis = "davis" in chip
    if not chip:
        first = next(records(path, offset, _AEDAT_RECORD), np.zeros(0, _AEDAT_RECORD))
        davis = bool((first["address"] >> 16).any())
        size = None if davis else (128, 128)
        camera = "DAVIS" if davis else "DVS128"
        notes[f"The header names no camera; the addresses are those of a {camera}."] = None

    def packets() -> Iterator[Packet]:
        clock = _Clock(notes)
        for block in records(path, offset, _AEDAT_RECORD):
            address = block["address"].astype(np.uint32)
            # Frames, IMU samples and triggers share the stream, and set one of these bits.
            events = address & (1 << 31 | 1 << 10 if davis else 0xFFFF8000) == 0
            address, t = address[events], clock.unwrap(block["t"][events])
            if davis:
                yield t, address >> 12 & 0x3FF, address >> 22, address >> 11 & 1
            else:
                yield t, address >> 1 & 0x7F, address >> 8, address & 1

    return Source(packets, size)


def open_dat(path: Path, notes: Notes) -> Source:
    """Read here because faery rejects N-CARS' files, and overwrites times that step back."""
    header, offset = text_header(path, b"%")
    with path.open("rb") as file:
        file.seek(offset)
        kind = file.read(2)
    if len(kind) < 2:
        raise cut_short(path)
    if kind not in (b"\x00\x08", b"\x0c\x08"):
        raise InputError(
            f"{path} holds records of type {kind[0]} and {kind[1]} bytes, which are not contrast "
            "events. Use the recording's _cd.dat or _td.dat file."
        )
    x_bits, y_bits = (9, 8) if re.search(r"version [01]\b", header) else (14, 14)
    origin = re.search(r"% t0 (\d{1,18})\b", header)

    def packets() -> Iterator[Packet]:
        clock = _Clock(notes)
        for block in records(path, offset + 2, _DAT_RECORD):
            address = block["address"]
            t = clock.unwrap(block["t"]) + (int(origin[1]) if origin else 0)
            x, y = address & (1 << x_bits) - 1, address >> x_bits & (1 << y_bits) - 1
            yield t, x, y, address >> x_bits + y_bits & 0xF

    return Source(packets, header_size(header))


def open_nmnist(path: Path, notes: Notes) -> Source:
    """N-MNIST and N-Caltech101: x, y, then a polarity bit and 23 bits of time."""

    def packets() -> Iterator[Packet]:
        overflows = 0
        for block in records(path, 0, np.dtype((np.uint8, 5))):
            x, y, high, middle, low = block.T.astype(np.int64)
            marker = y == 240  # not an event: the clock overflowed
            passed = overflows + np.cumsum(marker)
            overflows = int(passed[-1])
            t = ((high & 0x7F) << 16 | middle << 8 | low) + (passed << 13)
            # The format has no signature, so disorder is the only sign of a foreign file.
            if np.count_nonzero(t[1:] < t[:-1] - RESET_US) > len(t) // 10:
                raise InputError(
                    f"{path} is not in N-MNIST's format: read so, its times jump about. "
                    "Convert it to a t,x,y,p table."
                )
            yield t[~marker], x[~marker], y[~marker], high[~marker] >> 7

    return Source(packets, least_size=(34, 34))
