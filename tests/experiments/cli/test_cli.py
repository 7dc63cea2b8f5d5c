import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.envs.tasks.catalog import mujoco_names
from jaxrl.experiments import cli, preset
from jaxrl.experiments.presets import ALGORITHMS
from jaxrl.runner.compile import program
from tests.helpers import ROOT, read_json, run_python, snapshot, start_python

TRAIN = "train --algo=ppo --env=Pendulum-v1 --compilation_cache=none --workdir=run"
GAME = "train --algo=spg --env=LinearQuadratic --compilation_cache=none --workdir=run"
TABLE = "train --algo=cvar_q --env=CraterWalk --compilation_cache=none --workdir=run"
FRAMES = "train --algo=dbc_pamd --env=CartpoleSwingup --compilation_cache=none --workdir=run"
TINY = "--set=num_envs=4 --set=unroll_length=8 --set=batch_size=16"


def jaxrl_command(line):
    return cli.run(line.split())


@pytest.fixture(autouse=True)
def _in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train?"),
        (f"{TRAIN} --algo=pop", "Did you mean ppo or dpo?"),
        (f"{TRAIN} --env=cheetahrun", "Did you mean CheetahRun"),
        (f"{TRAIN} --env=Hopper-v4", "Did you mean Hopper-v5"),
        (f"{TRAIN} --num_seed=3", "Did you mean --num_seeds"),
        (f"{TRAIN} --set=gama=0.9", "Did you mean gamma"),
        (f"{TRAIN} --set=gamma=1.5", "gamma=1.5 must be a finite number at least 0 and at most 1"),
        (f"{TRAIN} --set=gamma=0,99", "gamma=0,99 must be a number"),
        (f"{TRAIN} --set=gamma", "--set=name=value"),
        (f"{TRAIN} --set=gamma=1 --set=gamma=0", "gives gamma twice"),
        (f"{TRAIN} --set=batch_size=500", "Try batch_size=512"),
        (f"{TRAIN} --sweep=learning_rate=1e-3,-1", "learning_rate=-1.0"),
        (f"{TRAIN} --sweep=gamma=0.9,", "empty value"),
        (f"{TRAIN} --sweep=gamma=0.9,1 --set=gamma=1", "both --set and --sweep"),
        (f"{TRAIN} --steps=0", "steps=0"),
        (f"{TRAIN} --steps=4M", "such as 1000 or 4e6"),
        (f"{TRAIN} --steps=1 --iterations=1", "either steps or iterations"),
        (f"{TRAIN} --num_seeds=0", "num_seeds=0"),
        (f"{TRAIN} --physics=mjxx", "Did you mean mjx"),
        (f"{TRAIN} extra", "Unexpected argument 'extra'"),
        (f"{TRAIN} --steps", "--steps"),
        ("train --algo=ppo --env=CheetahRun", "--workdir is required"),
        ("report", "at least one run directory"),
        ("report nowhere", "does not exist"),
        ("report . --out=summary.json", "must end in .html"),
        ("eval .", "has no config.json"),
        ("bench pp", "Did you mean ppo"),
        ("bench ppo --env=Hopper-v5", "Playground's tasks"),
        ("bench sac --env=HopperStand", "only CheetahRun"),
        (f"{TRAIN} --algo=sac --env=CartPole-v1", "needs continuous actions"),
        (f"{TRAIN} --algo=td3_pave --set=critic.activation=relu", "piecewise linear"),
        (
            f"{TRAIN} --algo=sac_pave --set=curvature_weight=1",
            "critic_regularizer.curvature_weight",
        ),
        (f"{TRAIN} --algo=mfpo --sweep=min_value=-2000,200", "must be below max_value"),
        (f"{TRAIN} --algo=gorl --set=stage_starts=9000,9001", "no steps to learn in"),
        (f"{TRAIN} --algo=gorl --set=decoder.kind=difusion", "Did you mean diffusion"),
        (f"{TRAIN} --algo=gorl_sac --set=gamma=2", "gamma=2.0 must be"),
        (f"{TRAIN} --algo=rfo --set=chunk_length=5", "must divide unroll_length"),
        (f"{FRAMES} --env=Pendulum-v1", "Pendulum-v1 is no MuJoCo task"),
        (f"{FRAMES} --set=env.size=0", "size=0 must be"),
        (f"{FRAMES} --sweep=frame_stack=2,0", "frame_stack=0 must be"),
        (f"{FRAMES} --set=distance.structure=diag", "Did you mean diagonal"),
        (f"{FRAMES} --set=probabilistic=true", "presumes the Euclidean distance"),
        (f"{TRAIN} --solver=newton", "no solver to set"),
        (f"{TRAIN} --env=CheetahRun --solver_iterations=0", "solver_iterations=0"),
        ("bench gorl --env=CartPole-v1", "needs continuous actions"),
        ("reproduce", "Name one method"),
        ("reproduce pav --workdir=run", "Did you mean pave"),
        ("reproduce pave", "--workdir is required"),
        ("reproduce pave --workdir=run --scale=gpu", "Did you mean cpu"),
        ("reproduce pave --workdir=run --env=Ant-v5", "task of the cpu scale"),
        ("reproduce mfpo --workdir=run --physics=mjxx", "Did you mean mjx"),
        ("list poo", "Did you mean ppo"),
        (f"{TRAIN} --env=BeachBar", "These can: rspg, spg"),
        (f"{TRAIN} --algo=rspg", "rspg cannot train on Pendulum-v1. These can: ppo"),
        (f"{GAME} --env=linearquadratic", "Did you mean LinearQuadratic"),
        (f"{GAME} --set=env.horizn=3", "Did you mean horizon"),
        (f"{GAME} --set=gamma=2", "gamma=2.0 must be"),
        (f"{GAME} --set=gamma=1 --set=env.gamma=0", "gives gamma twice"),
        (f"{GAME} --sweep=horizon=3,0", "horizon=0 must be"),
        (f"{GAME} --algo=omd", "common_noise=false"),
        (f"{TABLE} --env=ThinIce", "cvar_q cannot train on ThinIce. These can: ppo"),
        (f"{TRAIN} --env=FrozenLake-v1", "These can: cvar_q."),
        (f"{TABLE} --set=gamma=1", "gamma=1.0 must be above 0 and below 1"),
        (f"{TABLE} --set=alpha=0", "alpha=0.0 must be a finite number above 0"),
        (f"{TABLE} --set=grid_size=1e9", "at most 1000001"),
        (f"{TABLE} --sweep=slip=0,2", "slip=2.0 must be"),
        (f"{TRAIN} --set=env.mass=2", "Unknown task option 'mass'"),
        (f"{TRAIN} --env=HopperStand --set=mass=2,1", "a low one and a high one"),
        (f"{TRAIN} --env=HopperStand --sweep=env.friction=1,0", "friction=0.0 must be"),
        (f"{TRAIN} --env=HopperStand --sweep=mass=1,2 --set=env.mass=3", "both --set and --sweep"),
        (f"{TRAIN} --env=nowhere.py:Line", "Could not import nowhere.py"),
        (f"{TRAIN} --env=tests.toys:Aym", "Did you mean Aim"),
        (f"{TRAIN} --env=tests.toys:Clock --set=env.poisn=1", "Did you mean poison"),
        (f"{TRAIN} --env=tests.toys:Aim --algo=rspg", "trains on a mean-field game"),
        (f"{TRAIN} --algo=tests.toys:Aim", "must be a jaxrl.extend.Algorithm"),
        ("train --algo=tests.toys:Walk --env=CartPole-v1 --workdir=run", "give --steps"),
        (f"{TRAIN} --coordinator=localhost:1", "Give all of"),
        (f"{TRAIN} --coordinator=localhost --num_processes=2 --process_id=0", "HOST:PORT"),
        (f"{TRAIN} --coordinator=localhost:1 --num_processes=2 --process_id=2", "at most 1"),
        ("play", "Name one run directory"),
        ("export .", "has no config.json"),
        ("report . --bounds=3,3", "two different scores"),
        ("list CartPole-v1", "has no options"),
        ("bench mean_field --env=CheetahRun", "Choices: LinearQuadratic"),
    ],
)
def test_mistakes_get_one_message_before_compiling(line, message, capsys, monkeypatch):
    monkeypatch.setattr(program.Program, "__init__", lambda *_: pytest.fail("It compiled."))
    assert jaxrl_command(line) != 0
    errors = capsys.readouterr().err
    assert message in errors and errors.count("\n") == 1
    assert not os.listdir()


def test_train_eval_and_report(capsys):
    flags = "--steps=1e2 --seed=5 --num_seeds=2 --sweep=learning_rate=3e-4,1e-3 --set=gamma=0.5"
    assert jaxrl_command(f"{TRAIN} {TINY} {flags}") == 0
    assert "ppo learning_rate=0.0003  2      128" in capsys.readouterr().out
    result = jaxrl.load_result("run")
    assert [(run.seed, run.steps) for run in result.runs] == [(5, 128)] * 2 + [(6, 128)] * 2
    assert result.config["algorithm"]["gamma"] == 0.5

    before = snapshot(result.workdir)
    assert jaxrl_command("eval run --episodes=7 --seed=3 --json --compilation_cache=none") == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    expected = jaxrl.evaluate(result.policy(2), envs.make("Pendulum-v1"), episodes=7, seed=3)
    assert lines[2]["returns"] == expected.returns.tolist()
    assert lines[2]["eval/smoothness"] == expected.smoothness.mean()
    assert jaxrl_command("eval run --episodes=7 --seed=3 --compilation_cache=none") == 0
    assert (
        f"learning_rate=0.0003: eval/return {expected.returns.mean():.1f}"
        in capsys.readouterr().out
    )

    assert jaxrl_command("report run --out=page.html") == 0
    assert "ppo learning_rate=0.001" in Path("page.html").read_text(encoding="utf-8")
    assert snapshot(result.workdir) == before


@pytest.mark.slow
def test_train_eval_and_report_on_a_game_with_options(capsys):
    flags = "--set=num_states=9 --set=env.horizon=4 --set=hidden_sizes=4 --num_seeds=2"
    assert jaxrl_command(f"{GAME} {flags} --steps=20") == 0
    result, game = jaxrl.load_result("run"), envs.make("LinearQuadratic", num_states=9, horizon=4)
    scores = [run.final["eval/exploitability"] for run in result.runs]
    worst, best = map(float, capsys.readouterr().out.splitlines()[2].split()[-2:])
    assert (worst, best) == pytest.approx((max(scores), min(scores)), rel=0.01) and worst > best
    assert [run.steps for run in result.runs] == [3 * 2 * 4] * 2

    exact = jaxrl.mean_field.evaluate(result.policy(1), game)
    population = result.snapshot("eval/population", run=1)
    np.testing.assert_allclose(population, exact.aggregates.distribution, atol=1e-6)
    assert jaxrl_command("eval run --json --compilation_cache=none") == 0
    line = json.loads(capsys.readouterr().out.splitlines()[1])
    assert line["eval/exploitability"] == exact.exploitability == pytest.approx(scores[1], 1e-5)

    for caption in ("spg, seed 0", "spg, seed 1", "spg has no readable population"):
        assert jaxrl_command("report run --out=page.html") == 0
        page = Path("page.html").read_text(encoding="utf-8")
        assert caption in page and "eval/exploitability against iterations" in page
        for path in sorted(Path("run/snapshots").iterdir())[:1]:
            path.unlink()
    assert jaxrl_command(f"{GAME} {flags} --steps=40 --set=gamma=0.5") == 2
    assert "env.options.gamma: 0.99 -> 0.5" in capsys.readouterr().err


@pytest.mark.slow
def test_eval_plays_on_the_solver_that_the_run_trained_on(capsys, caplog):
    flags = "--env=Hopper-v5 --physics=c --solver=cg --solver_iterations=2 --steps=1"
    assert jaxrl_command(f"{TRAIN} {TINY} {flags}") == 0
    capsys.readouterr()
    assert jaxrl_command("eval run --episodes=2 --json --compilation_cache=none") == 0
    changed, own = (
        jaxrl.evaluate(jaxrl.load_result("run").policy(), env, episodes=2).returns.tolist()
        for env in (
            envs.make("Hopper-v5", physics="c", solver="cg", solver_iterations=2),
            envs.make("Hopper-v5", physics="c"),
        )
    )
    assert json.loads(capsys.readouterr().out)["returns"] == changed != own
    assert "not what the run trained on" not in caplog.text


@pytest.mark.slow
def test_a_diverged_sweep_exits_with_an_error_and_a_second_process_reuses_the_compilation():
    def train(workdir):
        flags = (
            f"--compilation_cache=cache --workdir={workdir} --set=learning_rate=1e30 --steps=999"
        )
        process = start_python(
            *f"-m jaxrl {TRAIN} {TINY} {flags}".split(), env={"JAX_LOG_COMPILES": "1"}
        )
        errors = process.communicate()[1]
        assert process.returncode == 1 and "Every run diverged" in errors
        assert "Traceback" not in errors
        return errors

    assert "compilation cache hit for 'jit__advance'" not in train("a")
    assert "compilation cache hit for 'jit__advance'" in train("b")
    assert read_json(Path("b/summary.json"))["runs"][0]["status"] == "diverged"


@pytest.mark.slow
def test_train_on_a_table_with_options_and_eval_at_another_alpha(capsys):
    small = "--set=grid_size=201 --set=eval_episodes=2 --set=eval_diagnostics=false"
    assert jaxrl_command(f"{TABLE} {small} --set=rows=2 --set=gamma=0.5 --iterations=2") == 0
    assert "Final eval/cvar" in capsys.readouterr().out
    assert jaxrl_command("eval run --alpha=0.25 --episodes=8 --json --compilation_cache=none") == 0
    line = json.loads(capsys.readouterr().out)
    policy = jaxrl.load_policy("run/policies/run_0.npz", alpha=0.25)
    played = jaxrl.evaluate(policy, envs.make("CraterWalk", rows=2, gamma=0.5), episodes=8)
    assert line["discounted_returns"] == played.discounted_returns.tolist()
    assert line["eval/cvar"] == pytest.approx(np.sort(played.discounted_returns)[:2].mean())


def test_list_and_help_show_what_is_registered(capsys):
    for line, words in [
        ("list", ["ppo", "td3_pave", "Reproductions", "warp", *envs.names("all")]),
        ("list CraterWalk", ["crater_cost"]),
        ("list BeachBar", ["closure_probability"]),
        ("list rspg LinearQuadratic", ["12,000 steps (200 iterations)"]),
        ("list ppo", ["actor.hidden_sizes", "Discount factor."]),
        ("list simsr_pamd FingerSpin --preset=accelerator", ["env.action_repeat", "150,000 steps"]),
        ("list ppo CheetahRun --preset=cpu", ["4,000,000 steps"]),
        ("--help", cli.COMMANDS),
        *((f"{name} --help", [f"usage: jaxrl {name}", "  --"]) for name in cli.COMMANDS),
    ]:
        assert jaxrl_command(line) == 0
        printed = capsys.readouterr().out
        assert all(word in printed for word in words)


@pytest.mark.parametrize("hardware", ["cpu", "accelerator"])
def test_every_task_has_a_preset_with_room_for_many_updates(hardware):
    for task in envs.names():
        found = preset("ppo", task, hardware=hardware)
        assert found.steps // found.algorithm.steps_per_iteration >= 20
        assert found.algorithm.decay_steps == found.steps


@pytest.mark.parametrize("hardware", ["cpu", "accelerator"])
@pytest.mark.parametrize(
    "name",
    [
        x
        for x, one in ALGORITHMS.items()
        if x not in ("ppo", "ppo_gru", "ppo_delta", "dqn", "cvar_dqn")
        and one.family == "control"
        and one.paper != "pamd"
    ],
)
def test_every_continuous_task_has_a_preset_that_outlasts_its_warm_up_and_stages(name, hardware):
    for task in set(envs.names()) - {"CartPole-v1", "CueRecall"}:
        found = preset(name, task, hardware=hardware)
        algorithm, iterations = found.algorithm, found.steps // found.algorithm.steps_per_iteration
        assert algorithm.label == name and iterations >= 20
        assert 3 * getattr(algorithm, "warmup_steps", 0) <= found.steps
        if isinstance(algorithm, jaxrl.GoRL):
            idle = algorithm.refit_iterations + algorithm.learner.warmup_iterations
            assert iterations - algorithm.first_iterations[-1] >= 1.5 * idle
    with pytest.raises(jaxrl.ConfigError, match="needs continuous actions"):
        preset(name, "CartPole-v1", hardware=hardware)


@pytest.mark.parametrize("hardware", ["cpu", "accelerator"])
def test_every_game_has_presets_whose_rate_falls_over_their_budget(hardware):
    names = [x for x, one in ALGORITHMS.items() if one.family == "mean_field"]
    for name, task in itertools.product(names, envs.names("mean_field")):
        found = preset(name, task, hardware=hardware)
        assert getattr(found.algorithm, "decay_iterations", found.iterations) == found.iterations
        assert getattr(found.algorithm, "steps_per_agent", 999) >= envs.make(task).horizon
        assert found.algorithm.label == name


def test_imports_go_one_way_and_leave_the_users_flags_alone():
    script = """
import sys
from absl import flags
import jaxrl
heavy = {"mujoco", "matplotlib", "orbax", "tensorboardX", "jaxrl.envs", "jaxrl.experiments"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
jaxrl.envs.make("CheetahRun", physics="c"), jaxrl.envs.make("Ant-v5", physics="c")
heavy = {"mujoco.mjx", "mujoco_playground", "gymnasium", "brax", "warp", "jaxrl.experiments"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
import jaxrl.experiments.cli.train_command
flags.DEFINE_string("workdir", "mine", "")
print(flags.FLAGS["workdir"].default)
"""
    assert run_python("-c", script, cwd=ROOT) == "mine\n"


@pytest.mark.parametrize("hardware", ["cpu", "accelerator"])
def test_every_mujoco_task_has_pixel_presets_with_a_camera(hardware):
    names = [x for x, one in ALGORITHMS.items() if one.paper == "pamd"]
    for name, task in itertools.product(names, mujoco_names()):
        found = preset(name, task, hardware=hardware)
        assert found.algorithm.label == name and 20 * found.algorithm.warmup_steps <= found.steps
        assert found.pixels.size == (32 if hardware == "cpu" else 84)
    plug_ins = (
        preset("dbc", x, hardware=hardware).algorithm.representation for x in ("Ant-v5", "FishSwim")
    )
    assert [x.reward_scale for x in plug_ins] == [0.1, 0.25 if hardware == "cpu" else 1]
    assert preset("sac", "CheetahRun", hardware=hardware).pixels is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dbc_pamd", "simsr_pamd"])
def test_a_sweep_from_pixels_trains_resumes_exports_and_is_scored_again(name, capsys, caplog):
    line = f"{FRAMES} --algo={name} --preset=cpu --sweep=distance.anisotropy_weight=0,1"
    for setting in ("size=8", "background_discs=1", "warmup_steps=16", "replay_size=100"):
        line += f" --set={setting}"
    assert jaxrl_command(f"{line} --steps=64") == jaxrl_command(f"{line} --steps=128") == 0
    assert "Continuing from 128 steps" in capsys.readouterr().err
    result = jaxrl.load_result("run")
    assert result.config["env"]["pixels"]["background_discs"] == 1
    frames = np.random.default_rng(0).integers(0, 256, (5, 3, 8, 8, 1), np.uint8)
    first, second = (jaxrl.load_policy(f"run/policies/run_{run}.npz") for run in range(2))
    assert first(frames).shape == (5, 1) and (first.encode(frames) != second.encode(frames)).any()
    assert jaxrl_command("eval run --episodes=2 --compilation_cache=none") == 0
    assert "not what the run trained on" not in caplog.text
    assert jaxrl_command(f"{line} --set=action_repeat=2") != 0
    assert "action_repeat" in capsys.readouterr().err
