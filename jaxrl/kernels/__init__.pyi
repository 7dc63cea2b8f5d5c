from .delta.layers import (
    DeltaBlock as DeltaBlock,
    DeltaCache as DeltaCache,
    DeltaLayer as DeltaLayer,
)
from .delta.rules import (
    delta_rule as delta_rule,
    preconditioned_delta_rule as preconditioned_delta_rule,
)
