"""brax's environments, on its `mjx` backend."""

from typing import Any

import brax.envs

from jaxrl.core import ConfigError, unknown_name
from jaxrl.envs.adapters import mjx_tasks


def load(name: str, options: dict[str, Any]) -> mjx_tasks.MjxAdapter:
    """A registered one. Its constructor takes the other options."""
    if name not in brax.envs._envs:
        raise unknown_name("brax task", name, brax.envs._envs)
    timing = mjx_tasks.take_timing(options)
    try:
        env = brax.envs.get_environment(name, **{"backend": "mjx", **options})
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ConfigError(f"brax could not make {name}: {error}") from error
    return adapt(env, timing)


def adapt(env: Any, options: dict[str, Any]) -> mjx_tasks.MjxAdapter:
    """One that the user has built."""
    env, timing = mjx_tasks.unwrapped(env, options)
    system = getattr(env, "sys", None)
    if system is not None and env.backend != "mjx":
        raise ConfigError(f"brax's {env.backend} backend fails on this MuJoCo. Use backend='mjx'.")
    model = getattr(system, "mj_model", None)
    return mjx_tasks.MjxAdapter(env, model, lambda state: state.pipeline_state, **timing)
