"""The one way in which functions are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, release the GIL, and cache on disk.

    The cache only notices changes to the function's own file. After editing a helper that lives
    in another, touch this one too.
    """
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no folder is writable, so every process compiles afresh
        compiled.enable_caching()
    return compiled


def bare(function: Function) -> Function:
    """A helper that allocates nothing, and so can skip counting references to its arrays."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", forceinline=True, **options)(function)
