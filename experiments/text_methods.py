from typing import Any

from jaxrl.experiments.presets import ALGORITHMS, default_algorithm

METHODS = tuple(name for name, entry in ALGORITHMS.items() if entry.load().host)


def with_methods(grpo: Any, name: str) -> Any:
    return default_algorithm(name).replace(architecture=grpo.architecture)
