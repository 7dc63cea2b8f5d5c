from jaxrl.experiments import presets

ALGORITHMS = [name for name, entry in presets.ALGORITHMS.items() if entry.paper == "pamd"]
