"""Presets, benchmarks and the command line. Import this package as `jaxrl.experiments`."""

from jaxrl.experiments.presets import Preset, preset

__all__ = ["Preset", "preset"]
