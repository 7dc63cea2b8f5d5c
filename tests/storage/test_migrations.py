"""Options and fields that are newer than a stored run. A class defined again is a later version."""

import json
import re
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import flags

import jaxrl
from jaxrl import envs, llm
from jaxrl.core.archive import earlier_values
from jaxrl.core.config import Config, describe, option
from jaxrl.core.record import EARLIER, find_type, static
from jaxrl.envs.registry import default_options
from jaxrl.experiments import cli
from jaxrl.experiments.cli import saved_runs
from jaxrl.llm.models import hub_config
from jaxrl.runner.plan import resuming
from jaxrl.storage import migrations
from tests.helpers import ROOT, read_json, snapshot
from tests.promises.stored import archives, unpack
from tests.toys import Constant, Nothing, Walk

pytestmark = pytest.mark.usefixtures("unoptimized_programs")
NOTHING = Nothing()


def version(name, base, **fields):
    """Each field is `(annotation, default)`."""
    members = {"__annotations__": {x: field[0] for x, field in fields.items()}}
    members |= {x: field[1] for x, field in fields.items()}
    return type(name, (base,), members | {"__module__": __name__})


class Striding(Walk):
    """Moves `stride` times as far, in the versions where it or its gait has that option."""

    name: ClassVar[str] = "striding"

    def step(self, key, problem, state, iteration):
        stride = getattr(getattr(self, "gait", self), "stride", None) or 1
        after, metrics = super().step(key, problem, state, iteration)
        moved = state["position"] + stride * (after["position"] - state["position"])
        return after | {"position": moved}, metrics


def train(algorithm, workdir, iterations, **options):
    budget = {"iterations": iterations, "eval_every": 2}
    return jaxrl.train(algorithm, NOTHING, workdir=workdir, progress=False, **budget, **options)


def position(result, run=0):
    return np.asarray(result.policy(run).action)


def assert_refused(advice, algorithm, workdir, **options):
    before = snapshot(workdir)
    with pytest.raises(jaxrl.ConfigError, match=re.escape(advice)):
        train(algorithm, workdir, 4, **options)
    assert snapshot(workdir) == before


@pytest.fixture(scope="module")
def unbroken():
    return position(train(Striding(), None, 4))


def test_a_new_option_is_taken_to_have_had_its_default(tmp_path, unbroken):
    train(version("Walker", Striding)(), tmp_path, 2)
    later = version("Walker", Striding, stride=(int | None, option(1, "")))
    assert_refused("algorithm.stride: 1 -> 3 (the run is older", later(stride=3), tmp_path)
    assert_refused("algorithm.stride: 1 -> null", later(stride=None), tmp_path)
    np.testing.assert_allclose(position(train(later(), tmp_path, 4)), unbroken, atol=1e-5)
    assert read_json(tmp_path / "config.json")["algorithm"]["stride"] == 1


def test_a_new_default_that_behaves_differently_is_refused_with_the_remedy(tmp_path, unbroken):
    train(version("Walker", Striding)(), tmp_path, 2)
    later = version("Walker", Striding, stride=(int | None, option(None, "", earlier=1)))
    assert_refused("so set stride=1)", later(), tmp_path)
    np.testing.assert_allclose(position(train(later(stride=1), tmp_path, 4)), unbroken, atol=1e-5)
    # From now on the run has the option.
    assert_refused("algorithm.stride: 1 -> null\n", later(), tmp_path)


def test_a_run_that_has_the_option_keeps_its_own_value(tmp_path):
    later = version("Walker", Striding, stride=(int, option(3, "", earlier=1)))
    train(later(), tmp_path, 2)
    assert_refused("algorithm.stride: 3 -> 1\n", later(stride=1), tmp_path)
    assert train(later(), tmp_path, 4).runs[0].steps == 40


def test_an_option_that_has_gone_is_refused_even_if_it_was_none(tmp_path):
    train(version("Walker", Striding, stride=(int | None, None))(), tmp_path, 2)
    assert_refused("algorithm.stride: null -> absent", version("Walker", Striding)(), tmp_path)


def test_nested_and_swept_configs_gain_options(tmp_path):
    def walker(gait):
        return version("Walker", Striding, gait=(Config, gait))()

    gait = version("Gait", Config, size=(int, 1))
    sweep = {"gait": [gait(), gait(size=2)]}
    expected = train(walker(gait()), None, 4, sweep=sweep)
    train(walker(gait()), tmp_path, 2, sweep=sweep)
    gait = version(
        "Gait", Config, size=(int, 1), stride=(int, option(3, "", earlier=1)), x=(int, 7)
    )
    old = [gait(stride=1), gait(stride=1, size=2)]
    assert_refused("so set gait.stride=1)", walker(gait()), tmp_path, sweep={"gait": old})
    advice = "sweep.gait.1.stride: 1 -> 3 (the run is older than this option, so give that value"
    sweep = {"gait": [old[0], gait(size=2)]}
    assert_refused(f"{advice} of gait stride=1)", walker(old[0]), tmp_path, sweep=sweep)
    result = train(walker(old[0]), tmp_path, 4, sweep={"gait": old})
    np.testing.assert_allclose(position(result, 1), position(expected, 1), atol=1e-5)


def test_a_new_option_may_be_a_config_itself():
    gait = version("Gait", Config, sizes=(tuple[int, ...], (1, 2)))
    stored = describe(version("Walker", Striding)())
    version(
        "Walker",
        Striding,
        gait=(Config, gait()),
        aid=(Config | None, option(gait(), "", earlier=None)),
    )
    gained = {"gait": {"type": "Gait", "sizes": [1, 2]}, "aid": None}
    assert migrations.completed(stored) == stored | gained


def test_a_subclass_with_another_default_inherits_the_earlier_value():
    base = version("Base", Config, stride=(int, option(2, "", earlier=1)))
    assert earlier_values(version("Child", base, stride=(int, 5))) == {"stride": 1}
    own = version("Child", base, stride=(int, option(5, "", earlier=4)))
    assert earlier_values(own) == {"stride": 4}


def refusal(stored, now):
    """Why a run on the task `stored` does not continue on `now`, if it does not."""
    config = {"algorithm": {}, "sweep": {}}
    current = config | {"env": json.loads(json.dumps(now.describe()))}
    return (
        "".join(f"{x}\n" for x in resuming.changed_settings(config | {"env": stored}, current))
        or None
    )


def rendered(**options):
    return envs.make("CartpoleSwingup", physics="c", pixels=envs.Pixels(size=8, **options))


@pytest.mark.parametrize(
    ("make", "section", "name", "other", "advice"),
    [
        (lambda **x: envs.make("BeachBar", **x), "options", "action_cost", 2, "1.0"),
        (lambda **x: envs.make("CraterWalk", **x), "options", "slip", 0.5, "0.25"),
        (lambda **x: envs.make("FrozenLake-v1", **x), "options", "gamma", 0.5, "0.9"),
        (lambda **x: envs.make("Sorting", train_size=8, **x), "options", "levels", (3,), "[4]"),
        (rendered, "pixels", "grayscale", True, "false"),
    ],
)
def test_every_kind_of_task_gains_options(make, section, name, other, advice):
    stored = json.loads(json.dumps(make().describe()))
    del stored[section][name]
    assert refusal(stored, make()) is None
    assert f"so set env.{name}={advice})" in refusal(stored, make(**{name: other}))


def test_a_games_constant_may_become_an_option():
    def game(**fields):
        return version("Bar", envs.BeachBar, **fields)

    stored = json.loads(json.dumps(game(tide=(ClassVar[int], 2))().describe()))
    later = game(tide=(int, 5), depth=(ClassVar[int], 1))
    assert refusal(stored, later(tide=2)) is None
    assert "so set env.tide=2)" in refusal(stored, later())


def test_an_entry_of_a_task_that_is_no_option_is_never_assumed():
    stored = json.loads(json.dumps(envs.make("CartpoleSwingup", physics="c").describe()))
    heavier = envs.make("CartpoleSwingup", physics="c", mass=(1, 2))
    assert 'env.dynamics: null -> {"mass": [1.0, 2.0]}\n' in refusal(stored, heavier)


def test_the_command_line_takes_the_remedy_as_it_is_written(tmp_path, capsys):
    source = """
import jaxrl
from jaxrl.extend import option
from tests.toys import Walk

class Walker(Walk):
    {}

walker = Walker()
"""
    code = tmp_path / "walker.py"
    command = ["train", f"--algo={code}:walker", "--env=Pendulum-v1", f"--workdir={tmp_path}/run"]
    code.write_text(source.format("pass"))
    assert cli.run([*command, "--iterations=1"]) == 0
    code.write_text(source.format('legs: tuple[str, ...] = option((), "", earlier=("a", "b"))'))
    assert cli.run([*command, "--iterations=2"]) == 2
    remedy = re.search(r"so set (\S+)\)", capsys.readouterr().err)[1]
    assert cli.run([*command, "--iterations=2", f"--set={remedy}"]) == 0
    assert jaxrl.load_result(tmp_path / "run").config["algorithm"]["legs"] == ["a", "b"]


def test_a_policy_and_the_configs_in_it_gain_fields(tmp_path):
    gait = version("Gait", Config, size=(int, 1))
    first = version("Stepper", Constant, gait=(Config, static()))
    first(action=jnp.ones(2), gait=gait(size=4)).save(tmp_path / "old.npz")
    gait = version("Gait", Config, size=(int, 1), stride=(int, option(3, "", earlier=1)))
    later = version(
        "Stepper",
        Constant,
        gait=(Config, static()),
        squashes=(bool, static(earlier=False)),
        clips=(bool, static(default=True, earlier=False)),
        scale=(jax.Array, option(2.0, "", earlier=1.0)),
        offset=(jax.Array | None, None),
    )
    old = jaxrl.load_policy(tmp_path / "old.npz")
    assert type(old) is later
    assert (old.squashes, old.clips, old.scale, old.offset) == (False, False, 1.0, None)
    assert (old.gait, old.action.tolist()) == (gait(size=4, stride=1), [1, 1])
    later(action=jnp.ones(2), gait=gait(), squashes=True).save(tmp_path / "new.npz")
    new = jaxrl.load_policy(tmp_path / "new.npz")
    assert (new.squashes, new.clips, new.scale, new.gait.stride) == (True, True, 2.0, 3)


def test_a_new_field_with_no_value_for_old_files_is_named(tmp_path):
    version("Stepper", Constant)(action=jnp.ones(2)).save(tmp_path / "old.npz")
    version("Stepper", Constant, squashes=(bool, static()))
    with pytest.raises(jaxrl.StorageError, match="squashes"):
        jaxrl.load_policy(tmp_path / "old.npz")


def test_eval_and_play_rebuild_an_older_task_as_it_was(tmp_path, monkeypatch):
    unpack(archives()["format_1/omd"], tmp_path)
    result = jaxrl.load_result(tmp_path / "run")
    del result.config["env"]["options"]["horizon"]
    field = envs.RockPaperScissors.__dataclass_fields__["horizon"]
    monkeypatch.setattr(field, "metadata", {**field.metadata, EARLIER: 7})
    result.config.update(migrations.upgraded(result.config))
    saved_runs.define_flags(values := flags.FlagValues())
    values(["eval"])
    assert saved_runs.RunTasks(result, values).of(result.runs[0]).horizon == 7


def test_an_exported_model_gains_options(monkeypatch):
    config = hub_config.write_architecture(llm.Architecture(causal=False))
    del config["options"]["qk_norm"]
    field = llm.Architecture.__dataclass_fields__["qk_norm"]
    monkeypatch.setattr(field, "metadata", {**field.metadata, EARLIER: True})
    assert hub_config.read_architecture(config).qk_norm


def released(env, name="ppo", **entries):
    """The upgraded config of a run of version 0.1.0."""
    return migrations.upgraded({"algorithm": {"name": name}, "env": env, "sweep": {}, **entries})


def test_a_run_that_recorded_no_range_gets_its_built_in_tasks():
    stored = read_json(ROOT / "tests/promises/format_1/ppo/config.json")
    assert (config := migrations.upgraded(stored))["score_range"] == [-3255, 0]
    assert migrations.upgraded(config) == config
    assert migrations.upgraded(stored | {"score_range": None})["score_range"] is None
    camera = {"name": "CheetahRun", "episode_length": 334, "pixels": {"action_repeat": 3}}
    assert released(camera)["score_range"] == [0, 1000]
    assert released(camera | {"episode_length": 50})["score_range"] is None


@pytest.mark.parametrize(
    "name",
    [
        *("Arithmetic", "Countdown", "Sorting", "RunningSum", "Medley", "KeyDoor", "Sokoban"),
        *("Knapsack", "Wordsmith", "Guesses", "Sudoku", "People", "Routes", "Drafts", "Facts"),
        *("CartPole-v1", "CueRecall", "Pendulum-v1", "FourGoals", "Detour", "TwoHills"),
    ],
)
def test_a_stored_task_gets_the_range_that_it_states(name):
    sizes = {"train_size": 8, "held_out_size": 2}
    task = envs.make(name, **{x: sizes[x] for x in sizes if hasattr(default_options(name), x)})
    expected = None if name == "Knapsack" else list(task.score_range)
    assert released(task.describe())["score_range"] == expected


@pytest.mark.parametrize(
    ("env", "is_built_in"),
    [
        ({"name": "Hopper-v5"}, True),
        ({"name": "Mine"}, False),
        ({"name": "brax/ant", "options": {}}, True),
        ({"name": "BeachBar", "family": "mean_field", "type": "jaxrl.BeachBar"}, True),
        ({"name": "BeachBar", "family": "mean_field", "type": "BeachBar"}, False),
        ({"name": "CraterWalk", "family": "tabular", "options": {}}, True),
        ({"name": "CraterWalk", "family": "tabular"}, False),
        ({"name": "Sorting", "family": "text"}, False),
    ],
)
def test_whether_an_older_runs_task_was_built_in(env, is_built_in):
    assert released(env)["built_in_task"] is is_built_in


def test_a_fingerprint_of_the_users_code_tells_a_namesake_from_our_task():
    env, own = {"name": "Pendulum-v1", "episode_length": 200}, {"code": {"step": "1 2"}}
    assert released(env, behaviour={"tasks": [{}]})["built_in_task"]
    namesake = released(env, behaviour={"tasks": [own]})
    assert (namesake["built_in_task"], namesake["score_range"]) == (False, None)


@pytest.mark.parametrize("kind", ["DCO", "TMS", "LeakAttack", "CVaRQ", "CVaRDQN"])
def test_an_older_run_is_scored_as_a_new_one_of_its_method(kind):
    kind = find_type(f"jaxrl.{kind}")
    config = released({"name": "Mine"}, kind.name, score_metric=kind.score_metric)
    base = find_type(config["algorithm_base"])
    for hook in ("plan_eval", "score_saved"):
        assert getattr(base, hook).__func__ is getattr(kind, hook).__func__
    assert tuple(config["score_options"]) == kind.score_options


def test_only_a_model_that_is_older_than_fingerprints_had_legacy_physics():
    env, legacy = {"name": "Ant-v5", "model": "1"}, {"legacy_physics": True}
    assert migrations.physics_options({"env": env}) == legacy
    assert migrations.physics_options({"env": env | legacy, "behaviour": {}}) == legacy
    assert not migrations.physics_options({"env": env, "behaviour": {}})
    assert not migrations.physics_options({"env": {"name": "Pendulum-v1"}})


def test_a_run_that_is_older_than_the_option_quotes_takes_any_value(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,answer\n"a,1\nb",2\nc,3\n')
    current = envs.make("Data", path=str(tmp_path / "a.csv"), quotes=True).describe()
    current = json.loads(json.dumps(current))
    options = {name: x for name, x in current["options"].items() if name != "quotes"}
    assert migrations.completed_task(current | {"options": options}, current) == current
    newer = current | {"options": options | {"quotes": False}}
    assert migrations.completed_task(newer, current) == newer
