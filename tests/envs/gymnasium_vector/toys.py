"""Small Gymnasium environments."""

import os
import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """A noisy walk whose observation shows its age. It ends beyond ±1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, drift=0.0, log=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Box(-0.5, 0.5, (1,))
        self.drift, self.log = drift, log
        self.note("m")

    def note(self, event):
        if self.log:
            with open(self.log, "a") as file:
                file.write(event)

    def noise(self):
        return self.np_random.normal(0, 0.2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.note("r")
        self.seen = np.array([self.noise(), 0])
        return self.seen, {}

    def step(self, action):
        self.note("s")
        self.seen += [action[0] + self.drift + self.noise(), 1]
        fell = abs(self.seen[0]) > 1
        info = {"age (steps)": self.seen[1], "word": "a", "both": self.seen}
        return self.seen, -abs(self.seen[0]), fell, False, info | ({"fell": True} if fell else {})

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((4, 8, 3), 10 * self.seen[1], np.uint8)


class GlobalWalk(Walk):
    def noise(self):
        return np.random.normal(0, 0.1) + random.gauss(0, 0.1)


class UnseededWalk(Walk):
    def noise(self):
        return np.random.default_rng().normal(0, 0.2)


class Echo(gymnasium.Env):
    """Always shows one observation, or else the last action."""

    def __init__(self, observation_space=None, action_space=None, shown=None):
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.observation_space = observation_space
        if observation_space is None:
            self.observation_space = spaces.Box(-9, 9, self.action_space.shape or ())
        self.shown = shown

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape) if self.shown is None else self.shown, {}

    def step(self, action):
        assert action in self.action_space
        return action if self.shown is None else self.shown, 0, False, False, {}


class Fragile(Echo):
    """Fails only with large seeds, and so not while `envs.make` looks at it."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def reset(self, *, seed=None, options=None):
        self.fails = seed > 1000
        return super().reset()

    def step(self, action):
        if self.fails and self.how == "raise":
            raise RuntimeError("the arm is stuck")
        if self.fails and self.how == "exit":
            os._exit(7)
        if self.fails and self.how == "hang":
            print("hanging")
            time.sleep(600)
        return super().step(action)
