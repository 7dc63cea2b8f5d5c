"""Gradient-aware scheduling (Zhang, ICML 2026), rebuilt from its abstract alone."""
