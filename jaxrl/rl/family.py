"""Control: an `Environment`, scored by the return of whole episodes."""

import numpy as np

from jaxrl.core import Environment, Policy
from jaxrl.core.family import EvalRequest, Family, Scores
from jaxrl.rl.evaluation import check_policy_fits, evaluate, unfold_episode


def _score(policy: Policy, env: Environment, request: EvalRequest) -> Scores:
    episodes, deterministic = request.episodes, request.deterministic
    played = evaluate(
        policy, env, episodes=episodes, seed=request.seed, deterministic=deterministic
    )
    means = {
        "eval/return": played.returns,
        "eval/smoothness": played.smoothness,
        "eval/action_change": played.action_change,
    }
    metrics = {name: float(x.mean()) for name, x in means.items() if x is not None}
    for name, values in played.metrics.items():
        if (known := np.isfinite(values)).any():
            metrics[f"eval/{name}"] = float(values[known].mean())
    if failed := int(played.nonfinite.sum()):
        metrics["eval/nonfinite_episodes"] = failed
    lists = {"returns": played.returns, "discounted_returns": played.discounted_returns}
    actions = "deterministic" if deterministic else "sampled"
    return Scores(
        metrics=metrics,
        heading=f"Return of the final weights over {episodes} episodes with {actions} actions",
        by_episode={name: x.tolist() for name, x in lists.items() if x is not None},
    )


FAMILY = Family(
    name="control",
    score=_score,
    tasks="jaxrl.envs.tasks.catalog",
    title="Control tasks",
    episode=unfold_episode,
    example_observation=check_policy_fits,
)
