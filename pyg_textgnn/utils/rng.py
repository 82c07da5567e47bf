"""Keeps threads and forked processes from disturbing each other through torch's global state."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

CPU = torch.device("cpu")

# torch has one generator for each device and one deterministic switch, which all threads share.
_global_state_lock = threading.RLock()


def _reset_after_fork() -> None:
    global _global_state_lock
    _global_state_lock = threading.RLock()  # A thread that held the old one does not exist in the child.
    torch.set_num_threads(1)  # Nor do OpenMP's workers, for which torch would wait forever.


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_reset_after_fork)


@contextmanager
def isolate_rng(seed: int, device: torch.device = CPU, deterministic: bool = False) -> Iterator[None]:
    """Seed torch and enable gradients, and afterwards restore the caller's state.

    That state is global to the process, so these blocks hold a lock. Limit them to the work that draws random
    numbers, such as initializing a network or one training step. They may nest.
    """
    generators = [torch.default_generator]
    if device.type in ("cuda", "xpu"):
        module = getattr(torch, device.type)
        module.init()
        generators.append(module.default_generators[device.index])
    # A new thread takes on the process's thread count only when asked, and rounding depends on that count.
    torch.get_num_threads()
    with _global_state_lock, torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        if device.type == "mps":
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield
