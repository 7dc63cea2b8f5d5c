"""`jaxrl reproduce agrpo`: AGRPO against diffu-GRPO, and the variance of its estimators."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from jaxrl import envs, llm
from jaxrl.experiments.arms import Arm
from jaxrl.experiments.benchmarks import markdown_table
from jaxrl.experiments.reproductions import Options
from jaxrl.experiments.reproductions.text import summaries
from jaxrl.experiments.reproductions.text.study import Study, course
from jaxrl.llm.training import updates
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate

_LENGTH, _STEPS, _TIMESTEPS, _REDRAWS, _EXAMINED = 16, (16, 8, 4), (1, 4, 16), 6, 256
_METHODS = {"AGRPO": llm.AGRPO(), "diffu-GRPO": llm.DiffuGRPO(num_epochs=4)}

STUDY = Study(
    start=course("Sudoku", 1200, {"train_size": 32_768}, llm.Denoising, max_new_tokens=_LENGTH),
    compared=[
        Arm(
            task="Sudoku",
            label=label,
            algorithm=algorithm.replace(eval_examples=128),
            steps=100 * algorithm.steps_per_iteration,
            num_seeds=3,
            evaluations=5,
        )
        for label, algorithm in _METHODS.items()
    ],
    series=("train/reward",),
)
arms, tasks = STUDY.arms, STUDY.tasks


def measure(options: Options) -> dict[str, Any]:
    """The arms under each decoding, and the estimators at the starting model."""
    arm = arms(options.scale)[0]
    task = envs.make("Sudoku", **arm.task_options)

    def examine(policy: llm.LanguagePolicy) -> dict[str, float]:
        score = functools.partial(llm.evaluate, policy, task, examples=_EXAMINED)
        found = {f"{x} steps": score(unmasking=llm.Unmasking(steps=x)) for x in _STEPS}
        found["Sampled"] = score(temperature=1, unmasking=llm.Unmasking(order="random"))
        return {name: metrics["eval/reward"] for name, metrics in found.items()}

    results = STUDY.measure(options, examine=examine)
    agrpo = llm.AGRPO(model=STUDY.starting_model(options))
    seeds = [variances(jax.random.key(seed), agrpo, task) for seed in range(arm.num_seeds)]
    return results | {"variances": seeds}


def variances(key: jax.Array, agrpo: llm.AGRPO, task: llm.TextTask) -> dict[str, float]:
    """Of one batch's gradient as its steps are drawn again, over its squared mean."""
    corpus, state = agrpo.corpus(task), agrpo.init(key, task)
    rows = agrpo.scheduler.collect(key, state.schedule, agrpo.workshop(task, state, 0))[1]
    rows, model = rows.replace(advantages=agrpo.advantage(rows)), agrpo.current_model(state)
    lesson = updates.Lesson(
        loss=agrpo.loss,
        sampling=agrpo.sampling,
        learning_rate=0.0,
        length_limit=1,
        micro_batch_size=64,
    )
    gradients = {}
    for proposal, count in itertools.product(("entropy", "uniform"), _TIMESTEPS):
        variant = agrpo.replace(proposal=proposal, num_timesteps=count)
        views = (variant.views(x, state, corpus, rows) for x in jax.random.split(key, _REDRAWS))
        gradients[f"{proposal} {count}"] = np.stack([_gradient(model, x, lesson) for x in views])
    scale = np.square(
        np.mean([x for name, x in gradients.items() if name.endswith("16")], (0, 1))
    ).sum()
    return {name: float(x.var(0, ddof=1).sum() / (scale + 1e-30)) for name, x in gradients.items()}


def tables(results: dict[str, Any]) -> str:
    """At equal replies, at equal passes of the model, and the variances."""
    columns = {x: summaries.examined(x) for x in results["start"]["seeds"][0]["examined"]}
    passes = _add_passes(results)
    at_equal_cost = {f"After {passes:,.0f} passes": summaries.at("returns", "passes", passes)}
    spread = [
        ["Relative variance", *(f"k = {count}" for count in _TIMESTEPS)],
        *(
            [
                proposal,
                *(
                    format_estimate(mean([x[f"{proposal} {k}"] for x in results["variances"]]))
                    for k in _TIMESTEPS
                ),
            ]
            for proposal in ("entropy", "uniform")
        ),
    ]
    parts = [
        summaries.heading(results),
        summaries.examined_table(results, columns, "Held-out puzzles solved, %"),
        summaries.table(
            results["arms"], at_equal_cost, [summaries.first("returns")], "The same, of 128"
        ),
        markdown_table(spread),
    ]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """Against replies, and against passes."""
    _add_passes(results)
    made, (left, right) = summaries.panels(2)
    summaries.draw(left, results["arms"], "returns", ylabel="held-out puzzles solved")
    summaries.draw(right, results["arms"], "returns", "passes", xlabel="forward passes of a row")
    return made


@jax.jit
def _gradient(model: llm.Decoder, views: llm.Rows, lesson: updates.Lesson) -> jax.Array:
    leaves = jax.tree.leaves(updates.gradient(model.params, model, views, lesson)[0])
    return jnp.hstack([x.ravel() for x in leaves])


def _add_passes(results: dict[str, Any]) -> float:
    def of_a_reply(arm: dict[str, Any], seed: Any) -> int:
        """Sampling's, and those of the current, the old and the starting weights."""
        options = arm["algorithm"]
        scorings = options.get("num_timesteps", 2) + (options["loss"]["kl_weight"] is not None)
        return int((options["rollout"]["steps"] or _LENGTH) + options["num_epochs"] * scorings)

    return summaries.add_cost(results["arms"], "passes", of_a_reply)
