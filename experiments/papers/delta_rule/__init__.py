"""Preconditioned delta rules."""
