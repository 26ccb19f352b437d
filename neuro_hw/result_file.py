"""A Result as one versioned HDF5 file. docs/running.md describes the layout."""

import json
import math
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import h5py
import numpy as np

from neuro_hw import hdf5
from neuro_hw.cost.chip import parse_chip
from neuro_hw.cost.usage import Usage
from neuro_hw.counts import Counts
from neuro_hw.errors import InputError
from neuro_hw.files import PathLike, replacing
from neuro_hw.result import Result
from neuro_hw.signals import Signal, Spikes, Trace

FORMAT = "neuro-hw result"
VERSION = 1
_SCALARS = {
    "backend": str,
    "dt": float,
    "step_time": float,
    "steps": int,
    "first_step": int,
    "lag": int,
    "merged_events": int,
    "wall_time": float,
}


def save(result: Result, path: PathLike) -> None:
    # Names go in the header, since HDF5 would read a slash in one as a path.
    header = {
        **{key: kind(getattr(result, key)) for key, kind in _SCALARS.items()},
        "start_us": result.start_us,
        "outputs": result.outputs,
        "notes": result.notes,
        "layer_counts": {name: astuple(each) for name, each in result.layer_counts.items()},
        "signals": [{"name": name, "shape": each.shape} for name, each in result.signals.items()],
        "chip": result.chip and result.chip.text,
    }
    # Through a Python file, a full disk is a plain OSError.
    with replacing(path) as draft, draft.open("w+b") as raw, h5py.File(raw, "w") as file:
        file.attrs.update(format=FORMAT, version=VERSION)
        file["header"] = json.dumps(header)
        for number, signal in enumerate(result.signals.values()):
            names = ("step", "index") if isinstance(signal, Spikes) else ("values",)
            _write(file, f"signals/{number}", {name: getattr(signal, name) for name in names})
        if result.usage is not None:
            _write(file, "usage", result.usage.to_arrays())


def _write(file: h5py.File, name: str, arrays: Mapping[str, np.ndarray]) -> None:
    group = file.create_group(name)
    for key, array in arrays.items():
        if array.dtype.kind in "UO":
            group.create_dataset(key, data=array.astype(object), dtype=h5py.string_dtype())
        elif array.ndim and array.size:
            packing = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
            group.create_dataset(key, data=array, fletcher32=True, **packing)
        else:
            group[key] = array


def load(path: PathLike) -> Result:
    with hdf5.opening(path, FORMAT, InputError) as file:
        if str(file.attrs.get("format")) != FORMAT:
            raise InputError(f"{path} is not a result file. Give one that Result.save wrote.")
        if (version := int(file.attrs["version"])) > VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade neuro-hw to read it.")
        header = json.loads(_read(file["header"]).item())
        signals = {
            entry["name"]: _signal(file[f"signals/{number}"], entry["shape"], header["steps"])
            for number, entry in enumerate(header["signals"])
        }
        usage = {key: _read(item) for key, item in file.get("usage", {}).items()}
        scalars: dict[str, Any] = {key: kind(header[key]) for key, kind in _SCALARS.items()}
        return Result(
            signals,
            tuple(header["outputs"]),
            start_us=header["start_us"],
            layer_counts={name: Counts(*row) for name, row in dict(header["layer_counts"]).items()},
            usage=Usage.from_arrays(usage) if usage else None,
            chip=parse_chip(header["chip"]) if header["chip"] else None,
            notes=tuple(header["notes"]),
            **scalars,
        )


def _read(dataset: h5py.Dataset) -> np.ndarray:
    if not isinstance(dataset, h5py.Dataset):
        raise ValueError(f"{dataset.name} is not an array")
    is_text = h5py.check_string_dtype(dataset.dtype)
    return np.array(dataset.asstr()[()], str) if is_text else np.asarray(dataset[()])


def _signal(group: h5py.Group, shape: list[int], steps: int) -> Signal:
    if "values" in group:
        return Trace(_read(group["values"]).astype(np.float64).reshape(steps, *shape))
    step, index = _read(group["step"]), _read(group["index"])
    if not ((step >= 0) & (step < steps) & (index >= 0) & (index < math.prod(shape))).all():
        raise ValueError(f"{group.name} has spikes outside its layer or its run")
    return Spikes.of(shape, steps, step, index)
