"""`jaxrl bench ppo_sweep`: the scores of the README's sweep of eight seeds."""

import functools

from jaxrl.experiments.benchmarks import ppo_scores

TASKS = ("CheetahRun",)
measure, tables = functools.partial(ppo_scores.measure, seeds=8), ppo_scores.tables
