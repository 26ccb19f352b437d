"""Opens HDF5 files from strangers: nothing outside the file is read, and sizes are bounded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from neuro_hw import limits
from neuro_hw.errors import LimitError, NeuroHWError
from neuro_hw.files import PathLike

# Any other filter would make HDF5 search the disk for a plugin and load it.
_BUILT_IN_FILTERS = {
    h5py.h5z.FILTER_DEFLATE,
    h5py.h5z.FILTER_FLETCHER32,
    h5py.h5z.FILTER_LZF,
    h5py.h5z.FILTER_SHUFFLE,
}
# What h5py raises for a damaged file, depending on where the damage is.
_DAMAGE = (OSError, KeyError, ValueError, TypeError, RuntimeError, IndexError, OverflowError)


@contextmanager
def opening(
    path: PathLike, what: str, error: type[NeuroHWError], streamed: bool = False
) -> Iterator[h5py.File]:
    """Yield a checked file. Damage met inside the block is raised as `error` too.

    `what` names the expected format. A `streamed` file is read in parts, so it may be any size.
    """
    if not Path(path).is_file():
        problem = "is not a file" if Path(path).exists() else "does not exist"
        raise error(f"{path} {problem}. Give the path of a {what} file.")
    try:
        if not h5py.is_hdf5(path):
            raise error(f"{path} is not a {what} file: those are HDF5. Check the path.")
        with h5py.File(path, "r") as file:
            sizes = [each.size * each.dtype.itemsize for each in _datasets(file, path, error)]
            if not streamed:
                cure = "Split it, or store it in a smaller type."
                limits.check(sum(sizes), limits.MAX_FILE_BYTES, f"{path}'s unpacked size", cure)
            yield file
    except MemoryError as cause:
        raise LimitError(f"{path} does not fit in this machine's memory.") from cause
    except PermissionError as cause:
        raise error(f"{path} may not be read. Check its permissions.") from cause
    except _DAMAGE as cause:
        raise error(f"{path} is damaged or incomplete ({cause}). Write it again.") from cause


def _datasets(file: h5py.File, path: PathLike, error: type[NeuroHWError]) -> Iterator[h5py.Dataset]:
    pending = [(file, 0)]
    seen = 0
    while pending:
        group, depth = pending.pop()
        limits.check(depth // 2 - 2, limits.MAX_NESTING, f"The nesting in {path}", "Flatten it.")
        for name in group:
            seen += 1
            limits.check(seen, 20 * limits.MAX_NODES, f"The entry count of {path}", "Split it.")
            linked = not isinstance(group.get(name, getlink=True), h5py.HardLink)
            item = None if linked else group[name]
            if isinstance(item, h5py.Group):
                pending.append((item, depth + 1))
            elif not isinstance(item, h5py.Dataset) or not _self_contained(item):
                raise error(
                    f"{path}: {name!r} is a link, or needs another file or a plugin, and these are "
                    "never followed. Write the file again with its data inside, plain or gzipped."
                )
            elif item.shape is not None:
                yield item


def _self_contained(dataset: h5py.Dataset) -> bool:
    layout = dataset.id.get_create_plist()
    filters = {layout.get_filter(number)[0] for number in range(layout.get_nfilters())}
    return (
        not dataset.is_virtual and not layout.get_external_count() and filters <= _BUILT_IN_FILTERS
    )
