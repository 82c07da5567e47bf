"""Persistent formats: the model directory, the checkpoint, and migrations from older versions."""
