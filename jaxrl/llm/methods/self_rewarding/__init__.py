"""Temporal self-rewarding (Wang et al., 2025), and plain self-rewarding."""
