"""SAMPO, for tasks of several turns."""
