"""Supervised training of masked diffusion models."""
