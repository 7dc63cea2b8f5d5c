"""Sampling, from left to right or by unmasking."""
