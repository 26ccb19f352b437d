"""What commands print. Results go to stdout; notes, errors and progress go to stderr.

Text is printed as it is, never as markup, and control characters in it are spelled out.
"""

from __future__ import annotations

import re
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

from neuro_hw import progress

QUIET_S = 1.0  # work that ends sooner shows no progress
REDRAW_S = 0.2
LOG_EVERY_S = 5.0  # between progress lines, when stderr is no terminal
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Status:
    """The one line of progress. A thread draws it, so that it moves during long calls."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.work: tuple[str, float, float | None] | None = None
        self.drawn = False

    def update(self, what: str, done: float, total: float | None) -> None:
        self.work = what, done, total

    def erase(self) -> None:
        if self.drawn:
            self.drawn = False
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()

    def draw_until(self, stop: threading.Event) -> None:
        started, pause = time.monotonic(), QUIET_S
        live = sys.stderr.isatty()
        while not stop.wait(pause):
            pause = REDRAW_S
            with self.lock, suppress(OSError):
                if not self.work:
                    continue
                what, done, total = self.work
                amount = f" {done / total:.0%}" if total else f" {done:,.0f}" if done else ""
                line = plain(f"{what}{amount} ({time.monotonic() - started:.0f} s)")
                if live:
                    line = line.replace("\n", " ")[: shutil.get_terminal_size().columns - 1]
                    _write(sys.stderr, f"\r{line}\x1b[K")
                    self.drawn = True
                else:
                    _write(sys.stderr, f"{line}\n")
                    pause = LOG_EVERY_S


_status = _Status()
show_progress = _status.update


@contextmanager
def showing_progress() -> Iterator[None]:
    stop = threading.Event()
    painter = threading.Thread(target=_status.draw_until, args=(stop,), daemon=True)
    painter.start()
    try:
        with progress.watching(show_progress):
            yield
    finally:
        stop.set()
        painter.join()
        _status.work = None
        _status.erase()


def plain(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def _print(stream: TextIO, text: object) -> None:
    with _status.lock:
        _status.work = None
        _status.erase()
        _write(stream, plain(str(text)) + "\n")


def say(text: object = "") -> None:
    _print(sys.stdout, text)


def warn(text: object) -> None:
    with suppress(OSError):  # there is nowhere left to report that
        _print(sys.stderr, text)


def note(notes: Iterable[str]) -> None:
    for each in dict.fromkeys(notes):
        warn(f"note: {each}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns padded with spaces. Whole numbers are grouped and stand to the right."""
    body = list(rows)
    lines = [
        [plain(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row]
        for row in (header, *body)
    ]
    columns = []
    for place, column in enumerate(zip(*lines, strict=True)):
        pad = str.rjust if any(isinstance(row[place], int) for row in body) else str.ljust
        width = max(map(len, column))
        columns.append([pad(cell, width) for cell in column])
    say("\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True)))
