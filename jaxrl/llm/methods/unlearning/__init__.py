"""Adversarial unlearning for diffusion models (Zhang et al., 2026)."""
