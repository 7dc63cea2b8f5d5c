"""Regularisers for smooth actions: PAVE and CAPS."""
