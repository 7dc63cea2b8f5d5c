"""Generative online reinforcement learning."""
