"""The thread count of the training commands."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserve_cpu_core(has_encoder: bool = False) -> Iterator[None]:
    """Limit torch to one thread fewer than the CPU count, unless `OMP_NUM_THREADS` is set.

    A training step has hundreds of short operations that each synchronize all threads, so one preempted
    thread slows the run severalfold. An encoder's matrix products are large enough to use all cores.
    """
    import torch
    from joblib import cpu_count

    thread_count = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ and not has_encoder:
        torch.set_num_threads(max(1, min(thread_count, cpu_count() - 1)))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
