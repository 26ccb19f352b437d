"""Groups a layer's time constants into as many profiles as a core can hold."""

import numpy as np

from neuro_hw.program import compact

_SLOWEST = 2.0**-30  # a smaller leak counts as this one, so that its logarithm is finite


def grouped(current: np.ndarray, voltage: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The retentions, with at most `most` different pairs.

    The widest group in log time is halved until there are enough, and each takes its median.
    """
    pairs = np.stack(np.broadcast_arrays(current, voltage), axis=-1)
    flat = pairs.reshape(-1, 2)
    if len(np.unique(flat, axis=0)) <= most:
        return current, voltage
    logs = np.log(np.maximum(1 - flat, _SLOWEST))
    groups, widths = [np.arange(len(flat))], [1.0]
    while len(groups) < most and max(widths) > 0:
        widest = int(np.argmax(widths))
        members, _ = groups.pop(widest), widths.pop(widest)
        values = logs[members, logs[members].var(axis=0).argmax()]
        upper = values > (values.min() + values.max()) / 2
        for half in filter(len, (members[upper], members[~upper])):
            groups.append(half)
            widths.append(float(np.square(np.ptp(logs[half], axis=0)).sum()) * len(half))
        if upper.all() or not upper.any():  # they differ only by rounding
            widths[-1] = 0.0
    for members in groups:
        flat[members] = np.median(flat[members], axis=0)
    pairs = flat.reshape(pairs.shape)
    return compact(pairs[..., 0]), compact(pairs[..., 1])
