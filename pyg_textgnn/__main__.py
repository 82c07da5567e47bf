"""`python -m pyg_textgnn` and `torchrun -m pyg_textgnn` run the command line."""

import sys

from pyg_textgnn.cli import run_process

if __name__ == "__main__":
    sys.exit(run_process())
