"""The loop that SAC, TD3 and MFPO share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl import envs
from jaxrl.core import trees
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.core.problem import StaticProblem
from jaxrl.runner.compile.program import Program
from jaxrl.runner.compile.xla_options import compiler_options
from tests.helpers import assert_trees_equal
from tests.toys import Aim, Clock, Featureless

KEY = jax.random.key(0)
LAYERS = dict.fromkeys(("actor", "critic"), jaxrl.MLP(hidden_sizes=(16,), activation="silu"))
SMALL = {**LAYERS, "num_envs": 8, "batch_size": 32, "replay_size": 1000, "warmup_steps": 0}
TD3 = jaxrl.TD3(**SMALL, learning_rate=3e-3, polyak_rate=0.1)


@functools.partial(jax.jit, static_argnums=1, compiler_options=compiler_options(runs_once=True))
def _run(algorithm, problem, iterations):
    def step(i, carry):
        state, metrics = algorithm.step(jax.random.fold_in(KEY, i), problem.env, carry[0], i)
        return state, jnp.add(carry[1], metrics["nonfinite/updates"].attempts)

    return jax.lax.fori_loop(0, iterations, step, (algorithm.init(KEY, problem.env), 0))


class Runner:
    """Gives the state after some iterations, and the number of updates in them."""

    def __init__(self, env):
        self.env = env

    def __call__(self, algorithm, iterations):
        return _run(algorithm, self, iterations)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "value"), [(Featureless(episode_length=5), 10), (Featureless(terminate_at=1), 1)]
)
def test_the_value_looks_past_a_time_limit_but_not_past_termination(env, value):
    # Targets that use actions which replay lacks would be biased, whatever the episodes' ends.
    td3 = TD3.replace(gamma=0.9, learning_rate=5e-4, exploration_std=1, target_noise_std=0)
    state, _ = Runner(env)(td3, 20_000)
    action = state.learner.actor.unit_action(jnp.ones(1))
    learnt = state.learner.critics.online.scalar(0)(jnp.ones(1), action)
    np.testing.assert_allclose(learnt, value, rtol=0.01)


def test_replay_holds_true_successors_and_no_step_that_was_not_finite():
    td3 = TD3.replace(num_envs=1, unroll_length=3)
    state, _ = Runner(Clock(episode_length=5, terminate_at=4))(td3, 3)
    rows = jax.tree.map(lambda x: np.asarray(x[:10]), state.replay.rows)
    assert list(rows.observation[:, 0]) == [0, 1, 2, 3, 0, 1, 2, 3, 0, 0]
    assert list(rows.next_observation[:, 0]) == [1, 2, 3, 4, 1, 2, 3, 4, 1, 0]
    assert list(np.flatnonzero(rows.terminated)) == [3, 7]
    state, _ = Runner(Clock(poison_at=3))(td3, 3)
    assert list(state.replay.rows.observation[: state.replay.size, 0]) == [0, 1] * 3


@pytest.mark.slow(optimized=False)
def test_nothing_is_learnt_from_an_empty_replay():
    env = Clock(poison_at=1)
    before = jax.jit(lambda: TD3.init(KEY, env))()
    after, metrics = jax.jit(lambda state: TD3.step(KEY, env, state, jnp.int32(1)))(before)
    assert to_numbers(as_tallies(metrics))["nonfinite/updates"] == 1
    for part in (lambda learner: learner.actor, lambda learner: learner.critics.online):
        assert_trees_equal(part(after.learner), part(before.learner))


@pytest.mark.slow(optimized=False)
def test_the_warm_up_is_uniform_and_then_the_actor_explores_and_learns():
    td3 = TD3.replace(num_envs=100, num_updates=3, warmup_steps=450, learning_rate=0)
    run = Runner(Aim())
    assert [int(run(td3, iterations)[1]) for iterations in (4, 5, 10)] == [0, 3, 18]
    state, _ = run(td3, 10)
    rows = state.replay.rows
    actions = np.asarray(rows.action[:, 0])
    assert stats.kstest(actions[:500], stats.uniform(-1, 2).cdf).pvalue > 0.001
    chosen = Aim.action_space.to_unit(td3.policy(state)(rows.observation))[:, 0]
    assert stats.kstest(np.asarray(actions - chosen)[500:], stats.norm(0, 0.1).cdf).pvalue > 0.001
    # The stored action is the one that earned the reward, in other units.
    target = rows.observation["privileged"][:, 0]
    np.testing.assert_allclose(rows.reward, -np.abs(5 * actions - 2 * target), atol=1e-4)


@pytest.mark.slow
def test_sac_aims_from_its_own_keys_while_the_critic_sees_others():
    sac = jaxrl.SAC(**SMALL, learning_rate=1e-2, gamma=0, normalize_observations=True)
    state, _ = Runner(Aim())(sac.replace(actor_keys=("state",), critic_keys=("privileged",)), 2000)
    policy, critics = sac.policy(state), state.learner.critics.online
    seen = [{"state": jnp.array([100.005, 100]), "privileged": jnp.array([x])} for x in (0.5, 0.0)]
    assert policy(seen[0]) == policy(seen[1])
    np.testing.assert_allclose(policy(seen[0]), 16, atol=0.3)
    values = [critics.scalar(0)(critics.normalizer(x), jnp.array([0.2])) for x in seen]
    np.testing.assert_allclose(values, [0, -1], atol=0.3)
    assert state.learner.temperature.value < 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxrl.SAC().check(envs.make("CartPole-v1")), "needs continuous actions"),
        (lambda: jaxrl.TD3(num_envs=8, replay_size=7), "replay_size=7 must hold"),
        (lambda: jaxrl.TD3().check(Clock(episode_length=10**5)), "eval_diagnostics=False"),
        (lambda: jaxrl.SAC(critic_keys=("stat",)).check(Aim()), "Did you mean state"),
        (lambda: jaxrl.SAC(critic_regularizer=jaxrl.CAPS()), "must be a CriticRegularizer"),
        (lambda: jaxrl.SAC(target_entropy_per_dim=1), "at most 0.69"),
        (lambda: jaxrl.MFPO(min_value=5, max_value=5), "must be below max_value"),
        (lambda: jaxrl.MFPO(instantaneous_share=1), "average_velocity=False"),
        (lambda: jaxrl.MFPO(actor_keys=("state",)).check(Aim()), "would see privileged"),
        (
            lambda: jaxrl.train(TD3.replace(replay_size=10**9), Aim(), steps=1, max_memory_gb=1),
            "One run needs at least 33 GB",
        ),
    ],
)
def test_options_that_cannot_work_are_refused(make, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        make()


def test_a_budget_that_ends_in_the_warm_up_is_pointed_out(caplog):
    with pytest.raises(jaxrl.ConfigError, match="memory"):  # It stops before compiling.
        jaxrl.train(TD3.replace(warmup_steps=100), Aim(), steps=50, max_memory_gb=1e-9)
    assert "ends before warmup_steps" in caplog.text


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize(
    ("width", "changes"),
    [(2, {}), (1, {}), (1, {"num_envs": 1, "batch_size": 8, "critic_regularizer": jaxrl.PAVE()})],
)
def test_the_runners_programs_hold_no_second_copy_of_replay(width, changes):
    td3 = TD3.replace(replay_size=1_000_000, eval_diagnostics=False, **changes)
    program = Program(jax.tree.structure(td3), StaticProblem(Aim()), width)
    smallest = min(map(trees.size_in_bytes, jax.tree.leaves(program.shapes.state.replay.rows)))
    memory = program.advance.memory_analysis()
    assert memory.temp_size_in_bytes < smallest / 10
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < smallest / 10
