"""Where training always evaluates on the same cases, the best policy is scored on others."""

import numpy as np
import pytest

import jaxrl
from jaxrl import envs, llm, mean_field
from jaxrl.core.family import family_of

ROWS = [{"prompt": f"{x}?", "completion": x * (1 + i % 3)} for i, x in enumerate("abcdefghijkl")]
TINY = llm.Architecture(hidden_size=16, mlp_size=16, num_heads=2, num_layers=1)


def task(held_out=ROWS[6:], **options):
    made = llm.TextTask(ROWS[:6], held_out, **options)
    made.is_shuffled = True
    return made


@pytest.mark.slow
@pytest.mark.parametrize("reward", [None, lambda reply, example: 0.0], ids=["compiled", "on host"])
def test_a_language_model_is_scored_on_examples_that_did_not_choose_it(reward, tmp_path):
    sft = llm.SFT(architecture=TINY, batch_size=2, eval_examples=4, max_new_tokens=4)
    problem = task(reward=reward)
    assert sft.is_compiled(problem) == (reward is None)
    result = jaxrl.train(sft, problem, iterations=3, keep_best=True, workdir=tmp_path)
    run, policy = result.runs[0], result.policy(best=True)
    steps, losses = result.curve("eval/loss")
    assert run.best_step == steps[losses.argmin()]
    chose, rest = (llm.evaluate(policy, task(x))["eval/loss"] for x in (ROWS[6:10], ROWS[10:]))
    np.testing.assert_allclose([losses.min(), run.best["eval/loss"]], [chose, rest], rtol=1e-4)
    assert (tmp_path / "best/models/run_0/config.json").exists()


def test_a_task_whose_examples_would_all_choose_is_refused():
    with pytest.raises(jaxrl.ConfigError, match=r"holds out only 6\. Set eval_examples=3"):
        jaxrl.train(llm.SFT(architecture=TINY), task(), iterations=1, keep_best=True)


@pytest.mark.parametrize("method", ["dco", "unlearning"])
def test_a_method_with_fewer_cases_than_rows_is_refused_before_compiling(method, monkeypatch):
    monkeypatch.setattr("jaxrl.runner.training.compile_plan", None)
    if method == "dco":
        problem = envs.make("Facts")
        algorithm = llm.DCO(architecture=TINY, eval_examples=len(problem.held_out) - 1)
    else:
        rows = [row | {"forget": index < 2} for index, row in enumerate(ROWS)]
        problem = llm.TextTask(rows[:6], rows[6:])
        algorithm = llm.GradientAscent(architecture=TINY, eval_examples=3)
    with pytest.raises(jaxrl.ConfigError, match="choose the best policy"):
        jaxrl.train(algorithm, problem, iterations=1, keep_best=True)


def test_a_game_that_is_scored_on_all_its_paths_needs_no_others():
    game = envs.make("LinearQuadratic")
    assert family_of(game).unseen(game, {}) is game


@pytest.mark.slow
def test_a_game_with_drawn_paths_is_scored_on_other_paths():
    game = envs.make("Macroeconomy", wealth_points=12, num_actions=5, horizon=6, volatility=0.3)
    spg = mean_field.SPG(hidden_sizes=(8,), embedding_size=4, num_envs=2, eval_paths=2)
    result = jaxrl.train(spg, game, iterations=2, keep_best=True)
    policy, logged = result.policy(best=True), result.curve("eval/exploitability")[1].min()
    games = game, family_of(game).unseen(game, {})
    usual, other = (mean_field.evaluate(policy, x, paths=2).exploitability for x in games)
    reported = result.runs[0].best["eval/exploitability"]
    np.testing.assert_allclose([logged, reported], [usual, other], rtol=1e-4)
    assert reported != pytest.approx(logged, rel=3e-4)
