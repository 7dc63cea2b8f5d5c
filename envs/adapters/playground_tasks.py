"""MuJoCo Playground's environments, on MJX in JAX."""

from typing import Any

from mujoco_playground import registry

from jaxrl.core import ConfigError, trees, unknown_name
from jaxrl.envs.adapters import mjx_tasks


def load(name: str, options: dict[str, Any]) -> mjx_tasks.MjxAdapter:
    """A registered one. The options replace entries of its config, with dots for nested ones."""
    if name not in registry.ALL_ENVS:
        raise unknown_name("Playground task", name, registry.ALL_ENVS)
    config = registry.get_default_config(name)
    known = trees.named_leaves(config.to_dict())
    for option in options:
        if not any(f"{entry}.".startswith(f"{option}.") for entry in known):
            raise unknown_name(f"option of {name}", option, known)
    try:
        config.update_from_flattened_dict({"impl": "jax", **options})
    except TypeError as error:
        raise ConfigError(f"Playground could not make {name}: {error}") from error
    return adapt(registry.load(name, config), {})


def adapt(env: Any, options: dict[str, Any]) -> mjx_tasks.MjxAdapter:
    """One that the user has built."""
    env, timing = mjx_tasks.unwrapped(env, options)
    config = env.unwrapped._config.to_dict()
    timing = mjx_tasks.take_timing(config) | timing
    # On Warp, all simulations share one buffer of contacts, so none can be reset alone.
    if env.mjx_model.impl.value != "jax":
        raise ConfigError("Load this task with config_overrides={'impl': 'jax'}.")
    adapted = mjx_tasks.MjxAdapter(env, env.mj_model, lambda state: state.data, **timing)
    vars(adapted)["config"] = config
    return adapted
