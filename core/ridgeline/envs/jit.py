"""Numba compilation, with a disk cache that concurrent processes share."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

from ridgeline.common.file_locks import acquire_file_lock
from ridgeline.common.paths import get_cache_directory
from ridgeline.errors import RidgelineError

Function = TypeVar("Function", bound=Callable[..., Any])


def make_array_type(dtype: Any, dimensions: int = 1) -> Any:
    """Numba's type for a C-contiguous array."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C")


def jit_kernel(*argument_types: Any) -> Callable[[Function], Function]:
    """Compile a function that Python calls, with bounds checks, or load it from the cache."""

    def compile_kernel(function: Function) -> Function:
        directory = _create_cache_directory(Path(inspect.getfile(function)).parent)
        # One process compiles under the lock, and the others then load its result.
        with acquire_file_lock(directory / "lock"):
            previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(directory)  # type: ignore[attr-defined]
            try:
                jit = numba.njit(argument_types, cache=True, boundscheck=True, error_model="numpy")
                return cast(Function, jit(function))
            finally:
                numba.config.CACHE_DIR = previous  # type: ignore[attr-defined]

    return compile_kernel


def jit_inline(function: Function, **options: bool) -> Function:
    """Compile a function that only kernels call, inlined and without bounds checks."""
    jit = numba.njit(
        error_model="numpy",
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        **options,
    )  # type: ignore[call-overload]
    return cast(Function, jit(function))


def jit_inner_loop(function: Function) -> Function:
    """`jit_inline` without reference counting, for a function that allocates no array."""
    return jit_inline(function, _nrt=False)


@functools.cache
def _create_cache_directory(package: Path) -> Path:
    # Numba invalidates its cache when a kernel's file changes, but not an inlined function's file.
    sources = b"".join(path.read_bytes() for path in sorted(package.glob("*.py")))
    directory = get_cache_directory() / "numba" / hashlib.sha256(sources).hexdigest()[:16]
    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "lock").touch()
    except OSError as error:
        raise RidgelineError(
            f"Cannot cache compiled code in {directory}: {error.strerror}. "
            "Set RIDGELINE_CACHE to a writable directory."
        ) from None
    return directory
