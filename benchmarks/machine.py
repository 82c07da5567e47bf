"""A description of the benchmark machine's hardware and package versions."""

import platform
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil
import torch

from pyg_textgnn.version import __version__

PACKAGES = ("torch", "torch-geometric", "torch-scatter", "scikit-learn", "fasttext-wheel")


@cache
def describe_machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "pyg_textgnn": __version__}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    cpuinfo = Path("/proc/cpuinfo")
    model_name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "processor": model_name[1] if model_name else platform.processor(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cores": psutil.cpu_count(),
        "threads": torch.get_num_threads(),
        "versions": versions,
    }


def format_machine(machine: dict[str, Any]) -> str:
    hardware = ", ".join(filter(None, [machine["gpu"], machine["processor"]]))
    versions = ", ".join(f"{name} {package_version}" for name, package_version in machine["versions"].items())
    return f"{hardware}, {machine['threads']} threads on {machine['cores']} cores; {versions}"
