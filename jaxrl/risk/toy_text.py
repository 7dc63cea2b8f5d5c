"""Finds the tables in a Gymnasium environment, and makes sure that they tell the whole story."""

from typing import Any

from jaxrl.core import ConfigError

_FAITHFUL_WRAPPERS = {
    *("Wrapper", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"),
    *("RecordVideo", "RenderCollection", "HumanRendering"),
}


def unwrap(env: Any) -> tuple[str, Any]:
    """The name, and the bare environment, which has `P` and `initial_state_distrib`."""
    import gymnasium  # Late, so that loading a policy does not wait for it.

    if not isinstance(env, gymnasium.Env):
        raise ConfigError(f"{env!r} is not an environment. Pass gymnasium.make(...).")
    name = env.spec.id if env.spec else type(env.unwrapped).__name__
    while isinstance(env, gymnasium.Wrapper):
        definers = {method.__qualname__.split(".")[0] for method in (env.step, env.reset)}
        if not definers <= _FAITHFUL_WRAPPERS:
            raise ConfigError(
                f"The table of {name} knows nothing of {type(env).__name__}. If that changes no "
                "state or reward, pass env.unwrapped."
            )
        env = env.env
    if not (hasattr(env, "P") and hasattr(env, "initial_state_distrib")):
        raise ConfigError(f"{name} has no tables `P` and `initial_state_distrib`.")
    inherits_table = any(x.__module__.startswith("gymnasium.envs.") for x in type(env).__mro__)
    if inherits_table and not type(env).step.__module__.startswith("gymnasium."):
        raise ConfigError(f"The table of {name} knows nothing of {type(env).__name__}.step.")
    if getattr(env, "fickle_passenger", False):
        raise ConfigError(f"The table of {name} knows nothing of its fickle passenger.")
    return name, env
