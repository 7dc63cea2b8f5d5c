"""What the built-in games share."""

from typing import Any

from jaxrl.core import option
from jaxrl.mean_field.game import MeanFieldGame

_OWN_MODULES = __name__.rpartition(".")[0]


class BuiltInGame(MeanFieldGame):
    """A game that its options describe completely."""

    @property
    def _shared_identity(self) -> Any:
        """Equal games share compiled programs. A user's subclass may depend on anything."""
        return type(self) if type(self).__module__.startswith(_OWN_MODULES) else self


def horizon_option(default: int) -> Any:
    """The option `horizon`."""
    return option(default, "Steps, and so rewards, in an episode.", minimum=1)


def gamma_option(default: float) -> Any:
    """The option `gamma`."""
    return option(default, "Discount factor.", minimum=0, maximum=1)
