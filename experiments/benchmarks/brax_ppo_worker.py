"""Times brax's PPO on MuJoCo Playground. It runs in brax's own environment, without jaxrl."""

import functools
import importlib.metadata
import json
import sys
import time
from typing import Any

import jax
from brax.training.agents.ppo import networks, train
from mujoco_playground import registry, wrapper


def main(settings: dict[str, Any]) -> None:
    """One of brax's epochs is one round. The first is the start-up."""
    ppo = settings["ppo"]
    rollout = ppo["num_envs"] * ppo["unroll_length"]
    epochs = settings["rounds"] + 1
    implementation = "warp" if settings["physics"] == "warp" else "jax"
    env = registry.load(settings["task"], config_overrides={"impl": implementation})
    packages = ("brax", "playground", "jax", "mujoco-mjx")
    versions = {name: importlib.metadata.version(name) for name in packages}
    clock = {"began": 0.0, "trained": 0.0}

    def after_training(step: int, make_policy: Any, params: Any) -> None:
        jax.block_until_ready(params)
        clock["trained"] = time.time()

    def after_evaluation(step: int, metrics: Any) -> None:
        if step:
            seconds = clock["trained"] - clock["began"]
            reply = {"seconds": seconds, "trained_at": clock["trained"], "versions": versions}
            print("reply", json.dumps({**reply, "platform": jax.default_backend()}), flush=True)
            if not sys.stdin.readline():
                sys.exit()
        clock["began"] = time.time()

    train.train(
        env,
        wrap_env_fn=wrapper.wrap_for_brax_training,
        max_devices_per_host=1,
        episode_length=1000,
        num_timesteps=epochs * settings["iterations"] * rollout,
        num_evals=epochs + 1,
        num_eval_envs=ppo["eval_episodes"],
        deterministic_eval=True,
        num_envs=ppo["num_envs"],
        unroll_length=ppo["unroll_length"],
        # brax counts a minibatch in unrolls, not in transitions.
        batch_size=ppo["batch_size"] // ppo["unroll_length"],
        num_minibatches=rollout // ppo["batch_size"],
        num_updates_per_batch=ppo["num_epochs"],
        learning_rate=ppo["learning_rate"],
        discounting=ppo["gamma"],
        gae_lambda=ppo["gae_lambda"],
        clipping_epsilon=ppo["clip_epsilon"],
        entropy_cost=ppo["entropy_weight"],
        max_grad_norm=ppo["max_grad_norm"],
        normalize_observations=ppo["normalize_observations"],
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=ppo["actor.hidden_sizes"],
            value_hidden_layer_sizes=ppo["critic.hidden_sizes"],
            activation=getattr(jax.nn, ppo["actor.activation"]),
        ),
        policy_params_fn=after_training,
        progress_fn=after_evaluation,
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
