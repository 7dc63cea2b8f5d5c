"""Masked diffusion: models with `causal=False` that fill in tokens in any order."""
