"""Temporal self-rewarding, and plain self-rewarding."""
