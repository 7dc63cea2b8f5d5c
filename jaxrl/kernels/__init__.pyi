from .layers import DeltaBlock as DeltaBlock, DeltaCache as DeltaCache, DeltaLayer as DeltaLayer
from .rules import delta_rule as delta_rule, preconditioned_delta_rule as preconditioned_delta_rule
