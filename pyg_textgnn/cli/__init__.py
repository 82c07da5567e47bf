"""The `pyg-textgnn` command. Its modules import torch lazily to keep `--help` fast."""

from pyg_textgnn.cli.program import main, run_process

__all__ = ["main", "run_process"]
