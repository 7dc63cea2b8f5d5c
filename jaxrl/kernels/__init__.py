"""Delta rules: sequence mixers with a state of fixed size, as functions and as flax layers."""

from jaxrl.kernels.layers import DeltaBlock, DeltaCache, DeltaLayer
from jaxrl.kernels.rules import delta_rule, preconditioned_delta_rule

__all__ = ["DeltaBlock", "DeltaCache", "DeltaLayer", "delta_rule", "preconditioned_delta_rule"]
