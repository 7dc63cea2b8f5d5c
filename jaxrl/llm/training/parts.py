"""What the six parts of GRPO have in common."""

from typing import Any, ClassVar

from jaxrl.config import Config


class Part(Config):
    """One that can be replaced."""

    method: ClassVar[str | None] = None
    """The name that it gives to runs, if it makes GRPO another method."""
    replaces: ClassVar[str | None] = None
    """The name of another part's method, of which this one makes a variant."""

    def check_within(self, grpo: Any) -> None:
        """Raises `ConfigError` if it makes no sense beside the other parts and options."""
