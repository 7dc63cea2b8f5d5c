"""A user's own optax optimiser or schedule, as the value of an option."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import ConfigError, describe
from jaxrl.core.behaviour.introspection import enclosed_values
from jaxrl.core.behaviour.reach import digest_of_value
from jaxrl.core.config import Described


@dataclasses.dataclass(frozen=True)
class _Given(Described):
    value: Any

    def describe(self) -> str:
        text = _spelled(built := self._built(), [])
        # A few settings, such as those of `inject_hyperparams`, are known to `init` alone.
        hidden = _spelled(getattr(built, "init", None), []), self._behaviour_parts()
        return f"{text} {digest_of_value((text, hidden))[:6]}"

    def _built(self) -> Any:
        return self.value

    def _behaviour_parts(self) -> dict[str, Any]:
        _spelled(self._built(), functions := list[Any]())
        return {f"function {i}": x for i, x in enumerate(functions) if not _is_optaxs(x)}


class UserOptimizer(_Given):
    """A `GradientTransformation`, or a function from a learning rate to one."""

    @property
    def has_own_rate(self) -> bool:
        """Whether it is a finished transformation."""
        return is_transformation(self.value)

    def __call__(self, rate: Any) -> optax.GradientTransformation:
        made = self.value if self.has_own_rate else self.value(rate)
        if not is_transformation(made):
            raise ConfigError(f"optimizer must return an optax optimiser, not {made!r:.100}.")
        return made

    def check(self) -> None:
        """Takes a step at two rates, on a small example."""
        with jax.ensure_compile_time_eval():
            params = {"kernel": jnp.zeros((2, 2)), "bias": jnp.zeros(2)}
            try:
                arguments = optax.tree.ones_like(params), self(1.0).init(params), params
                whole, half = (optax.tree.sum(self(x).update(*arguments)[0]) for x in (1.0, 0.5))
            except TypeError as error:
                raise ConfigError(
                    f"optimizer gets only gradients, its state and the weights: {error}"
                ) from error
            except (ValueError, KeyError):
                return  # Its masks or labels fit only the real network.
            if not whole <= 0:
                raise ConfigError(
                    "optimizer does not descend the gradient. End its chain with "
                    "optax.scale_by_learning_rate, which also changes the sign."
                )
            if whole == half != 0 and not self.has_own_rate:
                raise ConfigError(
                    "optimizer ignores the rate that each step gives it, or keeps the first in its "
                    "state as inject_hyperparams does. Pass the finished optimiser instead."
                )

    def _built(self) -> Any:
        # What a function of the user's builds says more than its name.
        made = self(1.0)
        return self.value if _is_optaxs(self.value) else made


class UserSchedule(_Given):
    """A function from the number of earlier updates to the learning rate."""

    def __call__(self, count: jax.Array) -> Any:
        return self.value(count)

    def check(self) -> None:
        """Traces it."""
        try:
            rate = jax.eval_shape(lambda count: self(count), jnp.int32(0))
        except TypeError as error:  # As are JAX's errors about Python's `if`.
            raise ConfigError(f"JAX cannot trace learning_rate_schedule: {error}") from error
        if getattr(rate, "shape", None) != ():
            raise ConfigError(f"learning_rate_schedule must return one number, not {rate}.")


def is_transformation(value: Any) -> bool:
    """Whether it is a finished optimiser. `optax.MultiSteps` is no `GradientTransformation`."""
    return hasattr(value, "init") and hasattr(value, "update")


def _is_optaxs(function: Any) -> bool:
    inner = function.func if isinstance(function, functools.partial) else function
    return str(getattr(inner, "__module__", "")).partition(".")[0] == "optax"


def _spelled(value: Any, functions: list[Any]) -> str:
    """As calls, with the unusual settings that their closures hold. It lists the functions met."""

    def arguments(named: Mapping[Any, Any]) -> list[str]:
        return [f"{k}={_spelled(x, functions)}" for k, x in named.items() if x is not None]

    if is_transformation(value):
        return _spelled(value.update, functions)
    if isinstance(value, functools.partial):
        given = [_spelled(x, functions) for x in value.args] + arguments(value.keywords)
        return f"{_spelled(value.func, functions).removesuffix('()')}({', '.join(given)})"
    if isinstance(value, tuple | list):
        return f"[{', '.join(_spelled(x, functions) for x in value)}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(arguments(value))}}}"
    if not callable(value) or isinstance(value, type):
        return str(describe(value))
    owner = value.__self__ if inspect.ismethod(value) else value
    name = getattr(owner, "__name__", type(owner).__name__)
    if any(owner is x for x in functions):
        return str(name)
    functions.append(owner)
    if not inspect.isfunction(owner):
        return f"{name}({', '.join(arguments(getattr(owner, '__dict__', {})))})"
    enclosed = dict(enclosed_values(owner))
    if _is_optaxs(owner):  # Its closures are known by the function that made them.
        name = owner.__qualname__.partition(".<locals>")[0]
        if name in ("with_extra_args_support", "chain"):
            return _spelled(next(iter(enclosed.values())), functions)
        maker = getattr(optax, name, None)
        for key, usual in inspect.signature(maker).parameters.items() if maker else ():
            if repr(enclosed.get(key)) == repr(usual.default):
                enclosed.pop(key, None)
    return f"{name}({', '.join(arguments(enclosed))})"
