"""Reinforcement learning as pure JAX functions, with fast and resumable seed sweeps."""

import lazy_loader

from jaxrl.core import mappings

__version__ = "0.2.0.dev1"

mappings.guard()

# `__init__.pyi` lists the public names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
