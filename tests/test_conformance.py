"""What every registered algorithm must do. A new one adds a `Case`."""

import dataclasses
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import trees
from jaxrl.algorithm import Algorithm
from jaxrl.config import list_options, override
from jaxrl.experiments.presets import ALGORITHMS
from jaxrl.metrics import as_tallies, to_numbers
from tests.control.test_ppo import SMALL
from tests.helpers import (
    assert_trees_close,
    assert_trees_equal,
    cpu_only,
    run_python,
    saved_arrays,
)
from tests.toys import Aim


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    algorithm: Algorithm
    problem: jaxrl.Environment


CASES = {"ppo": Case(algorithm=SMALL.replace(actor_keys=("state",)), problem=Aim())}
GRID = {"seeds": range(4), "sweep": {"learning_rate": [0.0, 0.01]}, "runs_at_once": 8}


class Poisonable(jaxrl.Environment):
    """Adds the numbers in its state to the next reward and observation, once."""

    def __init__(self, inner, always=0.0):
        self.inner, self.always = inner, always
        self.action_space, self.episode_length = inner.action_space, inner.episode_length

    def reset(self, key):
        state, observation = self.inner.reset(key)
        return {"inner": state, "reward_poison": 0.0, "observation_poison": 0.0}, observation

    def step(self, key, state, action):
        inner, outcome = self.inner.step(key, state["inner"], action)
        outcome = outcome.replace(
            reward=outcome.reward + state["reward_poison"] + self.always,
            observation=jax.tree.map(
                lambda x: x + state["observation_poison"], outcome.observation
            ),
        )
        return {"inner": inner, "reward_poison": 0.0, "observation_poison": 0.0}, outcome


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def sweep(case, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    return jaxrl.train(case.algorithm, case.problem, iterations=4, workdir=workdir, **GRID)


def test_every_registered_algorithm_has_a_case():
    assert CASES.keys() == ALGORITHMS.keys()


def test_a_step_keeps_the_states_structure_dtypes_and_weak_types(case):
    key, algorithm = jax.random.key(0), case.algorithm
    state = jax.eval_shape(lambda: algorithm.init(key, case.problem))
    after = jax.eval_shape(lambda s: algorithm.step(key, case.problem, s, jnp.int32(0))[0], state)
    assert after == state


def test_a_member_of_a_sweep_matches_its_solo_run(case, sweep):
    run = sweep.runs[5]
    assert (run.seed, run.overrides) == (2, {"learning_rate": 0.01})
    algorithm = override(case.algorithm, run.overrides)
    solo = jaxrl.train(algorithm, case.problem, iterations=4, seeds=[2])
    assert_trees_close(solo.policy().params, sweep.policy(5).params, atol=1e-5)


def test_a_member_with_rate_zero_keeps_its_first_weights(case, sweep):
    shorter = jaxrl.train(case.algorithm, case.problem, iterations=2, **GRID)
    assert_trees_equal(shorter.policy(0).params, sweep.policy(0).params)
    for other in (shorter.policy(1), sweep.policy(2)):
        with pytest.raises(AssertionError, match="not equal"):
            assert_trees_equal(other.params, sweep.policy(0).params)


def test_chunks_a_restore_and_new_float_options_trace_once(case, tmp_path):
    kind, problem = type(case.algorithm), Poisonable(case.problem)
    with mock.patch.object(kind, "step", autospec=True, side_effect=kind.step) as step:
        for iterations in (3, 5):
            jaxrl.train(case.algorithm, problem, iterations=iterations, workdir=tmp_path, **GRID)
        jaxrl.train(case.algorithm.replace(learning_rate=0.5), problem, steps=1, seeds=range(8))
    assert step.call_count == 1


@cpu_only
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(case, sweep, tmp_path):
    for iterations in (2, 4):
        jaxrl.train(case.algorithm, case.problem, iterations=iterations, workdir=tmp_path, **GRID)
    assert_trees_equal(saved_arrays(tmp_path), saved_arrays(sweep.workdir))
    assert (tmp_path / "metrics.jsonl").read_text() == (sweep.workdir / "metrics.jsonl").read_text()


@cpu_only
def test_evaluating_less_often_leaves_the_weights_the_same(case, sweep):
    rarely = jaxrl.train(case.algorithm, case.problem, iterations=4, eval_every=3, **GRID)
    assert [row["iteration"] for row in rarely.metrics if row["run"] == 1] == [0, 3, 4]
    assert_trees_equal(rarely.policy(1), sweep.policy(1))


def test_an_export_acts_like_the_live_policy_in_a_new_process(case, sweep):
    live = jaxrl.train(case.algorithm, case.problem, iterations=4, **GRID).policy(1)
    _, observations = jax.vmap(case.problem.reset)(jax.random.split(jax.random.key(1), 16))
    script = """
import json, sys, jaxrl
print(json.dumps(jaxrl.load_policy(sys.argv[1])(json.loads(sys.argv[2])).tolist()))
assert "mujoco" not in sys.modules
"""
    as_text = json.dumps(jax.tree.map(lambda x: x.tolist(), observations))
    printed = run_python("-c", script, sweep.workdir / "policies" / "run_1.npz", as_text)
    assert np.std(live(observations)) > 0.01
    np.testing.assert_allclose(json.loads(printed), live(observations), rtol=0, atol=1e-5)


def test_one_nan_or_infinity_is_counted_and_touches_nothing_else(case):
    algorithm, problem = case.algorithm, Poisonable(case.problem)
    keys = jax.random.split(jax.random.key(0), 2)
    start = jax.jit(jax.vmap(lambda key: algorithm.init(key, problem)))(keys)
    step = jax.jit(jax.vmap(lambda key, state: algorithm.step(key, problem, state, jnp.int32(0))))
    clean, _ = step(keys, start)
    for place in ("reward_poison", "observation_poison"):
        for poison in (np.nan, np.inf):
            leaves = [
                leaf.at[0, 3].set(poison) if name.endswith(f"episode.env_state.{place}") else leaf
                for name, leaf in trees.named_leaves(start).items()
            ]
            state, metrics = step(keys, jax.tree.unflatten(jax.tree.structure(start), leaves))
            floats = [x for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.floating)]
            assert trees.all_finite(floats)
            numbers = to_numbers(_member(as_tallies(metrics), 0))
            assert (numbers["nonfinite/transitions"], numbers["nonfinite/updates"]) == (1, 0)
            assert_trees_equal(*(_member(algorithm.policy(x), 1) for x in (state, clean)))


def test_rewards_that_are_always_nan_fail_with_the_run_and_the_step(case):
    step = 5 * case.algorithm.steps_per_iteration
    with pytest.raises(jaxrl.DivergedError, match=rf"Run 0 \(seed 7\) did at step {step}: NaN"):
        jaxrl.train(case.algorithm, Poisonable(case.problem, np.nan), iterations=100, seeds=[7])


def test_a_run_that_blows_up_is_marked_and_the_others_go_on(case):
    grid = {**GRID, "sweep": {"learning_rate": [1e30, 0.01]}}
    mixed = jaxrl.train(case.algorithm, case.problem, iterations=8, **grid)
    assert [run.status for run in mixed.runs] == ["diverged", "ok"] * 4
    healthy = jaxrl.train(case.algorithm, case.problem, iterations=8, **GRID)
    assert_trees_close(mixed.policy(1), healthy.policy(1), atol=1e-5)


def test_every_numeric_option_refuses_nonsense_by_name(case):
    numeric = [one.name for one in list_options(case.algorithm) if one.annotation in (int, float)]
    assert "learning_rate" in numeric
    for name in numeric:
        for value in (-1, np.nan, np.inf, "3", None):
            with pytest.raises(jaxrl.ConfigError, match=name.rpartition(".")[2]):
                override(case.algorithm, {name: value})


def _member(tree, index):
    return jax.tree.map(lambda x: x[index], tree)
