"""A grid over networks, backends, chips, parameters and samples, run on a Dask cluster."""

from neuro_hw.sweeps.running import sweep
from neuro_hw.sweeps.summary import plot, summarise

__all__ = ["plot", "summarise", "sweep"]
