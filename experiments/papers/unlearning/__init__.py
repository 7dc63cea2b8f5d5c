"""Adversarial unlearning, its baseline and its attack."""
