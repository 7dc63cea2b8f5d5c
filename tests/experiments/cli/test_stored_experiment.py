"""`jaxrl train --workdir=DIR`, alone and with the flags that may stand beside it."""

import json
import math
import shlex
from pathlib import Path

import optax
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.experiments import cli
from jaxrl.experiments.cli import train_command
from jaxrl.storage.directory import RunDirectory
from tests.experiments.cli.test_credentials import Judged, Remote
from tests.helpers import read_json, snapshot
from tests.promises.test_workdir_alone import planned
from tests.runner.test_schedules import Decaying
from tests.runner.test_warm_start import Adder
from tests.toys import Clock, Walk

WALK, CLOCK = "--algo=tests.toys:Walk", "--env=tests.toys:Clock"
PENDULUM = envs.make("Pendulum-v1")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Gives the message of a refusal, and None for a command that works."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train_command, "_print_scores", lambda result: None)

    def run(flags=""):
        status = cli.run(["train", "--workdir=run", "--noprogress", *shlex.split(flags)])
        return capsys.readouterr().err if status else None

    return run


def train(algorithm=Walk(learning_rate=2), problem=PENDULUM, **options):  # noqa: B008
    options = {"workdir": "run", "runs_at_once": 1, "progress": False} | options
    return jaxrl.train(algorithm, problem, **options)


def runs():
    return [(run.seed, run.overrides) for run in jaxrl.load_result("run").runs]


def rewrite(change):
    config = (directory := RunDirectory(Path("run"))).stored_config()
    change(config)
    directory.write_config(config)


def test_a_python_sweep_goes_on_with_its_seeds_options_and_period(command):
    options = {"seeds": [9, 4], "sweep": {"break_at": [50, 60]}, "eval_every": 20}
    train(problem=Clock(episode_length=7, poison=-math.inf), steps=40, **options)
    before = snapshot(Path("run"))
    assert command().endswith("Add --algo=FILE.py:name --env=FILE.py:name\n")
    assert command(f"{WALK} {CLOCK}") is None and snapshot(Path("run")) == before
    further = "--set=learning_rate=2 --steps=80 --num_seeds=3 --sweep=break_at=70,50"
    assert command(f"{WALK} {CLOCK} {further}") is None
    options |= {"seeds": [9, 4, 10], "sweep": {"break_at": [50, 60, 70]}}
    fresh = train(
        problem=Clock(episode_length=7, poison=-math.inf), steps=80, workdir=None, **options
    )
    found = jaxrl.load_result("run")

    def curves(result):
        return {(x.seed, str(x.overrides)): list(result.curve(run=x.run)[1]) for x in result.runs}

    assert curves(found) == curves(fresh) and len(found.runs) == 9
    assert [seed for seed, _ in runs()] == [9, 9, 4, 4, 9, 4, 10, 10, 10]


@pytest.mark.parametrize("is_older", [False, True])
def test_schedules_behave_as_under_the_whole_command(is_older, command):
    def shares():
        result = jaxrl.load_result("run")
        return [list(result.curve("share", run.run)[1]) for run in result.runs]

    train(Decaying(), iterations=2, eval_every=1, sweep={"num_envs": [10, 20]})
    if is_older:
        rewrite(lambda config: config["schedule"].pop("plans"))
    own = "--algo=tests.runner.test_schedules:Decaying"
    assert "schedule was made for 2 iterations" in command(f"{own} --iterations=1")
    assert command(f"{own} --iterations=3") is None
    assert shares() == [[1, 0.5, 0]] * 2
    assert command(f"{own} --iterations=4 --overwrite") is None
    assert shares() == [[1, 0.75, 0.5, 0.25]] * 2


def test_credentials_must_be_given_again_and_are_not_stored(command):
    train(Judged(api_key="sk-one"), Remote(api_key="sk-two"), iterations=1)
    own = "--algo=tests.experiments.cli.test_credentials:Judged"
    own += " --env=tests.experiments.cli.test_credentials:Remote"
    assert command(own).endswith("Add --set=api_key=SECRET --set=env.api_key=SECRET\n")
    assert command(f"{own} --set=api_key=sk-3 --set=env.api_key=1234567 --num_seeds=2") is None
    assert not any(b"sk-3" in x or b'"1234567' in x for x in snapshot(Path("run")).values())
    assert command(f"{own} --iterations=2") is None  # A whole command, whose code has the keys.


def test_a_whole_command_of_own_code_binds_only_once_it_has_saved(command, caplog):
    whole = f"{WALK} {CLOCK} --iterations=1"
    config = planned(f"train --workdir=run {whole} --set=size=9 --sweep=break_at=1,2".split())
    RunDirectory(Path("run")).write_config(config | {"batches": [{"runs": [0, 1], "width": 2}]})
    assert command(f"{whole} --set=learning_rate=2") is None and runs() == [(0, {})]
    assert jaxrl.load_result("run").config["algorithm"]["size"] == 3
    assert command(f"{whole} --set=learning_rate=2") is None and not caplog.text
    assert "not those of the run: learning_rate: 2.0 -> 1.0" in command(whole)


def test_a_function_from_python_is_named_by_its_address(command):
    train(Decaying(optimizer=optax.sgd), iterations=1)
    own = "--algo=tests.runner.test_schedules:Decaying --iterations=2"
    assert command(own).endswith("Add --set=optimizer=FILE.py:name\n")
    assert "algorithm.optimizer" in command(f"{own} --set=optimizer=optax:lion")
    assert command(f"{own} --set=optimizer=optax:sgd") is None


PLANTED = "planted.py:f"


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        (lambda x: x["algorithm"].update(optimizer=PLANTED), f"--set=optimizer={PLANTED}"),
        (lambda x: x["algorithm"].update(actor_keys=[PLANTED]), f"--set=actor_keys={PLANTED}"),
        (lambda x: x["algorithm"]["actor"].update(type="Walk"), "--algo=FILE.py:name"),
        (lambda x: x.update(sweep={"optimizer": ["sgd", PLANTED]}), f"=optimizer=sgd,{PLANTED}"),
        (lambda x: x.update(sweep=[{"env.environment": PLANTED}]), "--sweep_file=FILE.json"),
        (lambda x: x["env"].update(name=PLANTED), "Unknown task"),
        (
            lambda x: x["env"].update(name="Data", options={"reward_function": f"a {PLANTED}"}),
            f"'--reward=a {PLANTED}'",
        ),
    ],
)
def test_a_directory_never_chooses_code(change, flag, command):
    Path("planted.py").write_text("open('ran', 'w').close()\nf = None")
    config = planned(["train", "--algo=ppo", "--env=Pendulum-v1", "--workdir=run"])
    change(config)
    RunDirectory(Path("run")).write_config(config | {"batches": []})
    assert flag in command() and not Path("ran").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{WALK} --set=learning_rate=3", "algorithm.learning_rate: 2.0 -> 3.0"),
        (f"{WALK} --set=break_at=3", "This run sweeps break_at"),
        (f"{WALK} --env=CartPole-v1 --steps=10", '"Pendulum-v1" -> "CartPole-v1"'),
        (f"{WALK} --num_seeds=1", "seeds can only be added"),
        ("--algo=ppo", "The run is of walk"),
        ("--algo=tests.runner.test_schedules:Decaying", "The run is of Walk"),
        ("--preset=cpu", "--preset needs --algo and --env"),
        ("--workdir=nowhere", "--algo is required, since nowhere holds no run"),
    ],
)
def test_flags_that_do_not_continue_the_run_are_refused(flags, message, command):
    train(steps=10, seeds=[0, 1], sweep={"break_at": [50]})
    before = snapshot(Path())
    assert message in command(flags) and snapshot(Path()) == before


def test_a_lone_run_grows_into_a_sweep_and_starts_again_with_a_change(command):
    train(problem=Clock(), steps=10, keep_best=True)
    assert command(f"{WALK} {CLOCK} --sweep=learning_rate=5 --sweep=env.poison_at=9") is None
    expected = [{"env.poison_at": x, "learning_rate": y} for x in (-1, 9) for y in (2, 5)]
    assert runs() == [(0, x) for x in expected]
    train(steps=10, keep_best=True, overwrite=True)
    assert command(f"{WALK} --seed=7 --set=learning_rate=3 --overwrite") is None
    config = read_json(Path("run/config.json"))
    assert (config["seeds"], config["algorithm"]["learning_rate"]) == ([7], 3)
    assert config["keep_best"]


def test_seeds_and_swept_values_beside_overwrite_replace_the_old_ones(command):
    train(steps=10, seeds=[0, 1], sweep={"break_at": [50, 60], "learning_rate": [1, 2]})
    flags = "--seed=7 --sweep=learning_rate=5 --sweep=broken_for=3 --set=break_at=70"
    assert command(f"{WALK} --overwrite {flags}") is None
    assert runs() == [(seed, {"broken_for": 3, "learning_rate": 5}) for seed in (7, 8)]
    assert read_json(Path("run/config.json"))["algorithm"]["break_at"] == 70


def test_a_fine_tuned_run_that_starts_again_fits_a_default_warmup_to_its_budget(command):
    policy = train(Adder(), iterations=1, workdir=None).policy()
    train(Adder(), iterations=30, eval_every=30, init_from=policy)

    def updates_after(flags):
        assert command(f"--algo=tests.runner.test_warm_start:Adder {flags}") is None
        return jaxrl.load_result("run").runs[0].final["eval/actor"] - policy.params.item()

    assert updates_after("--iterations=40") == 37
    assert updates_after("--overwrite --iterations=3") == 3
    assert updates_after("--overwrite --critic_warmup_steps=2") == 1
    assert updates_after("--overwrite --iterations=40") == 38


def test_a_file_lists_configurations_and_adds_to_them(command):
    listed = [{"actor": {"hidden_sizes": [8]}, "mass": 2}, {}, {"gamma": 0.5, "env": {"mass": 3}}]
    Path("a.json").write_text(json.dumps(listed), encoding="utf-16")
    line = "train --algo=ppo --env=HopperStand --physics=c --workdir=run --set=gamma=0.9"
    config = planned(f"{line} --sweep_file=a.json --sweep=num_epochs=1,2".split())
    named = [{"actor.hidden_sizes": [8], "env.mass": 2}, {}, {"gamma": 0.5, "env.mass": 3}]
    assert config["sweep"] == [x | {"num_epochs": n} for x in named for n in (1, 2)]
    assert config["algorithm"]["gamma"] == 0.9 and config["algorithm"]["actor"]["hidden_sizes"] != [
        8
    ]
    RunDirectory(Path("run")).write_config(config | {"batches": []})
    Path("b.json").write_text('[{"num_epochs": 1}, {"friction": 2}]')
    grown = planned(["train", "--workdir=run", "--sweep_file=b.json"])
    assert grown["sweep"] == [*config["sweep"], {"env.friction": 2}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('[{"gamma": 0.9},]', "line 1 column"),
        ('{"gamma": [0.9]}', "must hold a list of configurations"),
        ("[]", "must hold a list of configurations"),
        ('[{"gamma": 0.9, "gamma": 1}]', "gives gamma twice"),
        ('[{"actor.activation": "relu", "actor": {"activation": "tanh"}}]', "twice"),
        ('[{}, {"gama": 0.9}]', "Did you mean gamma"),
        ('[{"gamma": "0,9"}]', "gamma='0,9' must be a finite number"),
        ('[{"num_epochs": 2}]', "both --sweep and --sweep_file"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_refused(text, message, command):
    if text is not None:
        Path("a.json").write_text(text)
    flags = "--algo=ppo --env=Pendulum-v1 --sweep=num_epochs=1 --sweep_file=a.json"
    assert message in command(flags) and not Path("run").exists()
