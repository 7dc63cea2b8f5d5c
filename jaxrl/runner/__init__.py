"""The one runner: sweeps, memory, logs and checkpoints for every algorithm."""
