"""The stated limits. They sit well above real use, and turn a hopeless job into a quick refusal."""

from collections.abc import Iterator
from contextlib import contextmanager

from neuro_hw.errors import LimitError

MAX_FILE_BYTES = 4 * 2**30  # a network or result file's arrays, once unpacked
MAX_NODES = 10_000
MAX_CONNECTIONS = 20_000  # pairs of a source layer and a distinct delay that reach one node
MAX_NESTING = 32
MAX_NEURONS = 200_000_000
MAX_DELAY_STEPS = 100_000
MAX_STEPS = 100_000_000
MAX_ARRAY_BYTES = 8 * 2**30  # any one dense input, probe or weight matrix


def check(value: float, limit: int, what: str, cure: str) -> None:
    if value > limit:
        raise LimitError(f"{what} is {value:,.0f}, past the limit of {limit:,}. {cure}")


def check_steps(steps: float) -> None:
    cure = "Check the input's time unit, cut it to a window, or use a longer dt."
    check(steps, MAX_STEPS, "The number of steps", cure)


def check_array(size_bytes: float, what: str, cure: str) -> None:
    check(size_bytes, MAX_ARRAY_BYTES, f"{what}'s size in bytes", cure)


@contextmanager
def fitting(what: str, cure: str) -> Iterator[None]:
    """A job within every limit may still be too large for the machine."""
    try:
        yield
    except MemoryError as error:
        raise LimitError(f"{what} does not fit in this machine's memory. {cure}") from error
