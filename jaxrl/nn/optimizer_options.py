"""The options that choose an optimiser and the schedule of its rate, alike in every algorithm."""

import copy
import typing
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import Config, ConfigError, checked, option
from jaxrl.core.config import Planned
from jaxrl.nn.optimizer import WITH_WEIGHT_DECAY, Optimizer, OptimizerName
from jaxrl.nn.user_optimizers import UserOptimizer, UserSchedule, is_transformation

ScheduleName = Literal["linear", "cosine", "warmup_cosine"]

_DECAY_OPTIONS = ("decay_steps", "decay_iterations", "final_rate_fraction", "ramp_steps")
# Each maps the share of the span that has passed to the share of the rate, given its last value.
_SHAPES: dict[str, Callable[[Any], optax.Schedule]] = {
    "linear": lambda final: optax.linear_schedule(1.0, final, 1),
    "cosine": lambda final: optax.cosine_decay_schedule(1.0, 1, final),
    "warmup_cosine": lambda final: optax.warmup_cosine_decay_schedule(0.0, 1.0, 0.05, 1, final),
}


class OptimizerOptions(Config):
    """For a config that has a `learning_rate`, and perhaps a `max_grad_norm`."""

    optimizer: OptimizerName | optax.GradientTransformation | Callable[[Any], Any] = option(
        "adam",
        f"One of {', '.join(typing.get_args(OptimizerName))}. From Python also a function of the "
        "rate, such as optax.adamw, or a finished optax optimiser with a rate of its own.",
    )
    weight_decay: float = option(
        0.0, f"Of matrices, times the rate, for {', '.join(WITH_WEIGHT_DECAY)}.", minimum=0
    )

    optimizer_settings: ClassVar[dict[str, Any]] = {}
    """The method's own values of an `Optimizer`'s fields, such as Adam's `betas`."""

    def __post_init__(self) -> None:
        self._wrap("optimizer", OptimizerName, UserOptimizer)
        super().__post_init__()
        if self.optimizer not in (decays := self._decaying):
            self._refuse_changes(["weight_decay"], f"It applies to {', '.join(decays)}.")
        self._refuse_changes(
            self.unused_options(),
            "An optax schedule, or a finished optimiser, sets the rate alone. To set or sweep it "
            "here, give a function of the rate, such as optimizer=optax.adamw.",
        )

    def unused_options(self) -> list[str]:
        of_rate = [x for x in vars(self) if x.endswith("learning_rate") or x in _DECAY_OPTIONS]
        return of_rate if self._has_own_rate() else []

    def make_optimizer(self, learning_rate: Any = None) -> Optimizer:
        """The optimiser that these options describe, perhaps at another option's rate."""
        options = vars(self)
        schedule = options.get("learning_rate_schedule")
        return Optimizer(
            rule=options["optimizer"],
            schedule=schedule if isinstance(schedule, UserSchedule) else None,
            learning_rate=options["learning_rate"] if learning_rate is None else learning_rate,
            max_grad_norm=options.get("max_grad_norm"),
            weight_decay=self.weight_decay,
            **self.optimizer_settings,
        )

    @property
    def _decaying(self) -> tuple[str, ...]:
        """The optimisers that apply `weight_decay`."""
        return (*WITH_WEIGHT_DECAY, *["adam"] * self.optimizer_settings.get("per_leaf", False))

    def _has_own_rate(self) -> bool:
        return isinstance(self.optimizer, UserOptimizer) and self.optimizer.has_own_rate

    def _wrap(self, name: str, names: Any, kind: type) -> None:
        value = getattr(self, name)
        is_finished = kind is UserOptimizer and is_transformation(value)
        if not (callable(value) or is_finished):
            checked(name, value, names)
        elif not isinstance(value, kind):
            object.__setattr__(self, name, kind(value))

    def _refuse_changes(self, names: list[str], reason: str) -> None:
        """Or a sweep over one of them would report differences that were never made."""
        fields = vars(type(self))["__dataclass_fields__"]
        for name in names:
            value, default = vars(self)[name], fields[name].default
            if not isinstance(value, jax.core.Tracer | Planned) and value != default:
                raise ConfigError(f"{name}={value!r} would have no effect. {reason}")


class ScheduleOptions(OptimizerOptions):
    """For an algorithm that also has `decay_steps` and `final_rate_fraction`."""

    learning_rate_schedule: ScheduleName | Callable[[Any], Any] = option(
        "linear",
        "How the rate falls: linear, cosine or warmup_cosine, which rises for the first twentieth. "
        "From Python also an optax schedule, which gives the rate itself by the count of updates.",
    )

    decay_option: ClassVar[str] = "decay_steps"
    """The option that holds the span of a named schedule."""

    def __post_init__(self) -> None:
        self._wrap("learning_rate_schedule", ScheduleName, UserSchedule)
        super().__post_init__()
        span, shape = getattr(self, self.decay_option), self.learning_rate_schedule
        if super()._has_own_rate():
            self._refuse_changes(["learning_rate_schedule"], "Give it to the finished optimiser.")
        if isinstance(shape, str) and shape != "linear" and isinstance(span, float) and not span:
            raise ConfigError(f"learning_rate_schedule={shape} needs a span: {self.decay_option}.")

    def _has_own_rate(self) -> bool:
        return super()._has_own_rate() or not isinstance(self.learning_rate_schedule, str)

    def elapsed(self, iteration: jax.Array) -> jax.Array:
        """What has passed before an iteration, in the unit of the span."""
        algorithm: Any = self
        return jnp.asarray(iteration, jnp.float32) * int(algorithm.steps_per_iteration)

    def scheduled(self, iteration: jax.Array) -> Self:
        """A copy for use within one iteration, whose learning rates are that iteration's."""
        if not isinstance(shape := self.learning_rate_schedule, str):
            return self
        span, final = vars(self)[self.decay_option], vars(self)["final_rate_fraction"]
        share = jnp.where(span > 0, falling_share(self.elapsed(iteration), span, final, shape), 1)
        rates = {
            name: share * x for name, x in vars(self).items() if name.endswith("learning_rate")
        }
        vars(now := copy.copy(self)).update(rates)  # `replace` would validate traced values.
        return now


def falling_share(count: jax.Array, span: Any, final: Any, shape: str = "linear") -> jax.Array:
    """Falls from 1 to `final` as `count` goes from 0 to `span`, or at once if that is 0."""
    passed = jnp.where(span > 0, jnp.minimum(count / jnp.maximum(span, 1.0), 1.0), 1.0)
    return jnp.asarray(_SHAPES[shape](final)(passed))
