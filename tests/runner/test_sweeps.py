import itertools
import json
import logging

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxrl
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.plan.sweep import Sweep
from jaxrl.runner.run.batch_trainer import BatchTrainer
from jaxrl.storage.progress import Progress
from tests.control.ppo.test_ppo import SMALL
from tests.helpers import read_json
from tests.toys import Clock, Nothing, Walk

PROBLEM = Nothing()


def scores(result):
    return [run.final["eval/return"] for run in result.runs]


def test_the_files_have_the_fixed_layout(tmp_path, caplog):
    grid = {"learning_rate": [0, 2]}
    runs = {"seeds": [5, 9], "sweep": grid, "runs_at_once": 4}
    result = jaxrl.train(Walk(), PROBLEM, steps=25, **runs, workdir=tmp_path)
    summary, config = read_json(tmp_path / "summary.json"), read_json(tmp_path / "config.json")
    assert summary["format_version"] == 1
    assert [[run[key] for key in ("run", "seed", "overrides")] for run in summary["runs"]] == [
        [run, seed, {"learning_rate": rate}]
        for run, (seed, rate) in enumerate(itertools.product([5, 9], [0, 2]))
    ]
    assert {(run["status"], run["steps"]) for run in summary["runs"]} == {("ok", 30)}
    timing = summary["timing"]
    assert timing["steps_per_second"] == pytest.approx(4 * 30 / timing["run_seconds"])
    assert timing["first_update_seconds"] > timing["compile_seconds"] > 0
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["run"]) for row in rows] == [
        *itertools.product([0, 10, 20, 30], range(4))
    ]
    assert rows[-1]["eval/return"] == summary["runs"][3]["final"]["eval/return"]
    assert rows[-1]["eval/return"] == pytest.approx(result.policy(3).action.sum())
    assert {"device", "matmul_precision", "versions"} <= config["machines"][0].keys()
    assert jaxrl.load_result(tmp_path) == result
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(("steps", "eval_every"), [(1, None), (1000, 70), (995, 1), (101, 5000)])
def test_the_budget_is_exceeded_by_less_than_one_iteration(steps, eval_every):
    result = jaxrl.train(Walk(), PROBLEM, steps=steps, eval_every=eval_every)
    assert steps <= result.runs[0].steps < steps + 10
    logged, counted = result.curve("eval/steps")
    np.testing.assert_array_equal(logged, counted)
    assert logged[-1] == result.runs[0].steps


def test_an_environment_that_counts_its_steps_agrees_with_the_log():
    # The clock's age is its count, and no episode ends. Its mean over a run of n steps is (n-1)/2.
    ppo = SMALL.replace(stagger_resets=False, eval_episodes=1)
    result = jaxrl.train(ppo, Clock(episode_length=500), steps=1000, eval_every=300)
    ages = result.policy().normalizer.moments[""]
    assert result.runs[0].steps == 1024 == ppo.num_envs * (2 * ages.mean[0] + 1) == ages.count


def test_metrics_are_averaged_over_each_logging_interval():
    result = jaxrl.train(Walk(), PROBLEM, iterations=10, eval_every=4)
    np.testing.assert_array_equal(result.curve("index"), [[40, 80, 100], [1.5, 5.5, 8.5]])


def test_batches_of_three_match_one_batch_of_eight():
    whole, split = (
        jaxrl.train(Walk(), PROBLEM, iterations=5, seeds=range(8), runs_at_once=n) for n in (8, 3)
    )
    assert [batch["runs"] for batch in split.config["batches"]] == [[0, 1, 2], [3, 4, 5], [6, 7]]
    np.testing.assert_allclose(scores(split), scores(whole), atol=1e-5)
    assert len(set(scores(whole))) == 8


def test_options_that_change_shapes_are_grouped_each_with_its_own_budget():
    sweep = {"num_envs": [10, 15], "learning_rate": [1, 2]}
    result = jaxrl.train(Walk(), PROBLEM, steps=20, sweep=sweep, runs_at_once=2)
    assert [batch["runs"] for batch in result.config["batches"]] == [[0, 2], [1, 3]]
    assert [run.final["eval/steps"] for run in result.runs] == [20, 30, 20, 30]


def test_the_announced_size_is_the_sum_of_the_leaves(capsys):
    jaxrl.train(Walk(size=1000), PROBLEM, steps=1, seeds=[0, 1])
    # Positions, a counter and a key; two tallies and their streaks; the iteration of divergence.
    assert f"{(4000 + 4 + 8 + 16 + 8 + 4) / 1000} kB a run" in capsys.readouterr().err
    batch = Batch(specs=Sweep.create(Walk(size=1000), PROBLEM, [0, 1], {}).specs, width=2)
    carry = BatchTrainer(batch, batch.program(), Progress(), None, 1).run_state
    assert batch.state_bytes() == sum(x.nbytes for x in jax.tree.leaves(carry))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [Walk(size=25_000), Walk(scratch=100_000)])
def test_a_sweep_is_split_to_fit_its_state_and_its_working_memory(algorithm):
    result = jaxrl.train(algorithm, PROBLEM, steps=1, seeds=range(8), max_memory_gb=0.003)
    batch = Batch(specs=Sweep.create(algorithm, PROBLEM, [0], {}).specs, width=1)
    one_run = batch.state_bytes() + batch.program().working_bytes()
    assert result.config["batches"][0]["width"] * one_run <= 3e6 < 8 * one_run


@pytest.mark.parametrize(
    ("algorithm", "arguments", "message"),
    [
        (Walk(size=2**30), {}, "One run needs at least 4.295 GB .* is 1 GB"),
        (Walk(size=10**8), {"runs_at_once": 4}, "4 runs at once need at least 1.6 GB"),
    ],
)
def test_what_cannot_fit_is_refused_before_allocation(algorithm, arguments, message, tmp_path):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.train(
            algorithm,
            PROBLEM,
            steps=1,
            seeds=range(4),
            max_memory_gb=1,
            workdir=tmp_path,
            **arguments,
        )
    assert not (tmp_path / "config.json").exists()


def test_persistent_faults_mark_a_run_and_passing_ones_are_counted(tmp_path, caplog):
    sweep = {"broken_for": [4, 1000]}
    with caplog.at_level(logging.WARNING, "jaxrl"):
        result = jaxrl.train(
            Walk(break_at=3), PROBLEM, iterations=30, eval_every=10, sweep=sweep, workdir=tmp_path
        )
    survivor, failure = result.runs
    assert (survivor.status, survivor.steps, survivor.nonfinite) == ("ok", 300, {"updates": 4})
    assert (failure.status, failure.steps, failure.final) == ("diverged", 80, {})
    assert "Run 1 (seed 0, broken_for=1000.0) diverged at step 80" in caplog.text
    assert "Runs [0] met NaN" in caplog.text
    with pytest.raises(jaxrl.ConfigError, match="diverged"):
        result.policy(1)


@pytest.mark.parametrize("algorithm", [Walk(break_at=0), Walk(learning_rate=3e38, size=100)])
def test_a_short_run_that_never_worked_still_fails(algorithm, tmp_path):
    with pytest.raises(jaxrl.DivergedError):
        jaxrl.train(algorithm, PROBLEM, iterations=2, workdir=tmp_path)
    assert jaxrl.load_result(tmp_path).runs[0].status == "diverged"


@pytest.mark.slow
def test_a_final_evaluation_of_broken_episodes_is_no_score():
    with pytest.raises(jaxrl.DivergedError, match="eval/nonfinite_episodes"):
        jaxrl.train(SMALL, Clock(poison_at=5), iterations=6)


def test_tensorboard_reads_each_step_once_after_a_resume(tmp_path):
    for steps in (20, 40):
        result = jaxrl.train(Walk(), PROBLEM, steps=steps, workdir=tmp_path, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard" / "run_0")).Reload()
    logged = [(event.step, event.value) for event in events.Scalars("eval/return")]
    np.testing.assert_allclose(np.transpose(logged), result.curve("eval/return"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "steps=0 must be a whole number at least 1"),
        ({"steps": None}, "either steps or iterations"),
        ({"iterations": 3}, "either steps or iterations"),
        ({"steps": 1e18}, "the limit is"),
        ({"seeds": 8}, r"such as range\(8\)"),
        ({"seeds": []}, "between 1 and"),
        ({"seeds": range(10**12)}, "100,000"),
        ({"seeds": [1, 1]}, "1 appears 2 times"),
        ({"seeds": [-1]}, "seed=-1"),
        ({"seeds": [2**32]}, "at most 4294967295"),
        ({"sweep": {"learning_rat": [1]}}, "Did you mean learning_rate"),
        ({"sweep": {"learning_rate": 1}}, "must be a sequence"),
        ({"sweep": {"learning_rate": [1, -1]}}, "learning_rate=-1"),
        ({"sweep": {"learning_rate": [1, 1.0]}}, "appears 2 times"),
        ({"runs_at_once": 0}, "runs_at_once=0"),
        ({"workdir": "gs://bucket/run"}, "mounted disk"),
    ],
)
def test_bad_arguments_are_refused_and_leave_nothing(arguments, message, tmp_path):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.train(Walk(), PROBLEM, **{"steps": 10, "workdir": tmp_path / "run", **arguments})
    assert not list(tmp_path.iterdir())
