"""Problems to train on. Import this package as `jaxrl.envs`."""

from jaxrl.envs.physics.state import Physics
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.registry import make, names

__all__ = ["MujocoTask", "Physics", "make", "names"]
