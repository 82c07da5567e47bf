"""Visualization of document graphs and of training results."""

from pyg_textgnn.visualization.drawing import Drawing, draw

__all__ = ["Drawing", "draw"]
