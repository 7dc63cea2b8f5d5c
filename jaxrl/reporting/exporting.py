"""Policies as StableHLO, which JAX runs without jaxrl."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Policy, files, trees
from jaxrl.core.family import family_of
from jaxrl.storage.paths import check_output

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export_policy(policy: Policy, problem: Any, out: files.PathLike) -> Path:
    """Writes the deterministic policy for `jax.export.deserialize`; returns the file's path.

    Every argument has a first axis of any size. Without a memory the function is
    `observation -> action`. With one it is `(observation, reward, is_first, carry) ->
    (action, carry)`, where `carry` is a list of arrays, and is ignored where `is_first`.
    """
    check_output(path := Path(out).expanduser())
    if (family := family_of(problem)).example_observation is None:
        raise ConfigError(f"The policies of the family {family.name} cannot be exported.")
    observation = family.example_observation(policy, problem)
    first, structure = jax.tree.flatten(trees.strongly_typed(policy.initial_carry()))

    def act(observation: Any) -> jax.Array:
        return policy.act(None, policy.initial_carry(), observation, jnp.zeros(())).action

    def act_and_remember(observation: Any, reward: Any, is_first: Any, carry: Any) -> Any:
        carry, reward = trees.select(is_first, (first, jnp.zeros_like(reward)), (carry, reward))
        decision = policy.act(None, jax.tree.unflatten(structure, carry), observation, reward)
        return decision.action, jax.tree.leaves(decision.carry)

    function: Callable[..., Any] = act_and_remember if first else act
    arguments = [observation, *([jnp.float32(0), jnp.array(True), first] if first else [])]
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), arguments)
    try:
        exported = jax.export.export(jax.jit(jax.vmap(function)), platforms=_PLATFORMS)(*shapes)
        content = exported.serialize()
    except (ValueError, NotImplementedError) as error:
        raise ConfigError(f"JAX cannot export this policy: {error}") from error
    files.write_atomically(path, bytes(content))
    return path
