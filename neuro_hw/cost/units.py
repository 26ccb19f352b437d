"""Figures as people read them."""

import math

_PREFIXES = dict(
    zip(range(-15, 15, 3), ["f", "p", "n", "µ", "m", "", "k", "M", "G", "T"], strict=True)
)


def si(value: float, unit: str = "") -> str:
    """Three significant digits with a metric prefix, such as "1.33 mJ"."""
    rounded = float(f"{value:.3g}")
    power = 3 * math.floor(math.log10(abs(rounded)) / 3) if 0 < abs(rounded) < math.inf else 0
    power = min(max(power, min(_PREFIXES)), max(_PREFIXES))
    return f"{rounded / 10.0**power:.3g} {_PREFIXES[power]}{unit}".rstrip()
