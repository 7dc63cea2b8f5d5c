"""The protocols and records that every other layer builds on."""

import lazy_loader

# `__init__.pyi` lists the names that the layers above use most.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
