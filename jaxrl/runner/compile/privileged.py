"""Refuses an algorithm, such as one written from scratch, whose policy reads privileged entries."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Algorithm, ConfigError, Environment
from jaxrl.core.environment import abstract_key


def check_policy_is_unprivileged(algorithm: Algorithm, env: Any, state: Any) -> None:
    """It must act without them, unless the user chose its entries. The state may be abstract."""
    if not (isinstance(env, Environment) and env.privileged_keys) or algorithm.policy_keys:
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
