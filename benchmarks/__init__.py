"""The benchmark scripts that the documentation cites, and their baseline models."""
