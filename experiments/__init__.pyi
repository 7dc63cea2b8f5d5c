from .presets import Preset as Preset, preset as preset
