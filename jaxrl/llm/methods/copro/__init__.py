"""Constrained projection policy optimisation (ICML 2026), rebuilt from its abstract alone."""
