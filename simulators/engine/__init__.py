"""The event-driven engine behind the `native` and `loihi` backends."""

from neuro_hw.simulators.engine.models import float_runner, loihi_runner

__all__ = ["float_runner", "loihi_runner"]
