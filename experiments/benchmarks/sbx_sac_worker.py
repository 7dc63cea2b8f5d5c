"""Times sbx's SAC on CheetahRun. It runs in sbx's own environment, without jaxrl."""

import importlib.metadata
import json
import sys
import time
from typing import Any

import gymnasium
import jax
import mujoco
import numpy as np
import sbx
from stable_baselines3.common.vec_env import DummyVecEnv


class CheetahRun(gymnasium.Env[Any, Any]):
    """The task on MuJoCo's C engine, with as little Python around it as Gymnasium allows."""

    def __init__(self, model: Any) -> None:
        self._model, self._data, self._steps = model, mujoco.MjData(model), 0
        self._speed = self._data.sensor("torso_subtreelinvel").data
        size = model.nq + model.nv - 1
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (model.nu,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self._model, self._data)
        self._data.qpos[3:] = self.np_random.uniform(*self._model.jnt_range[3:].T)
        mujoco.mj_step(self._model, self._data, 200)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._data.ctrl[:] = action
        mujoco.mj_step(self._model, self._data)
        self._steps += 1
        reward = min(max(float(self._speed[0]) / 10, 0.0), 1.0)
        return self._observe(), reward, False, self._steps >= 1000, {}

    def _observe(self) -> Any:
        return np.concatenate([self._data.qpos[1:], self._data.qvel], dtype=np.float32)


def main(settings: dict[str, Any]) -> None:
    """Gets through the warm-up, then times rounds that continue one run."""
    sac, model = settings["sac"], mujoco.MjModel.from_binary_path(settings["model_file"])
    agent = sbx.SAC(
        "MlpPolicy",
        DummyVecEnv([lambda: CheetahRun(model)] * sac["num_envs"]),
        gradient_steps=sac["num_updates"],
        batch_size=sac["batch_size"],
        learning_starts=sac["warmup_steps"],
        buffer_size=sac["replay_size"],
        learning_rate=sac["learning_rate"],
        gamma=sac["gamma"],
        tau=sac["polyak_rate"],
        policy_kwargs={
            "net_arch": sac["actor.hidden_sizes"],
            "activation_fn": getattr(jax.nn, sac["actor.activation"]),
        },
        seed=0,
    )
    steps = settings["iterations"] * sac["num_envs"]
    agent.learn(sac["warmup_steps"] + steps)
    packages = ("sbx-rl", "stable-baselines3", "jax", "mujoco")
    versions = {name: importlib.metadata.version(name) for name in packages}
    print(
        "reply", json.dumps({"versions": versions, "platform": jax.default_backend()}), flush=True
    )
    for _ in sys.stdin:
        began = time.perf_counter()
        agent.learn(steps, reset_num_timesteps=False)
        jax.block_until_ready(agent.policy.qf_state)
        print("reply", json.dumps({"seconds": time.perf_counter() - began}), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
