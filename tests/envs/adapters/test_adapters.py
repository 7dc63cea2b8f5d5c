"""Tasks of Playground, brax and gymnax, against those libraries' own functions."""

import json

import brax.envs
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper
from mujoco_playground import registry, wrapper

import jaxrl
from jaxrl import envs
from jaxrl.core.behaviour import fingerprints
from jaxrl.envs import adapters
from jaxrl.envs.adapters import mjx_tasks
from jaxrl.experiments import cli
from jaxrl.rl import collector
from tests.toys import Constant

KEY = jax.random.key(0)
slow = pytest.mark.slow
BRAX = [name for name in adapters.LISTED if name.startswith("brax/")]


class Counter(brax.envs.Env):
    """Counts its steps in `info`, in place, and is done when pushed."""

    observation_size, action_size, backend = 2, 1, "none"

    def reset(self, rng):
        return brax.envs.State(
            None, jnp.array([0, jax.random.uniform(rng)]), 0.0, 0.0, {}, {"n": 0}
        )

    def step(self, state, action):
        state.info["n"] += 1
        return state.replace(obs=state.obs.at[0].set(state.info["n"]), reward=1, done=action[0] > 0)


def rollout(env, action, steps):
    policy = Constant(action=jnp.asarray(action))

    def run(key):
        slots = collector.init_slots(key, env, policy, 1, stagger=False)
        return collector.collect(key, env, policy, slots, steps)[1]

    return jax.tree.map(lambda x: np.asarray(x[:, 0]), jax.jit(run)(KEY))


@pytest.mark.parametrize(
    ("task", "action"),
    [
        ("gymnax/CartPole-v1", 0),
        ("gymnax/Pendulum-v1", [0.0]),
        (FlattenObservationWrapper(gymnax.make("CartPole-v1")[0]), 0),
        (Counter(), [0.0]),
        pytest.param("brax/inverted_pendulum", [0.0], marks=slow),
        pytest.param("playground/CartpoleBalance", [0.0], marks=slow),
    ],
)
def test_a_time_limit_truncates_and_every_episode_starts_afresh(task, action):
    steps = rollout(envs.make(task, episode_length=3), action, 60)
    np.testing.assert_array_equal(steps.truncated, [False, False, True] * 20)
    assert steps.valid.all() and not steps.terminated.any()
    assert len(np.unique(steps.observation[::3], axis=0)) == 20
    follows = (steps.next_observation[:-1] == steps.observation[1:]).all(1)
    np.testing.assert_array_equal(follows, ~steps.truncated[:-1])


def test_info_starts_again_and_training_wrappers_give_only_their_timing():
    wrapped = brax.envs.training.wrap(Counter(), episode_length=5, action_repeat=2)
    env = envs.make(wrapped)
    steps = rollout(env, [0.0], 6)
    assert steps.next_observation[:, 0].tolist() == [2, 4, 5] * 2 and env.episode_length == 3
    assert steps.reward.tolist() == [2, 2, 1] * 2 and steps.truncated.tolist() == [0, 0, 1] * 2
    pushed = rollout(env, [1.0], 2)
    assert pushed.terminated.all() and not pushed.truncated.any() and pushed.reward.sum() == 2
    state, _ = env.reset(KEY)
    env.step(KEY, state, jnp.zeros(1))
    assert state.inner.info["n"] == 0


def test_a_counter_that_turns_into_a_float_is_refused_and_not_rounded():
    class Drifting(Counter):
        def step(self, state, action):
            return state.replace(info={"n": state.info["n"] + 0.5})

    with pytest.raises(jaxrl.ConfigError, match=r"info\['n'\] to a whole number"):
        jaxrl.PPO().check(envs.make(Drifting()))


def test_metrics_are_passed_on_whatever_their_shape_and_whenever_they_appear():
    class Measured(Counter):
        def reset(self, rng):
            return super().reset(rng).replace(metrics={"sum": 0.0, "dropped": 1.0})

        def step(self, state, action):
            metrics = {
                "sum": state.metrics["sum"] + 1,
                "late (m)": jnp.array([3]),
                "feet": {"height": jnp.array([4.0, 5.0])},
                "image": jnp.zeros((8, 8)),
            }
            return super().step(state, action).replace(metrics=metrics)

    env = envs.make(Measured(), episode_length=4, action_repeat=2)
    played = jaxrl.evaluate(Constant(action=jnp.zeros(1)), env, episodes=1)
    means = {name: x.item() for name, x in played.metrics.items() if "mean/" in name}
    assert {name.partition("mean/")[2]: x for name, x in means.items()} == {
        "sum": 2.5,
        "late _m_": 3,
        "feet/height/0": 4,
        "feet/height/1": 5,
    }


@pytest.mark.parametrize("repeat", [1, 2])
def test_a_run_from_before_metrics_were_passed_on_is_of_the_same_task(repeat, monkeypatch):
    class Measured(Counter):
        def reset(self, rng):
            return super().reset(rng).replace(metrics={"push": 0.0})

        def step(self, state, action):
            return super().step(state, action).replace(metrics={"push": action[0]})

    def traces():
        return fingerprints.of_task(envs.make(Measured(), action_repeat=repeat))["traces"]

    now = traces()
    monkeypatch.setattr(mjx_tasks, "_scalars", lambda metrics: {})
    assert traces() == now and "reward" in now


def test_privileged_state_is_for_critics_unless_that_is_turned_off():
    class Sensed(Counter):
        def reset(self, rng):
            state = super().reset(rng)
            return state.replace(obs={"state": state.obs, "privileged_state": state.obs})

    assert envs.make(Sensed()).describe()["privileged_keys"] == ["privileged_state"]
    assert envs.make(Sensed(), privileged_keys="state").privileged_keys == ("state",)
    for env in (envs.make(Sensed(), privileged_keys=()), envs.make(Counter())):
        assert "privileged_keys" not in env.describe()


def test_the_list_has_all_of_braxs_tasks_that_have_physics_on_mjx():
    assert {f"brax/{name}" for name in brax.envs._envs} - {"brax/fast", "brax/swimmer"} == set(BRAX)
    with pytest.raises(jaxrl.ConfigError, match="Unsupported backend"):
        envs.make("brax/swimmer")


@slow
@pytest.mark.parametrize("name", BRAX)
def test_every_listed_brax_task_fits(name):
    env = envs.make(name)
    jaxrl.PPO().check(env)
    state = jax.eval_shape(env.reset, KEY)[0]
    outcome = jax.eval_shape(env.step, KEY, state, jnp.zeros(env.action_space.size))[1]
    assert outcome.metrics.keys() == state.inner.metrics.keys()


@slow
@pytest.mark.parametrize("name", gymnax.registered_envs)
def test_every_gymnax_task_fits(name):
    if name.startswith("MNIST"):
        pytest.skip("It downloads its data.")
    env = envs.make(f"gymnax/{name}")
    jaxrl.PPO().check(env)
    assert env.episode_length == gymnax.make(name)[1].max_steps_in_episode


def test_gymnax_falls_as_our_own_cart_pole_does_under_its_params():
    theirs, ours = envs.make("gymnax/CartPole-v1"), envs.make("CartPole-v1")
    steps = rollout(theirs, 1, 12)
    end = steps.terminated.argmax()
    assert end > 5 and not steps.truncated.any()
    state = ours.reset(KEY)[0].replace(
        position=steps.observation[0, ::2], velocity=steps.observation[0, 1::2]
    )
    for time in range(end + 1):
        state, outcome = ours.step(KEY, state, 1)
        assert outcome.terminated == (time == end)
    np.testing.assert_allclose(outcome.observation, steps.next_observation[end], atol=1e-5)
    weak = rollout(envs.make(gymnax.make("CartPole-v1"), force_mag=0, gravity=0), 1, 12)
    np.testing.assert_allclose(weak.next_observation[:, 1], weak.observation[0, 1], atol=1e-5)


def test_gymnax_gives_its_gradients_or_is_refused():
    env = envs.make("gymnax/Pendulum-v1").for_gradients()
    state, _ = env.reset(KEY)
    slope = jax.grad(lambda x: env.step(KEY, state, x)[1].observation[2])(jnp.zeros(1))
    np.testing.assert_allclose(slope, [3 * 0.05], rtol=1e-5)
    with pytest.raises(jaxrl.ConfigError, match="no gradients"):
        envs.make(FlattenObservationWrapper(gymnax.make("Pendulum-v1")[0])).for_gradients()


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("gymnax/Cartpole-v1", {}, "Did you mean CartPole-v1"),
        ("gymnax/CartPole-v1", {"gravty": 1}, "Did you mean gravity"),
        ("gymnax/CartPole-v1", {"gravity": "much"}, "must be a finite number"),
        ("gymnax/CartPole-v1", {"solver": "cg"}, "no solver to set"),
        ("brax/and", {}, "Did you mean ant"),
        ("brax/ant", {"physics": "c"}, "runs on MJX"),
        ("playground/CheetaRun", {}, "Did you mean CheetahRun"),
        ("playground/CheetahRun", {"ctrl_d": 1}, "Did you mean ctrl_dt"),
        (Counter(), {"mass": 2}, "already built"),
        (brax.envs.Wrapper(brax.envs.training.AutoResetWrapper(Counter())), {}, "AutoResetWrapper"),
    ],
)
def test_mistakes_are_named(task, options, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        envs.make(task, **options)


@slow(optimized=False)
def test_a_playground_task_keeps_the_contacts_past_its_models_cap():
    def after_lying_down(**options):
        env = envs.make("playground/WalkerWalk", **options)
        assert env.describe()["legacy_physics"] == bool(options) and not env.options
        state = env.reset(KEY)[0]
        data = state.inner.data.replace(
            qpos=jnp.zeros(9).at[:3].set(np.array([-1.27, 0, np.pi / 2]))
        )
        state = state.replace(inner=state.inner.replace(data=data))
        return (env.step(KEY, state, jnp.zeros(6))[0].inner.data._impl.contact.dist < 0).sum()

    assert after_lying_down(legacy_physics=True) == 4 < after_lying_down()


@slow(optimized=False)
def test_a_wrapped_playground_task_steps_as_playground_does():
    theirs = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    env, action = envs.make(wrapper.wrap_for_brax_training(theirs, 7)), jnp.array([0.7])
    expected = jax.jit(theirs.step)(jax.jit(theirs.reset)(jax.random.key_data(KEY)), action)
    _, outcome = env.step(KEY, env.reset(KEY)[0], action)
    np.testing.assert_allclose(outcome.observation, expected.obs, atol=1e-6)
    assert (env.episode_length, outcome.reward) == (7, pytest.approx(expected.reward))
    ours, reported = (jax.tree.map(float, x.metrics) for x in (outcome, expected))
    assert ours == pytest.approx(reported) and len(ours) == 6
    with pytest.raises(jaxrl.ConfigError, match="'impl': 'jax'"):
        envs.make(registry.load("CartpoleBalance"))


@slow
@pytest.mark.parametrize(
    ("task", "flags", "untrained", "trained"),
    [
        ("gymnax/CartPole-v1", "--steps=200000", 200, 475),
        ("brax/inverted_pendulum", "--steps=100000 --set=env.episode_length=200", 60, 180),
        ("playground/CartpoleBalance", "--steps=300000 --set=env.episode_length=300", 265, 290),
    ],
)
def test_ppo_learns_and_the_run_is_scored_and_rendered(
    task, flags, untrained, trained, tmp_path, capsys
):
    train = ["train", "--algo=ppo", f"--env={task}", f"--workdir={tmp_path}", *flags.split()]
    assert cli.run(train) == 0
    _, returns = jaxrl.load_result(tmp_path).curve()
    assert returns[0] < untrained and returns[-1] > trained
    capsys.readouterr()
    assert cli.run(["eval", str(tmp_path), "--episodes=8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/return"] > trained
    play = ["play", str(tmp_path), f"--out={tmp_path / 'a.gif'}", "--size=64", "--max_seconds=1"]
    assert cli.run(play) == (2 if task.startswith("gymnax") else 0)
