"""Flat arrays that are written once, to memory or to memory-mapped files."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from pyg_textgnn.utils.cache import ensure_cache_directory

Append = Callable[[str, Any], object]


def store_arrays(
    directory: Path | None, dtypes: Mapping[str, type], fill: Callable[[Append], None]
) -> dict[str, np.ndarray]:
    """Build flat arrays by appending, in memory or in memory-mapped files.

    Args:
        directory: The directory of the files, or `None` for memory. If it exists, `fill` is not called.
        dtypes: The data type of each array, by name.
        fill: A function that calls its argument as `append(name, values)`.

    Returns:
        The read-only arrays, by name.
    """

    def fill_streams(streams: Mapping[str, Any]) -> None:
        fill(lambda name, values: streams[name].write(np.ascontiguousarray(values, dtype=dtypes[name])))

    def fill_files(temporary_path: Path) -> None:
        with ExitStack() as stack:
            fill_streams({name: stack.enter_context((temporary_path / name).open("wb")) for name in dtypes})

    if directory is None:
        buffers = {name: BytesIO() for name in dtypes}
        fill_streams(buffers)
        return {name: np.frombuffer(buffers[name].getvalue(), dtype) for name, dtype in dtypes.items()}
    ensure_cache_directory(directory, fill_files)
    return {
        # An empty file cannot be mapped.
        name: np.memmap(directory / name, dtype, "r")
        if (directory / name).stat().st_size
        else np.empty(0, dtype)
        for name, dtype in dtypes.items()
    }


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` for all pairs of `starts` and `lengths`."""
    indices = (starts + lengths - lengths.cumsum()).repeat(lengths)
    indices += np.arange(len(indices))
    return indices
