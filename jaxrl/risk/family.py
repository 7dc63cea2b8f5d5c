"""Tabular MDPs, which are scored and shown as any environment is."""

import dataclasses

from jaxrl.rl import family as control

FAMILY = dataclasses.replace(
    control.FAMILY, name="tabular", tasks="jaxrl.envs.tabular", title="Tabular MDPs"
)
