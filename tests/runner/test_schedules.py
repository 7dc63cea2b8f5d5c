"""A fresh run's schedules fit its own budget, and an extended one keeps them."""

import copy
import dataclasses

import jax
import pytest

import jaxrl
from jaxrl.core import schedules
from jaxrl.core.config import option, planned, plans_of
from jaxrl.experiments import cli, preset
from jaxrl.mean_field import MOMD, RSPG
from jaxrl.nn.optimizer_options import ScheduleOptions
from jaxrl.storage.directory import RunDirectory
from tests.helpers import read_json
from tests.toys import Nothing, Walk


class Decaying(Walk, ScheduleOptions):
    """It logs the share of its rate that is left. An iteration is 10 steps."""

    decay_steps: float = option(planned(1000, steps=1000), "")
    final_rate_fraction: float = 0.0

    def step(self, key, problem, state, iteration):
        return state, {"share": self.scheduled(iteration).learning_rate / self.learning_rate}


def shares(algorithm, **options):
    period = 1 if "iterations" in options else 10
    result = jaxrl.train(algorithm, NOTHING, eval_every=period, progress=False, **options)
    return [pytest.approx(list(result.curve("share", run.run)[1])) for run in result.runs]


NOTHING = Nothing()


def test_a_fresh_run_decays_over_its_own_budget():
    quarters = [[1, 0.75, 0.5, 0.25]]
    assert shares(Decaying(), steps=40) == quarters
    assert shares(Decaying(), iterations=4) == quarters
    assert shares(Decaying().replace(learning_rate=2), steps=40) == quarters
    assert shares(Decaying(), iterations=4, sweep={"num_envs": [10, 20]}) == 2 * quarters


def test_a_value_that_the_user_sets_stays():
    for algorithm in (Decaying(decay_steps=1000), Decaying().replace(decay_steps=1000)):
        assert shares(algorithm, steps=20) == [[1, 0.99]]
    assert shares(Decaying(), steps=20, sweep={"decay_steps": [50, 100]}) == [[1, 0.8], [1, 0.9]]


def test_an_extended_run_keeps_its_schedule_and_so_do_its_new_seeds(tmp_path):
    shares(Decaying(), steps=20, workdir=tmp_path)
    assert shares(Decaying(), iterations=3, workdir=tmp_path) == [[1, 0.5, 0]]
    assert shares(Decaying(), steps=40, seeds=[0, 1], workdir=tmp_path) == 2 * [[1, 0.5, 0, 0]]
    assert read_json(tmp_path / "config.json")["algorithm"]["decay_steps"] == 20


def test_an_extended_run_keeps_a_value_that_was_set(tmp_path):
    shares(Decaying(decay_steps=50), steps=20, workdir=tmp_path)
    assert shares(Decaying(), steps=30, workdir=tmp_path) == [[1, 0.8, 0.6]]
    with pytest.raises(jaxrl.ConfigError, match=r"decay_steps: 50\.0 -> 30\.0"):
        shares(Decaying(decay_steps=30), steps=30, workdir=tmp_path)


def test_a_budget_that_ends_within_the_recorded_schedule_is_refused(tmp_path):
    shares(Decaying(), steps=20, workdir=tmp_path)
    directory = RunDirectory(tmp_path)
    config = directory.stored_config()  # As if a run of 100 steps had been stopped there.
    config["schedule"]["steps"] = config["algorithm"]["decay_steps"] = 100
    directory.write_config(config)
    with pytest.raises(jaxrl.ConfigError, match=r"made for 100 steps.*set decay_steps=100"):
        shares(Decaying(), steps=30, workdir=tmp_path)
    assert shares(Decaying(decay_steps=100), steps=30, workdir=tmp_path) == [[1, 0.5, 0.8]]


@pytest.mark.parametrize(
    ("name", "task", "shares_of_the_budget"),
    [
        ("ppo", "Pendulum-v1", {"decay_steps": 1}),
        ("ppo_gru", "CueRecall", {"decay_steps": 1}),
        ("shac", "Pendulum-v1", {"decay_steps": 1}),
        ("rfo", "CheetahRun", {"decay_steps": 1}),
        ("cvar_dqn", "ThinIce", {"decay_steps": 1, "exploration_steps": 1 / 4}),
        ("gorl", "CheetahRun", {"stage_starts": (1 / 3, 2 / 3, 5 / 6), "refit_steps": 1 / 90}),
        ("gorl_sac", "CheetahRun", {"stage_starts": (1 / 2, 3 / 4)}),
        ("tms", "Medley", {"teacher_steps": 1 / 2}),
    ],
)
def test_a_presets_schedules_follow_the_budget(name, task, shares_of_the_budget):
    chosen = preset(name, task, hardware="cpu")
    assert schedules.fitted(chosen.algorithm, steps=chosen.steps, iterations=1) == chosen.algorithm
    fitted = schedules.fitted(chosen.algorithm, steps=(half := chosen.steps // 2), iterations=1)
    for option_name, share in shares_of_the_budget.items():
        expected = jax.tree.map(lambda x: x * half, share)
        assert getattr(fitted, option_name) == pytest.approx(expected, abs=1)
    assert not plans_of(fitted)


def test_a_games_learners_follow_the_iterations():
    for momd in (MOMD(), preset("momd", "BeachBar").algorithm):
        fitted = schedules.fitted(momd, steps=1, iterations=1000)
        assert (fitted.decay_iterations, fitted.exploration_iterations) == (1000, 500)
    assert schedules.fitted(RSPG(), steps=1, iterations=50).decay_iterations == 50


@pytest.mark.slow
def test_the_command_fits_ppos_rate_to_its_steps(tmp_path):
    line = "train --algo=ppo --env=Pendulum-v1 --compilation_cache=none --noprogress"
    line += f" --set=num_envs=4 --set=unroll_length=8 --set=batch_size=16 --workdir={tmp_path}"
    for steps in (64, 128):
        assert cli.run(f"{line} --steps={steps}".split()) == 0
        assert read_json(tmp_path / "config.json")["algorithm"]["decay_steps"] == 64


def test_a_copy_of_an_algorithm_still_follows_the_budget():
    copies = dataclasses.replace(Decaying(), size=3), copy.deepcopy(Decaying())
    for algorithm in (*copies, Decaying(**vars(Decaying()))):
        assert shares(algorithm, steps=20) == [[1, 0.5]]


def test_one_value_cannot_replace_the_schedules_of_a_sweep(tmp_path):
    options = {"iterations": 2, "sweep": {"num_envs": [10, 20]}, "workdir": tmp_path}
    shares(Decaying(), **options)
    with pytest.raises(jaxrl.ConfigError, match="each configuration has a value of its own"):
        shares(Decaying(decay_steps=20), **options)
