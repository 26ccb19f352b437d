"""The default backend: a Program in float64 on the event-driven engine."""

from neuro_hw.backend import Backend, Engine, Options
from neuro_hw.program import Program


def prepare(program: Program, options: Options) -> Engine:
    from neuro_hw.simulators.engine import float_runner

    return float_runner(program)


BACKEND = Backend("Event-driven Numba engine, float64", prepare)
