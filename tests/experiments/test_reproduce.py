import importlib
import signal
import time

import filelock
import matplotlib.image
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.experiments import arms, cli
from jaxrl.experiments.benchmarks import score_cells
from jaxrl.experiments.reproductions import (
    REPRODUCTIONS,
    SCALES,
    Options,
    cvar,
    delta_rule,
    gorl,
    mfpo,
    pamd,
    pamd_diagnostic,
    pave,
    rfo,
    rspg,
)
from jaxrl.experiments.reproductions.text import summaries, tsrl
from jaxrl.experiments.reproductions.text.study import Readiness, course
from tests.helpers import read_json, snapshot, start_python

pytestmark = pytest.mark.usefixtures("unoptimized_programs")


def reproduce(method, workdir, *flags):
    line = [
        "reproduce",
        method,
        "--scale=smoke",
        f"--workdir={workdir}",
        "--compilation_cache=none",
    ]
    return cli.run([*line, *flags])


@pytest.mark.slow
@pytest.mark.parametrize("method", REPRODUCTIONS)
def test_the_smoke_scale_writes_its_runs_table_and_figure_and_is_continued(
    method, tmp_path, capsys
):
    assert reproduce(method, tmp_path) == 0
    module, results = (
        importlib.import_module(REPRODUCTIONS[method]),
        read_json(tmp_path / "results.json"),
    )
    table = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert table == module.tables(results) + "\n" and table in capsys.readouterr().out
    assert matplotlib.image.imread(tmp_path / "figure.png").std() > 0.05
    study = getattr(module, "STUDY", None)
    metric = study.metric if study else "eval/reward" if method == "grpo" else "eval/return"
    for arm, stored in zip(module.arms("smoke"), results["arms"], strict=True):
        runs = jaxrl.load_result(arm.directory(tmp_path)).runs
        name = arm.algorithm.score_metric if study and metric not in runs[0].final else metric
        assert [seed["returns"][-1] for seed in stored["seeds"]] == [x.final[name] for x in runs]
        row = arm.label.rpartition(",")[0] if method == "tsrl" else arm.label
        assert f"| {row} |" in table and len(runs) == 2

    assert reproduce(method, tmp_path) == 0
    log = capsys.readouterr().err
    # A study has more runs than arms, and takes the models that it starts from as they are.
    folders = {x.parent.name for x in tmp_path.glob("*/*/config.json")}
    continued = folders - {"start", "generator", "never_taught"} if study else results["arms"]
    assert log.count("already finished") == len(continued)
    assert "Compiling" not in log
    before = snapshot(tmp_path)
    assert reproduce(method, tmp_path, "--scale=cpu") == 2
    assert f"holds the smoke scale of {method}" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_a_course_lasts_until_its_score_is_reached_is_continued_and_gives_up(tmp_path):
    arm = course("Sorting", 1, {"train_size": 64, "held_out_size": 4}, batch_size=4)
    options = Options(scale="cpu", workdir=tmp_path, tasks=("Sorting",), physics="auto")

    def steps_after(*scores):
        left = list(scores)
        readiness = Readiness(at_least=0.5, lesson_iterations=1, score=lambda *_: left.pop(0))
        readiness.teach(arm, options)
        assert not left
        return jaxrl.load_result(arm.directory(tmp_path)).config["steps"]

    assert steps_after(0.1, 0.49, 0.5) == 12
    assert steps_after(0.5) == 12
    with pytest.raises(jaxrl.JaxrlError, match="not learnt Sorting in 16 steps"):
        steps_after(0, 0)


def test_a_users_own_table_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "table.md").write_text("mine")
    assert reproduce("pave", tmp_path) == 1
    assert "table.md that would be lost" in capsys.readouterr().err
    assert list(snapshot(tmp_path).values()) == [b"mine"]


@pytest.mark.parametrize("module", [cvar, delta_rule, gorl, mfpo, pamd, pave, rfo, rspg])
def test_every_scale_has_arms_that_can_train_in_directories_of_their_own(module, tmp_path):
    for scale in SCALES:
        listed = module.arms(scale)
        assert len({arm.directory(tmp_path) for arm in listed}) == len(listed)
        without_arms = {"Regression", "MQAR"} if module is delta_rule else set()
        assert {arm.task for arm in listed} == set(module.tasks(scale)) - without_arms
        for arm in listed:
            game = envs.make(arm.task, **arm.task_options) if module is rspg else None
            iterations = arm.steps // arm.algorithm.steps_on(game)
            assert arm.algorithm.budget_warning(iterations - 1) is None
            if arm.task in ("Pendulum-v1", "FourGoals", "Detour", "TwoHills"):
                arm.algorithm.check(envs.make(arm.task))


def test_the_arms_of_a_host_differ_only_in_their_regularisers():
    for scale in SCALES:
        hosts = {}
        for arm in pave.arms(scale):
            bare = arm.algorithm.replace(critic_regularizer=None, actor_regularizer=None)
            assert hosts.setdefault((arm.task, bare.name), (bare, arm.steps)) == (bare, arm.steps)
            assert scale == "smoke" or arm.num_seeds >= 10


def test_gorls_arms_share_one_ppo_and_budget_and_are_evaluated_around_each_refit():
    assert {"HopperStand", "HumanoidStand", "HumanoidRun"} <= set(gorl.tasks("paper"))
    for scale in SCALES:
        firsts = {}
        for arm in gorl.arms(scale):
            first = firsts.setdefault(arm.task, arm)
            learner = getattr(arm.algorithm, "learner", arm.algorithm)
            assert (learner, arm.steps) == (first.algorithm.learner, first.steps)
            period = arm.steps / arm.evaluations
            assert period == first.algorithm.refit_steps
            assert period % learner.steps_per_iteration == 0
            assert not any(start % period for start in first.algorithm.stage_starts)


def test_gorls_table_reads_both_sides_of_a_refit_and_the_rarer_side():
    seeds = [
        {
            "status": "ok",
            "steps": [0, 10, 20, 30, 40],
            "returns": [0, 1, 5 + shift, 3, 9],
            "final": {"eval/return": 9},
            "sideways_counts": counts,
        }
        for shift, counts in [(0, [1, 1, 0, 8]), (2, [7, 1, 2, 0])]
    ]
    algorithm = {"stage_starts": [20], "refit_steps": 10}
    arm = {"task": "Detour", "label": "A", "steps": 40, "algorithm": algorithm, "seeds": seeds}
    assert "| A | 0 | 6 → 3 | 9 ± 0 | 0.2 ± 0 |" in gorl.tables({"arms": [arm]})


def test_rfos_table_has_the_worst_seed_the_time_and_the_seeds_on_the_far_hill():
    seeds = [
        {"status": "ok", "final": {"eval/return": score}, "end_position": end}
        for score, end in [(9, [-0.2, 0]), (20, [1.1, 0.1]), (25, [1, 0])]
    ]
    arm = {"task": "TwoHills", "label": "A", "steps": 50, "training_steps_per_second": 20}
    table = rfo.tables({"arms": [{**arm, "seeds": seeds}], "random_returns": {"TwoHills": 3}})
    assert "Random actions earn 3." in table and "| 20.0 | 9 | - | - | 2.5 | 2 |" in table


def test_rspgs_table_has_the_time_to_a_tenth_and_the_shares_before_the_closure():
    seeds = [
        {
            "status": "ok",
            "steps": [0, 10, 20, 30],
            "exploitabilities": scores,
            "final": {"eval/exploitability": scores[-1], "eval/return": -7},
            "shares_by_the_bar": np.arange(9) / 10,
        }
        for scores in ([50, 5, 9, 1], [50, 9, 4, 2], [50, 9, 9, 9])
    ]
    arm = {"task": "BeachBar", "label": "A", "steps": 30, "iterations": 3, "seeds": seeds}
    arm |= {"training_steps_per_second": 5}
    beach = {"closes_at": 6, "best_return": -6, "floor": 0.5}
    table = rspg.tables(
        {"arms": [arm], "beach": beach, "uniform_exploitabilities": {"BeachBar": 50}}
    )
    assert (
        "| A | 3 | 3 | 6 | 4 ± 10.8 | 2 | 4 | not reached | -7 ± 0 | 10, 10, 10 | 50, 50, 50 |"
        in table
    )
    assert "at t = 1 | % by the bar at t = 5 |" in table


def test_the_detour_is_symmetric_and_the_far_hill_is_the_higher():
    detour, hills = envs.make("Detour"), envs.make("TwoHills")
    for x, y in np.random.default_rng(0).uniform(-1.5, 1.5, (20, 2)):
        assert detour.reward(np.array([x, y])) == detour.reward(np.array([-x, y]))
    places = np.array([[0, 0], [0, 0.6], [0, 1.4], [-0.2, 0], [1, 0]])
    np.testing.assert_allclose([*map(detour.reward, places[:3])], [-0.02, -2.571, 1], atol=1e-3)
    np.testing.assert_allclose([*map(hills.reward, places[3:])], [0.3, 1], atol=1e-3)


def stored_arm(label, smoothness):
    names = (
        "return",
        "smoothness",
        "action_change",
        "max_mixed_partial",
        "concave_share",
        "flip_rate",
    )
    seeds = [
        {
            "status": "ok",
            "steps": [0, 1],
            "returns": [-9, x],
            "final": {f"eval/{n}": x for n in names},
        }
        if x
        else {"status": "diverged", "steps": [0], "returns": [-9], "final": {}}
        for x in smoothness
    ]
    task = {"task": "A", "env": {"name": "A"}, "score_range": [-20, 50]}
    return {**task, "label": label, "steps": 1, "seeds": seeds}


def test_differences_are_paired_by_seed_and_diverged_seeds_count_at_the_worst():
    listed = [("TD3", [1, 50, 9]), ("TD3 + PAVE", [0.5, None, -1.5]), ("TD3 + CAPS", [None] * 3)]
    listed.append(("TD3 + both", [0.5, 49.5, 8.5]))
    results = {"arms": [stored_arm(*arm) for arm in listed]}
    table = pave.tables(results)
    assert "| TD3 + PAVE (1 of 3 diverged) | -9 | -7 ± 28.1 | - | - | - |" in table
    assert "| TD3 + CAPS (3 of 3 diverged) | -9 | -20.0 ± 0 | - | - | - |" in table
    assert "| TD3 + both | -9 | 19.5 ± 65.3 | 19.5 ± 65.3 | -0.5 ± 0 |" in table
    curves = pave.figure(results).axes[0].lines
    assert [line.get_ydata()[-1] for line in curves] == [20, -7, -20, 19.5]


def test_a_study_and_a_benchmark_count_a_diverged_seed_at_the_worst():
    arm = stored_arm("A", [4, None, 10])
    assert summaries.cell(arm, summaries.last("returns", 1)).startswith("-2 ±")
    assert summaries.cell(arm, lambda seed: seed["final"]["eval/flip_rate"]) == "-"
    assert score_cells(arm)[3:] == ["-2 ± 39.4", "4", "4, -20, 10 (1 diverged)"]
    assert score_cells(arm | {"score_range": None})[3:5] == ["-inf", "4"]


def test_the_four_goals_pay_alike_and_episodes_count_for_the_goal_that_they_end_at():
    env, ends = envs.make("FourGoals"), []
    for action in ([1, 0], [0, 7], [0, 1], [-1, 0], [1, 1]):
        state, rewards = env.reset(None)[0], []
        for _ in range(5):
            state, outcome = env.step(None, state, np.float32(action))
            rewards.append(outcome.reward)
        ends.append(outcome.observation)
        if 0 in action:
            np.testing.assert_allclose(rewards, [-0.8, -0.6, -0.4, -0.2, 0], atol=1e-6)
    assert list(mfpo.goal_shares(np.array(ends))) == [0.2, 0.4, 0.2, 0]


SIDE_BY_SIDE = """
import sys, pathlib, jaxrl
from jaxrl.experiments.arms import Arm, train_arms
ppo = jaxrl.PPO(num_envs=4, unroll_length=8, batch_size=16)
arms = [
    Arm(task="FourGoals", label=label, algorithm=ppo.replace(learning_rate=rate), steps=steps,
        num_seeds=1)
    for label, rate, steps in [("fine", 1e-3, int(sys.argv[2])), ("blown up", 1e30, 999)]
]
results = train_arms(arms, pathlib.Path(sys.argv[1]), physics="c")
print([result.runs[0].status for result in results])
"""


@pytest.mark.slow
@pytest.mark.usefixtures("ctrl_c_enabled")
def test_arms_side_by_side_save_when_stopped_and_may_diverge(tmp_path):
    process = start_python("-c", SIDE_BY_SIDE, tmp_path, 10**10)
    logs = [tmp_path / "FourGoals" / name / "metrics.jsonl" for name in ("fine", "blown_up")]
    while not (logs[0].exists() and logs[0].stat().st_size) and process.poll() is None:
        time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1]
    (run,) = jaxrl.load_result(logs[0].parent).runs
    assert run.status == "unfinished" and run.steps > 0

    process = start_python("-c", SIDE_BY_SIDE, tmp_path, 10**10)
    config = logs[0].with_name("config.json")
    written = config.stat().st_mtime_ns
    while config.stat().st_mtime_ns == written and process.poll() is None:
        time.sleep(0.2)
    process.kill()
    process.communicate()
    with filelock.FileLock(config.with_name(".lock"), timeout=60):  # The orphan stops by itself.
        (run,) = jaxrl.load_result(logs[0].parent).runs

    output, errors = start_python("-c", SIDE_BY_SIDE, tmp_path, run.steps + 64).communicate()
    assert output == "['ok', 'diverged']\n" and "Every run diverged" in errors
    errors = start_python("-c", SIDE_BY_SIDE, tmp_path, 1).communicate()[1]
    assert "JaxrlError: FourGoals: fine: " in errors


@pytest.mark.slow
def test_an_arm_in_its_own_process_may_have_a_part_that_its_reproduction_defines(tmp_path):
    arm = tsrl.arms("smoke")[0].replace(steps=1, num_seeds=1)
    arms._train_side_by_side([arm], tmp_path, "c", 1)
    result = jaxrl.load_result(arm.directory(tmp_path))
    assert result.runs[0].status == "ok" and 0 <= result.runs[0].final["eval/quality"] <= 1


def test_pamds_paper_scale_has_the_papers_settings():
    for arm in pamd.arms("paper"):
        sac, pixels = arm.algorithm, arm.task_options["pixels"]
        assert (pixels.size, pixels.frame_stack, pixels.grayscale) == (84, 3, False)
        assert pixels.action_repeat == (2 if arm.task in ("FingerSpin", "WalkerRun") else 4)
        assert (sac.replay_size, sac.batch_size, sac.latent_size) == (10**6, 128, 50)
        assert (sac.encoder.channels, sac.encoder.strides) == ((32,) * 4, (2, 1, 1, 1))
        assert (sac.steps_per_iteration, sac.num_updates, arm.num_seeds) == (1, 1, 5)
    assert pamd_diagnostic.distances(50)["Free MLP"].hidden_sizes == (392, 392)


def test_a_probe_scores_the_share_of_variance_that_it_explains_on_new_data():
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(2, 20_000, 3))
    targets = 5 + latents[..., :2] * np.sqrt(3) + rng.normal(size=(2, 20_000, 2))
    score = pamd_diagnostic.probe_score
    assert score(latents[0], targets[0], latents[1], targets[1]) == pytest.approx(0.75, abs=0.01)
    assert score(latents[0], targets[0], latents[0], targets[1]) < 0
