"""What `.ci/check-gpu-compile` compiles, and the waits that it allows."""

import dataclasses
import re

from jaxrl.experiments.presets import ALGORITHMS, default_algorithm


@dataclasses.dataclass(frozen=True)
class Case:
    """An algorithm with its accelerator preset."""

    algorithm: str
    task: str
    physics: str | None = None
    seeds: int = 8
    task_options: dict = dataclasses.field(default_factory=dict)

    @property
    def name(self):
        return "-".join(filter(None, (self.algorithm, self.task, self.physics)))


def _usual_cases(name):
    """On a task that compiles quickly."""
    entry = ALGORITHMS[name]
    if name == "dqn":
        return [Case(name, "CartPole-v1")]
    if entry.family == "corpus":
        return [Case(name, "Corpus", seeds=1)]
    if entry.family == "control":
        engines = ["mjx"] if default_algorithm(name).differentiates_problem else ["mjx", "warp"]
        seeds = 1 if entry.paper == "pamd" else 8  # A run has gigabytes of frames.
        return [Case(name, "CartpoleSwingup", engine, seeds) for engine in engines]
    if entry.family == "text":
        options = {"levels": (1, 2)} if name == "gas" else {}
        return [Case(name, _TEXT_TASKS.get(name, "Arithmetic"), task_options=options)]
    return [Case(name, "CraterWalk" if entry.family == "tabular" else "ClassicBeachBar")]


_TEXT_TASKS = {
    "copro": "Knapsack",
    "dco": "Facts",
    **dict.fromkeys(("unlearning", "gradient_ascent", "leak_attack"), "People"),
}

# One line adds a program. Every registered algorithm has one already.
CASES = [
    Case("ppo", "CheetahRun", "mjx"),
    Case("ppo", "CheetahRun", "warp"),
    Case("ppo", "Hopper-v5", "mjx"),
    Case("ppo", "Pendulum-v1"),
    *(case for name in ALGORITHMS for case in _usual_cases(name)),
]

# Waits at every step that stay: the name, a pattern for the wait's source or scope, and why.
EXCEPTIONS = {
    "solver": (
        "solver_until_converged",
        "A model that allows MJX's solver more than 8 iterations stops it when it has converged. "
        "Gymnasium's allow 50 or 100, and running them all would cost more than waiting.",
    ),
    "decoder": (
        "gorl/decoders.py:FrozenDecoder.__call__",
        "GoRL skips its decoder until the first refit. Running it would add ten passes of a "
        "network to every step of the first stage.",
    ),
    "tokens": (
        "generation/(sampler|unmasking|token_distribution).py",
        "A language model's sampler stops once every reply has ended, and skips `top_p` when it is "
        "1. One needless pass of a large model would cost more than many waits.",
    ),
    "jobs": (
        "gas/scheduler.py:_settle|launch_jobs",
        "GAS simulates its workers event by event, and the sampled durations decide how many jobs "
        "come before an update. Each job samples a whole group of replies.",
    ),
}


def exception_for(wait):
    """The name of the one that allows a wait, if any does."""
    place = f"{wait['source']} {wait['scope']}"
    return next((name for name, (x, _) in EXCEPTIONS.items() if re.search(x, place)), None)
