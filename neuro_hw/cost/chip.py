"""Chip profiles: limits, mesh and cost coefficients, each with its source, read from TOML."""

from __future__ import annotations

import math
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from neuro_hw import registry
from neuro_hw.errors import InputError
from neuro_hw.files import PathLike

MAX_PROFILE_BYTES = 2**20
MAX_LIMIT = 2**31 - 1
MAX_MESH_SIDE = 1024

# From the best evidence to the worst.
GRADES = {
    "run": "reproduced by running code",
    "code": "read in a public implementation or its logs",
    "second-hand": "a paper's figure, taken from someone else's notes",
    "unverified": "an assumption, or a figure whose source was not opened",
}

# By family: the limits that a profile must state, and those that it may.
LIMITS = {
    "loihi": (
        ("neurons_per_core", "synapse_memory_bytes", "max_delay", "weight_bits", "graded_spikes"),
        (
            "core_memory_bytes",
            "input_axons",
            "output_axons",
            "delay_slots",
            "decay_profiles",
            "threshold_profiles",
        ),
    ),
    "truenorth": (
        (
            "neurons_per_core",
            "axons_per_core",
            "axon_types",
            "max_weight",
            "potential_bits",
            "max_delay",
            "max_hops",
        ),
        (),
    ),
}

_OPERATIONS = ("synapse", "update", "spike", "message", "hop_x", "hop_y")
_ENERGIES = ("static_power", *(f"{each}_energy" for each in _OPERATIONS))
_TIMES = (*(f"{each}_time" for each in (*_OPERATIONS, "receive")), "barrier_time")
# A TrueNorth step takes one tick whatever happens in it. A Loihi step takes as long as its work.
COEFFICIENTS = {"loihi": (*_ENERGIES, *_TIMES), "truenorth": (*_ENERGIES, "tick_time")}


@dataclass(frozen=True)
class Source:
    citation: str
    grade: str  # a key of GRADES


@dataclass(frozen=True)
class Figure:
    """A number and where it comes from. The barrier's value is pairs of tiles and seconds."""

    value: Any
    source: Source
    note: str = ""


@dataclass(frozen=True)
class Mesh:
    """One chip's grid of routers. Further chips continue the grid along x and y."""

    width: int
    height: int
    cores_per_tile: int

    @property
    def cores(self) -> int:
        return self.width * self.height * self.cores_per_tile


@dataclass(frozen=True)
class Coefficients:
    """One consistent reading of the sources, in joules, seconds and watts a core."""

    name: str
    figures: Mapping[str, Figure]

    def __getitem__(self, key: str) -> Any:
        return self.figures[key].value


@dataclass(frozen=True)
class Chip:
    """Two chips are equal if their profiles' texts are."""

    name: str
    family: str  # "loihi" or "truenorth"
    text: str = field(repr=False)  # the TOML that `parse_chip` turns into this chip
    mesh: Mesh = field(compare=False, repr=False)
    limit_figures: Mapping[str, Figure] = field(compare=False, repr=False)
    # The first gives the estimate, and all of them together give its range.
    costs: tuple[Coefficients, ...] = field(compare=False, repr=False)
    assumptions: tuple[str, ...] = field(compare=False, repr=False)

    @property
    def limits(self) -> dict[str, int]:
        """By the names in LIMITS. An optional limit that the chip does not have is absent."""
        return {name: figure.value for name, figure in self.limit_figures.items()}

    @property
    def grade(self) -> str:
        """The worst grade among the coefficients of the estimate."""
        grades = (figure.source.grade for figure in self.costs[0].figures.values())
        return max(grades, key=list(GRADES).index)


def chip_names() -> list[str]:
    return sorted(_installed())


def load_chip(chip: Chip | PathLike) -> Chip:
    """An installed profile by name, or a user's profile by its path."""
    if isinstance(chip, Chip):
        return chip
    if isinstance(chip, str) and chip in _installed():
        owners = _installed()[chip]
        if len(owners) > 1:
            raise InputError(
                f"The chip {chip!r} is provided by {' and '.join(owners)}. Uninstall one of them."
            )
        return parse_chip(next(iter(owners.values())), origin=chip)
    path = Path(chip)
    try:
        if not path.is_file():
            raise InputError(
                f"Unknown chip {str(chip)!r}. Choose from {', '.join(chip_names())}, "
                "or give the path of a TOML profile."
            )
        if path.stat().st_size > MAX_PROFILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a chip profile. Check the path.")
        return parse_chip(path.read_text(encoding="utf-8-sig"), origin=str(path))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"Cannot read the chip profile {path}: {error}. It must be TOML in UTF-8."
        ) from error


def parse_chip(text: str, origin: str = "the text") -> Chip:
    try:
        return _chip(tomllib.loads(text), text)
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(
            f"Bad chip profile in {origin}: {error}. "
            "A built-in profile, such as load_chip('loihi1').text, shows the format."
        ) from error


@cache
def _installed() -> dict[str, dict[str, str]]:
    """The text of each profile, by chip name and then by the package that holds it."""
    found: dict[str, dict[str, str]] = {}
    for entry in registry.names("chip"):
        package = registry.load("chip", entry)
        for file in files(package).iterdir():
            if file.name.endswith(".toml"):
                owners = found.setdefault(file.name.removesuffix(".toml"), {})
                owners[package.__name__] = file.read_text(encoding="utf-8")
    return found


def _chip(data: dict[str, Any], text: str) -> Chip:
    required = ("name", "family", "sources", "mesh", "limits", "costs")
    _table(data, "the profile", required, ("assumptions",))
    family = _choice(data["family"], "family", LIMITS)
    sources = {
        key: _source(each, f"sources.{key}")
        for key, each in _typed(data["sources"], dict, "sources").items()
    }
    mesh = _table(data["mesh"], "mesh", ("width", "height", "cores_per_tile"))
    limits = {
        key: _figure(each, f"limits.{key}", sources, whole=True)
        for key, each in _table(data["limits"], "limits", *LIMITS[family]).items()
    }
    assumptions = _typed(data.get("assumptions", []), list, "assumptions")
    return Chip(
        _typed(data["name"], str, "name"),
        family,
        text,
        Mesh(**{key: _whole(each, f"mesh.{key}", MAX_MESH_SIDE) for key, each in mesh.items()}),
        limits,
        _costs(data["costs"], COEFFICIENTS[family], sources),
        tuple(_typed(each, str, "each of assumptions") for each in assumptions),
    )


def _costs(
    tables: Any, keys: tuple[str, ...], sources: Mapping[str, Source]
) -> tuple[Coefficients, ...]:
    if not isinstance(tables, list) or not 1 <= len(tables) <= 8:
        raise ValueError("there must be one to eight [[costs]] tables")
    costs: list[Coefficients] = []
    for number, table in enumerate(tables):
        where = f"costs[{number}]"
        _table(table, where, ("name",) if costs else ("name", *keys), keys)
        own = {k: _figure(table[k], f"{where}.{k}", sources) for k in keys if k in table}
        inherited = costs[0].figures if costs else {}
        costs.append(
            Coefficients(_typed(table["name"], str, f"{where}.name"), {**inherited, **own})
        )
    return tuple(costs)


def _source(table: Any, where: str) -> Source:
    _table(table, where, ("citation", "grade"))
    citation = _typed(table["citation"], str, f"{where}.citation")
    return Source(citation, _choice(table["grade"], f"{where}.grade", GRADES))


def _figure(table: Any, where: str, sources: Mapping[str, Source], whole: bool = False) -> Figure:
    value = _table(table, where, ("value", "source"), ("note",))["value"]
    if where.endswith(".graded_spikes"):
        value = _typed(value, bool, where)
    elif where.endswith(".barrier_time"):
        value = _barrier(value, where)
    else:
        value = _whole(value, where) if whole else _amount(value, where)
    if where.endswith(".tick_time") and not value:
        raise ValueError(f"{where} must be above 0")
    source = sources[_choice(table["source"], f"{where}.source", sources)]
    return Figure(value, source, _typed(table.get("note", ""), str, f"{where}.note"))


def _barrier(pairs: Any, where: str) -> tuple[tuple[int, float], ...]:
    if not _typed(pairs, list, where) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise ValueError(f"{where} must be a list of [tiles, seconds] pairs")
    return tuple(sorted((_whole(tiles, where), _amount(time, where)) for tiles, time in pairs))


def _table(
    table: Any, where: str, required: Collection[str], optional: Collection[str] = ()
) -> dict[str, Any]:
    for key in _typed(table, dict, where):
        _choice(key, f"each key of {where}", dict.fromkeys([*required, *optional]))
    if missing := [key for key in required if key not in table]:
        raise ValueError(f"{where} lacks {', '.join(missing)}")
    return table


def _typed(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        words = {dict: "a table", list: "a list", str: "text", bool: "true or false"}
        raise ValueError(f"{where} must be {words[kind]}, not {value!r:.40}")
    return value


def _choice(value: Any, where: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{where} must be one of {', '.join(choices)}, not {value!r:.40}")
    return value


def _whole(value: Any, where: str, most: int = MAX_LIMIT) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"{where} must be a whole number from 1 to {most:,}, not {value!r:.40}")
    return value


def _amount(value: Any, where: str) -> float:
    if type(value) not in (int, float) or not math.isfinite(value) or value < 0:
        raise ValueError(f"{where} must be a number of 0 or more, not {value!r:.40}")
    return float(value)
