"""Proximal policy optimisation, with and without a memory."""
