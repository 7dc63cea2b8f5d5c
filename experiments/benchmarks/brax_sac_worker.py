"""Times brax's SAC on MuJoCo Playground. It runs in brax's own environment, without jaxrl."""

import functools
import importlib.metadata
import json
import sys
from typing import Any

import jax
from brax.training.agents.sac import networks, train
from mujoco_playground import registry, wrapper


def main(settings: dict[str, Any]) -> None:
    """One of brax's epochs is one round, by its own clock. The first is the start-up."""
    sac, epochs = settings["sac"], settings["rounds"] + 1
    implementation = "warp" if settings["physics"] == "warp" else "jax"
    packages = ("brax", "playground", "jax", "mujoco-mjx")
    versions = {name: importlib.metadata.version(name) for name in packages}
    trained_seconds = [0.0]

    def after_epoch(step: int, metrics: Any) -> None:
        if step:
            trained_seconds.append(metrics["training/walltime"])
            reply = {"seconds": trained_seconds[-1] - trained_seconds[-2], "versions": versions}
            print("reply", json.dumps({**reply, "platform": jax.default_backend()}), flush=True)
            if not sys.stdin.readline():
                sys.exit()

    train.train(
        registry.load(settings["task"], config_overrides={"impl": implementation}),
        wrap_env_fn=wrapper.wrap_for_brax_training,
        max_devices_per_host=1,
        episode_length=1000,
        num_timesteps=sac["warmup_steps"] + epochs * settings["iterations"] * sac["num_envs"],
        num_evals=epochs + 1,
        num_eval_envs=1,
        num_envs=sac["num_envs"],
        grad_updates_per_step=sac["num_updates"],
        batch_size=sac["batch_size"],
        min_replay_size=sac["warmup_steps"],
        max_replay_size=sac["replay_size"],
        learning_rate=sac["learning_rate"],
        discounting=sac["gamma"],
        tau=sac["polyak_rate"],
        normalize_observations=sac["normalize_observations"],
        network_factory=functools.partial(
            networks.make_sac_networks,
            hidden_layer_sizes=sac["actor.hidden_sizes"],
            activation=getattr(jax.nn, sac["actor.activation"]),
        ),
        progress_fn=after_epoch,
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
