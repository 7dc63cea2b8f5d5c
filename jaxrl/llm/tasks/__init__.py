"""Prompts, their answers and their rewards."""
