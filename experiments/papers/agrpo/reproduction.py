"""`jaxrl reproduce agrpo`: AGRPO against diffu-GRPO, and the variance of its estimators."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import envs, llm
from jaxrl.experiments.comparison import cells, summaries
from jaxrl.experiments.comparison.conditions import Options, compare
from jaxrl.experiments.comparison.study import POSITIONAL, Readiness, Study, course
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.llm.training import updates

_LENGTH, _STEPS, _TIMESTEPS, _REDRAWS, _EXAMINED = 16, (16, 8, 4), (1, 4, 16), 6, 400
_REPLIES, _PUZZLES = 900 * 64, {"levels": (10, 9, 8)}
_SHARED: dict[str, Any] = {
    "rollout": llm.Infilling(steps=2),
    "learning_rate": 3e-4,
    "ramp_steps": 40 * 64,
    "decay_steps": 1.05 * _REPLIES,
    "eval_examples": 16,
}
# Each samples a reply in two passes, and differentiates one.
_METHODS = {
    "AGRPO": llm.AGRPO(num_timesteps=1, **_SHARED),
    "diffu-GRPO": llm.DiffuGRPO(
        num_epochs=1, loss=llm.DiffuGRPO().loss.replace(kl_weight=None), **_SHARED
    ),
}

STUDY = Study(
    start=course(
        "Sudoku",
        960,
        _PUZZLES | {"train_size": 16_384},
        llm.Denoising,
        architecture=POSITIONAL,
        batch_size=32,
        ramp_steps=3200,
        max_new_tokens=_LENGTH,
    ),
    readiness=Readiness(
        at_least=0.35,
        lesson_iterations=30,
        score=lambda policy, task: _validity(policy, task, _LENGTH),
    ),
    compared=compare("Sudoku", _METHODS, _REPLIES, 3, evaluations=8, task_options=_PUZZLES),
    series=("train/reward",),
    side_by_side=True,
)
conditions = STUDY.conditions
figure = summaries.curves({"train/reward": "valid rollouts"})


def measure(options: Options) -> dict[str, Any]:
    """The conditions under each decoding, and the estimators at the starting model."""
    condition = conditions(options.scale)[0]
    task = envs.make("Sudoku", **condition.task_options)

    def examine(policy: llm.LanguagePolicy) -> dict[str, float]:
        sampled = {f"Sampled, {x} steps": _validity(policy, task, x) for x in _STEPS}
        return sampled | {"Greedy, 8 steps": _validity(policy, task, 8, is_greedy=True)}

    results = STUDY.measure(options, examine=examine)
    agrpo = llm.AGRPO(model=STUDY.starting_model(options), batch_size=4)
    seeds = [variances(jax.random.key(seed), agrpo, task) for seed in range(condition.num_seeds)]
    return results | {"variances": seeds}


def variances(key: jax.Array, agrpo: llm.AGRPO, task: llm.TextTask) -> dict[str, float]:
    """Of one batch's gradient as its steps are drawn again, over its squared mean."""
    context = agrpo.step_context(task, state := agrpo.init(key, task), 0)
    rows = agrpo.scheduler.collect(key, state.schedule, context)[1]
    rows, model = rows.replace(advantages=agrpo.advantage(rows)), agrpo.current_model(state)
    options = updates.UpdateOptions(
        loss=agrpo.loss,
        sampling=agrpo.sampling,
        length_limit=1,
        rows_at_once=32,
    )
    gradients = {}
    for proposal, count in itertools.product(("entropy", "uniform"), _TIMESTEPS):
        variant = agrpo.replace(proposal=proposal, num_timesteps=count)
        views = (variant.views(x, context, rows) for x in jax.random.split(key, _REDRAWS))
        gradients[f"{proposal} {count}"] = np.stack([_gradient(model, x, options) for x in views])
    scale = np.square(
        np.mean([x for name, x in gradients.items() if name.endswith("16")], (0, 1))
    ).sum()
    return {name: float(x.var(0, ddof=1).sum() / (scale + 1e-30)) for name, x in gradients.items()}


def tables(results: dict[str, Any]) -> str:
    """The final models under each decoding, and the variances."""
    columns = {x: summaries.examined(x) for x in results["start"]["seeds"][0]["examined"]}
    solved = summaries.examined_table(results, columns, "Held-out puzzles solved, %")
    spread = [["Relative variance", *(f"k = {count}" for count in _TIMESTEPS)]]
    for proposal in ("entropy", "uniform"):
        by_count = ([x[f"{proposal} {k}"] for x in results["variances"]] for k in _TIMESTEPS)
        spread.append([proposal, *map(cells.estimate, by_count)])
    return summaries.report(results, solved, markdown_table(spread))


def _validity(policy: Any, task: llm.TextTask, steps: int, is_greedy: bool = False) -> float:
    unmasking = llm.Unmasking(steps=steps, order="confidence" if is_greedy else "random")
    found = llm.evaluate(
        policy, task, examples=_EXAMINED, temperature=float(not is_greedy), unmasking=unmasking
    )
    return found["eval/reward"]


@jax.jit
def _gradient(model: llm.Decoder, views: llm.Rows, options: updates.UpdateOptions) -> jax.Array:
    leaves = jax.tree.leaves(updates.gradient(model.params, model, views, options)[0])
    return jnp.hstack([x.ravel() for x in leaves])
