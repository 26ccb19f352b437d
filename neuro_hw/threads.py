"""Threads for many short jobs that are part Python and part kernel."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Outcome = TypeVar("Outcome")

# A thread that keeps its turn for longer is working on large arrays, and others may work beside it.
_PATIENCE_SECONDS = 1e-3


class _Turn(threading.local):
    lock: Any = None  # while this thread holds it


_turn = _Turn()


def cpu_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_turns(job: Callable[[Any], Outcome]) -> Callable[[Any], Outcome]:
    """Threads that run the job take turns, except `alongside`.

    NumPy lets go of the GIL even for small arrays, and passing it to and fro at each of those
    calls costs more than they do.
    """
    lock = threading.Lock()

    def run(argument: Any) -> Outcome:
        _take(lock)
        try:
            return job(argument)
        finally:
            _give_up()

    return run


@contextmanager
def alongside() -> Iterator[None]:
    """Work that releases the GIL for long, during which another thread may have its turn."""
    lock = _give_up()
    yield
    if lock:
        _take(lock)


def _take(lock: Any) -> None:
    if lock.acquire(timeout=_PATIENCE_SECONDS):
        _turn.lock = lock


def _give_up() -> Any:
    lock, _turn.lock = _turn.lock, None
    if lock:
        lock.release()
    return lock
