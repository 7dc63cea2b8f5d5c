"""`init_from`: what is taken, how seeds pair, and how such a run continues."""

import shutil
from typing import ClassVar
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import InitFrom, extend
from jaxrl.runner.plan import warm_start
from tests.helpers import read_json, snapshot
from tests.toys import Clock

ENV = Clock()


class Lookup(jaxrl.Policy):
    starts_afresh: ClassVar = ("noise",)

    params: jax.Array
    noise: jax.Array

    def act(self, key, carry, observation, reward):
        return extend.Decision(action=self.params[0])

    def batch_shape(self, observation):
        return observation.shape[:-1]


class Adder(extend.Algorithm):
    """Each step adds the rate to every array, and an evaluation shows them all."""

    name = "adder"
    steps_per_iteration = 1
    starts_afresh: ClassVar = ("buffer", "noise")

    learning_rate: float = extend.option(1.0, "What is added.", minimum=0)
    noise: float = extend.option(0.5, "The policy holds it.", minimum=0)
    size: int = extend.option(1, "Of the actor.", minimum=1)
    critic_size: int = extend.option(1, "Of the critic.", minimum=1)
    compiled: bool = True

    def check(self, problem):
        pass

    def is_compiled(self, problem):
        return self.compiled

    def init(self, key, problem):
        params = {"w": jax.random.randint(key, (1, self.size), 0, 1000).astype(float)}
        return {
            "actor": params,
            "target": params,
            "critic": jnp.zeros((1, self.critic_size)),
            "noise": self.noise,
            "adam": optax.scale_by_adam().init(jnp.zeros(1)),
            "buffer": jnp.zeros(1),
            "count": 0,
        }

    def step(self, key, problem, state, iteration):
        moved = jax.tree.map(lambda x: (x + self.learning_rate).astype(x.dtype), state)
        return moved | {"noise": state["noise"]}, {"loss": moved["critic"].sum()}

    def evaluate(self, key, problem, state):
        shown = state | {"return": state["actor"], "adam": state["adam"].mu}
        return {f"eval/{name}": jax.tree.leaves(x)[0].mean() for name, x in shown.items()}

    def policy(self, state):
        return Lookup(params=state["actor"]["w"], noise=state["noise"])


def train(algorithm=None, **options):
    options = {"iterations": 2, "eval_every": 1, "runs_at_once": 2, "progress": False} | options
    return jaxrl.train(algorithm or Adder(), ENV, **options)


def curve(result, name, run=0):
    return result.curve(f"eval/{name}", run)[1].tolist()


def ends(result, name="actor"):
    return [run.final[f"eval/{name}"] for run in result.runs]


def starts(result, name="actor"):
    return [curve(result, name, run.run)[0] for run in result.runs]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(seeds=[0, 1, 2, 3], iterations=3, workdir=tmp_path_factory.mktemp("source"))


@pytest.fixture
def source(trained, tmp_path):
    return shutil.copytree(trained.workdir, tmp_path / "source")


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("on_disk", [True, False])
def test_a_run_gives_what_it_learned_and_nothing_else(compiled, on_disk, tmp_path):
    algorithm = Adder(compiled=compiled)
    old = train(algorithm, seeds=[0, 1], iterations=3, workdir=tmp_path if on_disk else None)
    new = train(algorithm.replace(noise=0.25), seeds=[1, 0], init_from=old)
    assert starts(new) == starts(new, "target") == ends(old)[::-1] != ends(old)
    assert curve(new, "critic") == [3, 4, 5]
    assert [starts(new, x)[0] for x in ("adam", "buffer", "count", "noise")] == [0, 0, 0, 0.25]
    assert not new.warnings and new.config["init_from"]["seeds"]["1"]["run"] == 1


@pytest.mark.parametrize("compiled", [True, False])
def test_a_policy_is_held_with_its_target_while_a_new_critic_learns(compiled, trained):
    algorithm = Adder(compiled=compiled, noise=0.25)
    new = train(algorithm, seeds=[7, 8], iterations=20, init_from=trained.policy(2))
    first = ends(trained)[2]
    for name in ("actor", "target"):
        assert curve(new, name, 1)[:5] == [first, first, first, first + 1, first + 2]
    assert curve(new, "critic")[:3] == [0, 1, 2] and starts(new, "noise") == [0.25, 0.25]
    assert new.config["init_from"]["shared"] and "leave out the variance" in new.warnings[0]


def test_the_source_is_only_read_and_the_record_says_what_was_taken(source, tmp_path, trained):
    before = snapshot(source)
    new = train(seeds=[3, 1], init_from=source / "policies", workdir=tmp_path / "new")
    assert snapshot(source) == before and starts(new) == ends(trained)[3:0:-2]
    record = read_json(new.workdir / "config.json")["init_from"]
    assert (record["source"], record["kind"]) == (str(source / "policies"), "policy")
    assert [(x["run"], x["steps"]) for x in record["seeds"].values()] == [(3, 3), (1, 3)]
    assert len({x["sha256"] for x in record["seeds"].values()}) == 2


def test_it_continues_and_grows_without_its_source(source, tmp_path, trained):
    options = {"seeds": [0, 1], "workdir": tmp_path / "new", "iterations": 4}
    request = InitFrom(source, critic_warmup_steps=3)
    config = train(**options | {"iterations": 2}, sweep={"noise": [1]}, init_from=request).config
    shutil.rmtree(source)
    train(**options, sweep={"noise": [1]}, init_from=source)
    new = train(**options, sweep={"noise": [1, 2]}, init_from=warm_start.recorded(config))
    for run in new.runs:
        first = ends(trained)[run.seed]
        assert curve(new, "actor", run.run) == [first] * 4 + [first + 1]
    with pytest.raises(jaxrl.StorageError, match="More seeds need the weights"):
        train(**options | {"seeds": [0, 1, 2]}, sweep={"noise": [1, 2]}, init_from=source)


def test_more_seeds_need_the_same_source_which_may_have_moved(source, tmp_path, trained):
    workdir = tmp_path / "new"
    train(seeds=[0, 1], workdir=workdir, init_from=source)
    moved = shutil.copytree(source, tmp_path / "moved")
    train(seeds=[0, 1, 2, 3], iterations=4, workdir=source)
    assert starts(train(seeds=[0, 1], workdir=workdir, init_from=source)) == ends(trained)[:2]
    with pytest.raises(jaxrl.ConfigError, match="began from other weights"):
        train(seeds=[0, 1, 2, 3], workdir=workdir, init_from=source)
    assert starts(train(seeds=[0, 1, 2, 3], workdir=workdir, init_from=moved)) == ends(trained)


def test_a_directory_keeps_its_origin(source, tmp_path, trained):
    options = {"seeds": [0, 1], "workdir": tmp_path / "new"}
    train(**options, init_from=source)
    before = snapshot(tmp_path / "new")
    for init_from, message in [
        (None, "began from .*source. To continue it, repeat its init_from"),
        (trained.policy(0), "began from other weights"),
        (InitFrom(source, critic_warmup_steps=1), "critic_warmup_steps=0"),
    ]:
        with pytest.raises(jaxrl.ConfigError, match=message):
            train(**options, init_from=init_from)
    assert snapshot(tmp_path / "new") == before
    with pytest.raises(jaxrl.ConfigError, match="began from scratch"):
        train(seeds=[0, 1, 2, 3], workdir=source, init_from=trained)


@pytest.mark.parametrize("name", ["", "policies/run_0.npz"])
def test_the_workdir_is_never_in_the_source(source, name):
    with pytest.raises(jaxrl.ConfigError, match="must lie outside"):
        train(init_from=source / name, workdir=source / "inner")
    assert not (source / "inner").exists()


def test_what_is_ambiguous_is_refused_with_a_way_to_choose(trained):
    swept = train(seeds=[0, 1], iterations=7, sweep={"learning_rate": [1, 3e38]})
    for request, seeds, message in [
        (swept, [0], r"learning_rate=1.0: runs 0,2\n(.|\n)*--init_runs=0,2"),
        (InitFrom(swept, runs=[1, 3]), [0], r"Run 1 \(seed 0\) of the result diverged"),
        (InitFrom(swept, runs=[4]), [0], "has no run 4"),
        (trained, [3, 4], "has no seed 4, only 0,1,2,3.*--init_runs=0"),
        (InitFrom(trained.policy(), runs=[0]), [0], "chooses among several"),
        (3, [0], "must be a run directory"),
    ]:
        with pytest.raises(jaxrl.ConfigError, match=message):
            train(seeds=seeds, init_from=request)
    assert (
        starts(train(seeds=[5, 6], init_from=InitFrom(swept, runs=[2])))
        == [swept.runs[2].final["eval/actor"]] * 2
    )


def test_other_shapes_and_lost_weights_are_refused(source, trained):
    with pytest.raises(
        jaxrl.ConfigError, match=r"params: float32\[1, 1\] there, and float32\[1, 2"
    ):
        train(Adder(size=2), init_from=source)
    with pytest.raises(jaxrl.ConfigError, match=r"critic: .*\nIts policy alone fits"):
        train(Adder(critic_size=2), init_from=source)
    with pytest.raises(jaxrl.ConfigError, match="params is not finite"):
        train(init_from=trained.policy().replace(params=np.full((1, 1), np.nan, np.float32)))
    shutil.rmtree(source / "checkpoints")
    with pytest.raises(jaxrl.StorageError, match=r"only the policy.*source/policies"):
        train(init_from=source)


class Doubler(Adder):
    """As in a game's table, no array of its policy is one of its state."""

    def policy(self, state):
        return Lookup(params=2 * state["actor"]["w"], noise=state["noise"])


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_stopped_run_hands_on_its_own_weights_and_not_those_in_its_place(on_disk, tmp_path):
    def stop(row):
        return jaxrl.STOP if (row["seed"], row["iteration"]) == (0, 1) else None

    options = {"seeds": [0, 1], "workdir": tmp_path if on_disk else None}
    old = train(Doubler(), iterations=3, callback=stop, **options)
    old = train(Doubler(), iterations=4, **options) if on_disk else old
    new = train(Doubler(), seeds=[0, 1], init_from=old)
    assert starts(new) == ends(old) and starts(new, "critic") == [1, 3 + on_disk]


def test_a_run_continues_after_its_source_has_gained_seeds_and_configurations(tmp_path):
    old = train(workdir=tmp_path / "old")
    options = {"seeds": [0, 1], "workdir": tmp_path / "new", "init_from": old.workdir}
    train(**options)
    train(seeds=[0, 1], sweep={"learning_rate": [1, 2]}, workdir=old.workdir)
    assert ends(train(**options, iterations=5)) == [ends(old)[0] + 5] * 2


def test_a_run_continues_after_the_untrained_best_of_its_source_was_beaten(tmp_path):
    class Late(Adder):
        def evaluate(self, key, problem, state):
            return super().evaluate(key, problem, state) | {"eval/return": state["count"] // 3}

    old = train(Late(), workdir=tmp_path / "old", keep_best=True)
    options = {"workdir": tmp_path / "new", "init_from": old.workdir / "best"}
    train(**options)
    assert train(Late(), iterations=3, workdir=old.workdir).runs[0].best_step == 3
    assert starts(train(**options, iterations=3)) == starts(old)


def test_a_language_model_is_told_of_its_own_flag(trained):
    with pytest.raises(jaxrl.ConfigError, match="--model="):
        jaxrl.train(jaxrl.SFT(), jaxrl.envs.make("Arithmetic"), iterations=1, init_from=trained)


def test_the_best_policies_are_not_the_last(tmp_path):
    class Falling(Adder):
        minimizes_score = True

    old = train(Falling(), seeds=[0, 1], workdir=tmp_path, keep_best=True)
    for source in (old.at_best(), tmp_path / "best", tmp_path / "best" / "policies"):
        assert starts(train(seeds=[0, 1], init_from=source)) == starts(old) != ends(old)


def test_a_run_that_saved_nothing_starts_from_its_copy(tmp_path, trained):
    with (
        mock.patch("jaxrl.runner.training.Loop", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        train(seeds=[0, 1], workdir=tmp_path, init_from=trained.policy(3))
    again = warm_start.recorded(read_json(tmp_path / "config.json"))
    assert starts(train(seeds=[0, 1], workdir=tmp_path, init_from=again)) == [ends(trained)[3]] * 2
