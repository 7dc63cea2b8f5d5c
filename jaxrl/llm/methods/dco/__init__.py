"""Direct consistency optimisation (Liu, Qi et al., 2026)."""
