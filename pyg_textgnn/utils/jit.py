"""The Numba decorator for all CPU kernels. This module does not import torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba


def jit_kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile a function with Numba on its first call. Use as `@jit_kernel` or `@jit_kernel(...)`.

    The machine code is cached on disk, once per signature. Numba invalidates the cache only when the
    function's file changes, so kernels that call each other must be defined in one file.

    A kernel releases the GIL and starts no threads, so it is safe in any thread and in a forked process. It
    has no bounds checks, and division by zero follows NumPy.

    Args:
        function: The function to compile.
        **options: Passed to `numba.njit`.
    """
    if function is None:
        return partial(jit_kernel, **options)
    compile_function = partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        return compile_function(cache=True)
    except RuntimeError:  # Neither the installation nor the user's cache directory is writable.
        return compile_function(cache=False)
