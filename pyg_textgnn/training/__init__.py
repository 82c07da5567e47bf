"""One training loop for every network, and what it needs."""
