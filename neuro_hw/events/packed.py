"""Formats that faery decodes: AEDAT 4, EVT2, EVT3 and Event Stream.

faery passes over a cut-off last record and overwrites times that step back, without a word. The
checks here bring both to light.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from neuro_hw import registry
from neuro_hw.errors import InputError, NeuroHWError
from neuro_hw.events.binary import RESET_US, header_size, text_header
from neuro_hw.events.recording import checked_size, structured_columns
from neuro_hw.events.source import Notes, Packet, Source, cut_short, records

_EVT_SIDE = 2048  # all that 11 address bits can hold
_AEDAT4_MAGIC_BYTES = 14


@contextmanager
def _faery(path: Path) -> Iterator[Any]:
    registry.require(f"Reading {path.name}", "pip install faery", "faery")
    import faery

    try:
        yield faery
    except BaseException as error:
        # A panic in faery's Rust code is no Exception, and its class cannot be imported.
        failed = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if not failed or isinstance(error, NeuroHWError):
            raise
        raise InputError(f"{path} is damaged: {error}. Copy or export it again.") from error


def _decoded(path: Path, file_type: str, **options: Any) -> tuple[Source, Any]:
    with _faery(path) as faery:
        decoder = faery.file_decoder.Decoder(path, file_type=file_type, **options)

    def packets() -> Iterator[Packet]:
        with _faery(path):
            for array in decoder:
                yield structured_columns(array)

    return Source(packets, decoder.dimensions()), decoder


def open_aedat4(path: Path, notes: Notes) -> Source:
    _check_aedat4(path)
    source, decoder = _decoded(path, "aedat")
    with _faery(path) as faery, faery.aedat.Decoder(path) as container:
        cameras = sum(track.data_type == "events" for track in container.tracks())
    if cameras > 1:
        notes[f"Of {cameras} event streams, only stream {decoder.track_id} was read."] = None
    return source


def _check_aedat4(path: Path) -> None:
    """faery trusts the header's offsets and the packets' lengths, and would crash on bad ones."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(_AEDAT4_MAGIC_BYTES)
        length = int.from_bytes(file.read(4), "little")
        if file.tell() + length > size:
            raise cut_short(path)
        try:
            end = _aedat4_data_end(file.read(length))
        except (struct.error, ValueError) as error:
            raise InputError(f"{path} has a damaged header. Copy or export it again.") from error
        if end > size:
            raise cut_short(path)
        position = file.tell()
        while position < (size if end < 0 else end):
            file.seek(position + 4)
            following = position + 8 + int.from_bytes(file.read(4), "little")
            if following > size:
                raise cut_short(path, position if end < 0 else None)
            position = following


def _aedat4_data_end(header: bytes) -> int:
    """Follow every offset in the header's flatbuffer. Returns where packets end, or -1."""

    def read(code: str, at: int) -> Any:
        if at < 0:
            raise ValueError("negative offset")
        return struct.unpack_from("<" + code, header, at)[0]

    table = read("I", 0)
    vtable = table - read("i", table)
    compression, end, description = (
        read("H", vtable + slot) if slot < read("H", vtable) else 0 for slot in (4, 6, 8)
    )
    read("i", table + compression)
    text = table + description + read("I", table + description)
    read(f"{read('I', text)}s", text + 4).decode()
    return read("q", table + end) if end else -1


def open_evt(path: Path, notes: Notes) -> Source:
    header, offset = text_header(path, b"%")
    named = re.search(r"(?:evt ?|% version )(\d)\.?(\d)?", header)
    version = f"{named[1]}.{named[2] or 0}" if named else "missing"
    if version not in ("2.0", "3.0"):
        raise InputError(
            f"{path}: the EVT version in its header is {version}, and only 2.0 and 3.0 can be "
            "read. Convert it to DAT or CSV with the camera's software."
        )
    size = header_size(header)
    _check_evt_clock(path, offset, version, notes)
    source, _ = _decoded(
        path,
        "evt",
        dimensions_fallback=checked_size(*size) if size else (_EVT_SIDE, _EVT_SIDE),
        version_fallback=f"evt{version[0]}",
    )
    return Source(source.packets, size)


def _check_evt_clock(path: Path, offset: int, version: str, notes: Notes) -> None:
    """Follow the words that carry the clock's high and low bits, and see whether it steps back."""
    evt2 = version == "2.0"
    word_bits, low_bits = (32, 6) if evt2 else (16, 12)
    high_range = 1 << word_bits - 4
    high = np.zeros(0, np.int64)
    last = np.zeros(0, np.int64)
    for words in records(path, offset, np.dtype(f"<u{word_bits // 8}")):
        kind = words >> word_bits - 4
        is_high = kind == 8
        high = np.append(high[-1:], words[is_high] % high_range).astype(np.int64)
        steps = (np.diff(high) + high_range // 2) % high_range - high_range // 2
        # After any step back in EVT2's high bits, faery would add a whole overflow of 4.8 hours.
        if steps.min(initial=0) << low_bits < (0 if evt2 else -RESET_US):
            raise InputError(
                f"{path}: its clock jumps back by {-steps.min() << low_bits:,} µs, so it is "
                "damaged or holds two recordings. Copy or export it again."
            )
        timed = np.flatnonzero(kind < 2 if evt2 else kind == 6)
        if len(high) and len(timed):
            latest = np.cumsum(is_high)[timed] + len(high) - 1 - np.count_nonzero(is_high)
            low = words[timed] >> (22 if evt2 else 0) & (1 << low_bits) - 1
            last = np.append(last[-1:], (high[latest] << low_bits | low)[latest >= 0])
            back = -np.diff(last)
            if ((back > 0) & (back <= RESET_US)).any():
                notes["Times step back in places; those events got the latest time before."] = None


def open_event_stream(path: Path, notes: Notes) -> Source:
    with _faery(path) as faery, faery.es.Decoder(path, 0) as decoder:
        kind, size = decoder.event_type, decoder.dimensions
    if kind not in ("dvs", "atis"):
        raise InputError(f"{path} holds {kind} events. Give a DVS or ATIS recording.")

    def packets() -> Iterator[Packet]:
        last = b""
        with _faery(path) as faery, faery.es.Decoder(path, 0) as decoder:
            for array in filter(len, decoder):
                last = struct.pack("<HH", array["x"][-1], array["y"][-1])
                t, x, y, p = structured_columns(
                    array[~array["exposure"]] if kind == "atis" else array
                )
                yield t, x, size[1] - 1 - y, p  # the format counts rows from the bottom
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 2**16, 0))
            # Only the bytes that mark passing time may follow the last event's x and y.
            tail = file.read().rstrip(b"\xfc\xfd\xfe\xff" if kind == "atis" else b"\xfe\xff")
        if len(tail) >= len(last) and not tail.endswith(last):
            raise cut_short(path)

    return Source(packets, size)
