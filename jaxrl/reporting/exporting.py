"""Policies as ONNX or StableHLO, which run without jaxrl."""

import importlib.util
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Box, ConfigError, Discrete, Policy, files, trees
from jaxrl.core.family import family_of
from jaxrl.storage.paths import check_output

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export_policy(policy: Policy, problem: Any = None, out: files.PathLike | None = None) -> Path:
    """Writes the deterministic policy, with its weights and normaliser; returns the file's path.

    The suffix picks the format: `.onnx`, or `.stablehlo` for `jax.export.deserialize`. Every
    argument has a first axis of any size. Without a memory the function is
    `observation -> action`. With one it is `(observation, reward, is_first, carry) ->
    (action, carry)`, and ignores the reward and the carry where `is_first`. It takes only those
    entries of a dict observation that the policy reads.

    Args:
      policy: The policy to export.
      problem: Its task. A policy that has an `example_observation`, as the built-in ones do, needs
        none: `export_policy(policy, "policy.onnx")`.
      out: The file to write.
    """
    if out is None and isinstance(problem, str | os.PathLike):
        problem, out = None, problem
    if out is None:
        raise ConfigError('Name the file to write: export_policy(policy, "policy.onnx").')
    if not isinstance(policy, Policy):
        raise ConfigError(
            f"A {type(policy).__name__} is no policy. Export result.policy(run), or "
            "jaxrl.load_policy(path)."
        )
    write = writer_for(path := Path(out).expanduser())
    files.write_atomically(path, write(policy, _example_observation(policy, problem), problem))
    return path


def writer_for(path: Path) -> Callable[[Policy, Any, Any], bytes]:
    """What makes the content of this file. It refuses a name that cannot be exported to."""
    check_output(path)
    _, dot, suffix = path.name.lower().rpartition(".")
    if suffix == "onnx" and dot:
        if not importlib.util.find_spec("onnx"):
            raise ConfigError('ONNX files need onnx. In a clone of jaxrl, pip install ".[onnx]".')
        return _as_onnx
    if suffix == "stablehlo" or not dot:
        return _as_stablehlo
    raise ConfigError(
        f"Cannot export to {path.name}: the suffix .{suffix} names no format. Use .onnx, or "
        ".stablehlo for JAX."
    )


def _example_observation(policy: Policy, problem: Any) -> Any:
    if problem is None:
        if (observation := policy.example_observation()) is None:
            raise ConfigError(
                f"A {type(policy).__name__} does not know the shapes of its observations. Name its "
                "task, with --env or as export_policy(policy, env, path)."
            )
        return observation
    if (family := family_of(problem)).example_observation is None:
        raise ConfigError(f"The policies of the family {family.name} cannot be exported.")
    return policy.observed(family.example_observation(policy, problem))


def _acting(policy: Policy) -> tuple[Callable[..., Any], list[Any]]:
    """The exported function for one example, and examples of what follows its observation."""
    # A traced index cannot pick from NumPy's arrays, as `jax.device_get` leaves them.
    policy = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, policy)
    first, structure = jax.tree.flatten(trees.strongly_typed(policy.initial_carry()))

    def act(observation: Any) -> jax.Array:
        return policy.act(None, policy.initial_carry(), observation, jnp.zeros(())).action

    def act_and_remember(observation: Any, reward: Any, is_first: Any, carry: Any) -> Any:
        carry, reward = trees.select(is_first, (first, jnp.zeros_like(reward)), (carry, reward))
        decision = policy.act(None, jax.tree.unflatten(structure, carry), observation, reward)
        return decision.action, jax.tree.leaves(decision.carry)

    return (act_and_remember, [np.float32(0), np.True_, first]) if first else (act, [])


def _as_stablehlo(policy: Policy, observation: Any, problem: Any) -> bytes:
    act, others = _acting(policy)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), [observation, *others]
    )
    try:
        exported = jax.export.export(jax.jit(jax.vmap(act)), platforms=_PLATFORMS)(*shapes)
        return bytes(exported.serialize())
    except (ValueError, NotImplementedError) as error:
        raise ConfigError(f"JAX cannot export this policy: {error}") from error


def _as_onnx(policy: Policy, observation: Any, problem: Any) -> bytes:
    from jaxrl.reporting.onnx_export.model import to_onnx  # Late, because onnx is optional.

    act, others = _acting(policy)
    carry = trees.named_leaves({"carry": trees.strongly_typed(policy.initial_carry())})
    memory = {"reward": others[0], "is_first": others[1], **carry} if carry else {}
    outputs = ["action", *(f"next_{name}" for name in carry)]
    inputs = _named_inputs(observation, taken=[*memory, *outputs]) | memory
    structure = jax.tree.structure([observation, *others])

    def act_on_leaves(*leaves: jax.Array) -> Any:
        return act(*jax.tree.unflatten(structure, leaves))

    space = getattr(policy, "action_space", getattr(problem, "action_space", None))
    metadata = _action_metadata(space) | {f"initial_{name}": x for name, x in carry.items()}
    return to_onnx(act_on_leaves, inputs, outputs, metadata)


def _named_inputs(observation: Any, taken: list[str]) -> dict[str, Any]:
    """The entries of a dict keep their names, so that it can be fed to a runtime as it is."""
    named = {}
    for name, x in trees.named_leaves(observation).items():
        # A policy's own example has a tuple's items as the entries "0", "1" and so on.
        is_entry = isinstance(observation, Mapping) and not name.partition(".")[0].isdecimal()
        is_free = is_entry and name and name not in taken
        named[name if is_free else f"observation.{name}".removesuffix(".")] = x
    return named


def _action_metadata(space: Any) -> dict[str, Any]:
    if isinstance(space, Box):
        return {"action_low": space.low, "action_high": space.high}
    return {"num_actions": space.size} if isinstance(space, Discrete) else {}
