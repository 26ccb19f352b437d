"""Writing output so that a failure or an interrupt leaves the earlier file whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from neuro_hw.errors import OutputError

PathLike = str | os.PathLike[str]


@contextmanager
def _staging(parent: Path, goal: PathLike) -> Iterator[Path]:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as folder:
            yield Path(folder)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise OutputError(
            f"Cannot write {goal}: {reason}. Choose another path, or free some space."
        ) from error


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` if the block succeeds."""
    goal = Path(path).resolve()
    if goal.exists() and not goal.is_file():
        raise OutputError(f"Cannot write {path}: it is not a plain file. Choose a file name.")
    with _staging(goal.parent, path) as folder:
        draft = folder / goal.name
        yield draft
        if goal.exists():
            shutil.copymode(goal, draft)
        draft.replace(goal)


@contextmanager
def filling(path: PathLike) -> Iterator[Path]:
    """Yield an empty folder whose files move into `path` if the block succeeds."""
    goal = Path(path).resolve()
    with _staging(goal if goal.exists() else goal.parent, path) as folder:
        yield folder
        goal.mkdir(exist_ok=True)
        for draft in folder.iterdir():
            draft.replace(goal / draft.name)
