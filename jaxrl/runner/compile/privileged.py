"""Refuses an algorithm or a wrapper through which a policy would read privileged entries."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Algorithm, ConfigError, Environment
from jaxrl.core.environment import abstract_key


def check_policy_is_unprivileged(algorithm: Algorithm, env: Any, state: Any) -> None:
    """It must act without them, unless the user chose its entries. The state may be abstract."""
    if not isinstance(env, Environment) or algorithm.policy_keys:
        return
    if not env.privileged_keys:
        _check_wrapper(env)
        return

    def act(state: Any, observation: Any) -> jax.Array:
        policy = algorithm.policy(state)
        return policy.act(None, policy.initial_carry(), observation, jnp.zeros(())).action

    whole = jax.eval_shape(env.reset, abstract_key())[1]
    try:
        jax.eval_shape(act, state, {k: x for k, x in whole.items() if k not in env.privileged_keys})
    except Exception as error:  # Each library has its own for an input of another size.
        jax.eval_shape(act, state, whole)  # Any other fault shows as what it is.
        raise ConfigError(
            f"The policy of {algorithm.label} needs {', '.join(env.privileged_keys)}, which "
            f"{env.name} keeps for critics. Give it only jaxrl.extend.unprivileged_keys(env). For "
            "a teacher, name its entries in an option actor_keys."
        ) from error


def _check_wrapper(env: Environment) -> None:
    """One that passes on its task's privileged entries must say whether they still are."""
    layers = [env]
    for layer in layers:
        owners = (x for x in (layer, *type(layer).__mro__) if x is not Environment)
        if layer.privileged_keys or not any("privileged_keys" in vars(x) for x in owners):
            held = (x for x in vars(layer).values() if isinstance(x, Environment))
            layers += [x for x in held if not any(x is seen for seen in layers)]
    if not (keys := {key for layer in layers for key in layer.privileged_keys}):
        return
    observation = jax.eval_shape(env.reset, abstract_key())[1]
    if isinstance(observation, Mapping) and (shown := tuple(sorted(keys & observation.keys()))):
        raise ConfigError(
            f"{env.name} would show the actor {', '.join(shown)}, which the task that it wraps "
            f"keeps for critics. Give it privileged_keys = {shown}, or () if that is meant."
        )
