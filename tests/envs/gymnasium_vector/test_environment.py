"""Gymnasium's environments in worker processes, against Gymnasium stepped directly."""

import functools
import json
import os
import sys
import threading
import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import flags
from gymnasium import spaces, wrappers

import jaxrl
from jaxrl import envs
from jaxrl.core import hardware, trees
from jaxrl.core.behaviour import comparison, fingerprints
from jaxrl.envs.gymnasium_vector import environment, pool
from jaxrl.envs.gymnasium_vector.pool import POOL
from jaxrl.rl import collector
from tests.envs.gymnasium_vector import toys
from tests.toys import Constant

KEY = jax.random.key(0)
STILL = Constant(action=jnp.zeros(1))


def walk(kind=toys.Walk, length=6, **options):
    return envs.make(kind, episode_length=length, **options)


def collecting(env, steps, slots=4):
    """The first slots, and a function from slots to the next slots, transitions and metrics."""
    first = jax.jit(lambda: collector.init_slots(KEY, env, STILL, slots, stagger=True))()
    return first, jax.jit(lambda slots: collector.collect(KEY, env, STILL, slots, steps))


def assert_equal_trees(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {}),
        ("Pendulum-v1", {"g": 3.0}),
        pytest.param("Blackjack-v1", {}, marks=pytest.mark.slow),
        pytest.param("Hopper-v5", {}, marks=pytest.mark.slow),
    ],
)
def test_episodes_are_those_of_gymnasium(name, options):
    env = envs.make(f"gymnasium/{name}", episode_length=12, **options)
    theirs = gymnasium.make(name, max_episode_steps=12, **options)
    theirs.action_space.seed(0)

    def assert_shows(ours, observation):
        flat = spaces.flatten(theirs.observation_space, observation).astype(np.float32)
        np.testing.assert_array_equal(np.concatenate(jax.tree.leaves(ours)), flat)

    reset, step = jax.jit(env.reset), jax.jit(env.step)
    for key in jax.random.split(KEY, 5):
        state, observation = reset(key)
        assert_shows(observation, theirs.reset(seed=int(state.seed))[0])
        ends = [False]
        while not any(ends):
            state, outcome = step(key, state, action := theirs.action_space.sample())
            observation, reward, *ends, _ = theirs.step(action)
            assert_shows(outcome.observation, observation)
            assert [outcome.terminated, outcome.truncated] == ends
            assert outcome.reward == np.float32(reward)
        after = step(key, state, action)[1]
        assert_equal_trees(after.observation, outcome.observation)
        assert [after.reward, after.terminated, after.truncated] == [0, *ends]


def test_the_time_limit_is_the_specs_unless_one_is_given():
    assert envs.make("gymnasium/Pendulum-v1").episode_length == 200
    longer = envs.make("gymnasium/Pendulum-v1", episode_length=205)
    assert jaxrl.evaluate(STILL, longer, episodes=2).lengths.tolist() == [205, 205]
    assert envs.make(lambda: wrappers.TimeLimit(toys.Walk(), 9)).episode_length == 9
    assert envs.make(lambda episode_length: toys.Walk(), episode_length=4).episode_length == 4


def test_the_collector_keeps_last_observations_and_costs_one_step_for_each(tmp_path):
    env = walk(log=str(log := tmp_path / "log"))
    log.write_text("")
    slots, collect = collecting(env, 60)
    slots, steps, metrics = collect(slots)
    age, place = steps.next_observation[..., 1], steps.next_observation[..., 0]
    np.testing.assert_array_equal(age, steps.observation[..., 1] + 1)
    np.testing.assert_array_equal(steps.terminated, abs(place) > 1)
    np.testing.assert_array_equal(steps.truncated[6:], age[6:] == 6)
    assert steps.terminated.any() and steps.valid.all()
    starts = steps.observation[steps.observation[..., 1] == 0]
    assert len(np.unique(starts, axis=0)) == len(starts) > 40
    assert metrics["train/mean/fell"].total == metrics["train/mean/fell"].weight > 0

    played = jaxrl.evaluate(STILL, env, episodes=16)
    collect(slots)[1].reward.block_until_ready()
    assert len(set(played.lengths)) > 1
    assert log.read_text().count("s") == 2 * 60 * 4 + played.lengths.sum()
    assert log.read_text().count("m") <= 3 * 4 + 16
    [ages] = (x for name, x in played.metrics.items() if name.endswith("mean/age _steps_"))
    np.testing.assert_allclose(ages, (played.lengths + 1) / 2)
    assert not any("word" in name or "both" in name for name in played.metrics)


@pytest.mark.parametrize("kind", [toys.GlobalWalk, pytest.param(toys.Walk, marks=pytest.mark.slow)])
def test_a_rollout_can_be_repeated_and_continued_by_new_workers(kind):
    slots, collect = collecting(walk(kind), 7)
    slots = collect(slots)[0]
    expected = jax.device_get(collect(slots)[1])
    assert_equal_trees(collect(slots)[1], expected)
    POOL.close()
    assert_equal_trees(collect(slots)[1], expected)
    assert expected.valid.all()


@pytest.mark.slow(optimized=False)
def test_steps_branch_and_twins_agree_under_nested_vmaps():
    env, actions = walk(), jnp.array([[0.1], [0.1], [-0.2]])
    states, _ = jax.vmap(env.reset)(jax.random.split(KEY, 2))
    branches = jax.vmap(jax.vmap(env.step, (None, None, 0)), (None, 0, None))
    places = branches(KEY, states, actions)[1].observation[..., 0]
    np.testing.assert_allclose(places - places[:, :1], [[0, 0, -0.3]] * 2, atol=1e-6)


@pytest.mark.slow
def test_threads_share_the_workers():
    slots, collect = collecting(walk(), 20)
    expected, results = jax.device_get(collect(slots)[1]), []
    work = lambda: results.append(jax.device_get(collect(slots)[1]))  # noqa: E731
    threads = [threading.Thread(target=work) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert_equal_trees(results, [expected] * 3)


@pytest.mark.parametrize("cause", ["unseeded", pytest.param("long", marks=pytest.mark.slow)])
def test_an_episode_that_cannot_be_replayed_gives_no_transition(cause, monkeypatch, caplog):
    if cause == "long":
        monkeypatch.setattr(environment, "MAX_KEPT_NUMBERS", 1)
    env = walk(toys.UnseededWalk if cause == "unseeded" else toys.Walk, length=100)
    assert ("two different episodes" in caplog.text) == (cause == "unseeded")
    slots, collect = collecting(env, 3)
    slots, steps, _ = collect(slots)
    assert steps.valid.all()
    POOL.close()
    steps = collect(slots)[1]
    is_lost = (slots.episode.length > 1) | (cause == "unseeded")
    np.testing.assert_array_equal(steps.valid[0], ~is_lost)
    assert is_lost.any() and steps.valid[-1].all() and "could not be restored" in caplog.text
    ages = (steps.next_observation - steps.observation)[steps.valid][:, 1]
    np.testing.assert_array_equal(ages, 1)


class Impatient(jaxrl.Environment):
    """Ends episodes without telling the environment inside it."""

    def __init__(self, env):
        self.env, self.action_space, self.episode_length = env, env.action_space, 6

    def reset(self, key):
        return self.env.reset(key)

    def step(self, key, state, action):
        state, outcome = self.env.step(key, state, action)
        return state, outcome.replace(truncated=outcome.observation[0] > 0)


@pytest.mark.slow(optimized=False)
def test_abandoned_episodes_leak_no_environments_and_ignored_steps_cost_none(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_FEWEST_SIMULATORS", 1)
    POOL.close()
    env = Impatient(walk(length=100, log=str(log := tmp_path / "log")))
    log.write_text("")
    slots, collect = collecting(env, 200)
    assert collect(slots)[1].ended.sum() > 200 and log.read_text().count("m") == 4 * 4
    log.write_text("")
    lengths = jaxrl.evaluate(STILL, env, episodes=16).lengths
    assert log.read_text().count("s") <= (lengths + 1).sum() < 16 * lengths.max()


@pytest.mark.slow(optimized=False)
def test_an_accelerator_gets_the_same_steps_without_replays(tmp_path):
    env = walk(log=str(log := tmp_path / "log"))

    def two_rollouts():
        log.write_text("")
        slots, collect = collecting(env, 16)
        steps = jax.device_get(collect(collect(slots)[0])[1])
        return steps, log.read_text().count("s")

    expected = two_rollouts()
    with hardware.targeting("gpu"):
        assert_equal_trees(two_rollouts(), expected)


def test_a_nan_action_never_reaches_the_environment():
    env = envs.make(toys.Echo, action_space=spaces.Box(-1, 1, (1,)), episode_length=3)
    outcome = env.step(KEY, env.reset(KEY)[0], jnp.array([jnp.nan]))[1]
    assert jnp.isnan(outcome.reward) and outcome.terminated


def test_observations_of_every_kind_arrive():
    image = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    space = spaces.Dict(
        z=spaces.Box(0, 255, (2, 3, 3), np.uint8),
        privileged_state=spaces.Box(-np.inf, np.inf, (2, 1), np.float64),
        a=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[1, 0])]),
        b=spaces.Dict(bits=spaces.MultiBinary(2), n=spaces.Box(0, 2**40, (), np.int64)),
    )
    shown = {
        "z": image,
        "privileged_state": [[0.5], [-2]],
        "a": (1, np.array([1, 1])),
        "b": {"bits": [1, 0], "n": 2**40},
    }
    env = envs.make(toys.Echo, observation_space=space, shown=shown, episode_length=2)
    seen = trees.named_leaves(env.reset(KEY)[1])
    assert {name: x.tolist() for name, x in seen.items()} == {
        "a.0": [0, 0, 1],
        "a.1": [1, 0, 0, 1, 0],
        "b.bits": [1, 0],
        "b.n": 2**40,
        "privileged_state": [[0.5], [-2]],
        "z": image.tolist(),
    }
    assert [name for name, x in seen.items() if x.dtype != np.float32] == ["z"]
    assert env.privileged_keys == ("privileged_state",)
    jaxrl.PPO().check(env)


@pytest.mark.parametrize(
    ("space", "size", "action", "expected"),
    [
        (spaces.Discrete(3, start=-1), 3, 0, -1),
        (spaces.MultiDiscrete([2, 3], start=[1, -1]), 6, 5, [2, 1]),
        (spaces.MultiBinary(3), 8, 6, [1, 1, 0]),
        (spaces.Box(-1, 0.1, (2, 2), np.float64), 4, [0, -1, 0.1, -0.5], [[0, -1], [0.1, -0.5]]),
    ],
)
def test_actions_of_every_kind_arrive(space, size, action, expected):
    env = envs.make(toys.Echo, action_space=space, episode_length=2)
    outcome = env.step(KEY, env.reset(KEY)[0], jnp.array(action))[1]
    np.testing.assert_array_equal(outcome.observation, np.float32(expected))
    assert env.action_space.size == size


def locked():
    env = toys.Walk()
    env.lock = threading.Lock()
    return env


class JaxWalk(toys.Walk):
    def noise(self):
        return jnp.sin(jnp.ones(1000)).sum()


def echo(**options):
    return functools.partial(toys.Echo, **options)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("gymnasium/Cartpole-v1", {}, "Did you mean CartPole-v1"),
        ("gymnasium/this:Zen-v0", {}, "import that first"),
        ("gymnasium/CartPole-v1", {"gravty": 1}, "gravty"),
        ("gymnasium/CartPole-v1", {"physics": "mjx"}, "steps itself"),
        ("gymnasium/CartPole-v1", {"render_mode": "human"}, "open a window"),
        ("gymnasium/CartPole-v1", {"episode_length": 0}, "episode_length"),
        ("gymnasium/Blackjack-v1", {"episode_length": None}, "episode_length"),
        (toys.Walk, {"episode_length": None}, "no time limit"),
        (toys.Walk(), {"drift": 1}, "already built"),
        (locked(), {}, "cannot be copied.*lock"),
        (lambda: wrappers.TimeLimit(toys.Walk(), 2), {}, "beyond the 2 steps"),
        (lambda: wrappers.NormalizeObservation(toys.Walk()), {}, "without its NormalizeObs"),
        (lambda: gymnasium.vector.SyncVectorEnv([toys.Walk]), {}, "makes the vector"),
        (echo(action_space=spaces.Box(-np.inf, 1, (1,))), {}, "no finite bounds"),
        (echo(action_space=spaces.Box(0, 3, (1,), int)), {}, "Declare a MultiDiscrete"),
        (echo(action_space=spaces.MultiBinary(13)), {}, "8,192 combinations"),
        (echo(action_space=spaces.Dict(a=spaces.Discrete(2))), {}, "actions are a Dict"),
        (echo(observation_space=spaces.Dict(a=spaces.Text(3))), {}, r"\['a'\] is a Text"),
        (echo(observation_space=spaces.Discrete(10**6)), {}, "limit is 65,536"),
    ],
)
def test_mistakes_are_named(task, options, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        envs.make(task, **{"episode_length": 3} | options)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (echo(observation_space=spaces.Discrete(2), shown=-1), "-1, which is outside"),
        (echo(observation_space=spaces.Box(0, 1, (2,)), shown=[1]), r"shape \(1,\)"),
        (functools.partial(lambda env: env, toys.Walk()), "a new environment at each call"),
        (JaxWalk, "cannot compute with JAX"),
    ],
)
def test_a_broken_environment_fails_before_anything_is_compiled(task, message):
    with pytest.raises(jaxrl.JaxrlError, match=message):
        envs.make(task, episode_length=3)


@pytest.mark.parametrize("method", [jaxrl.SHAC, jaxrl.RFO])
def test_methods_that_differentiate_are_refused(method):
    with pytest.raises(jaxrl.ConfigError, match="Walk is a Gymnasium environment"):
        method().check(walk())


def first_move(env):
    state, start = env.reset(KEY)
    return float(env.step(KEY, state, jnp.zeros(1))[1].observation[0] - start[0])


def test_an_instance_is_copied_as_it_is_and_left_alone():
    instance = toys.Walk()
    instance.drift = 0.25
    assert first_move(walk(instance)) == pytest.approx(first_move(walk()) + 0.25)
    assert not hasattr(instance, "seen")
    with pytest.raises(jaxrl.ConfigError, match="would lose whatever was changed"):
        walk(type("Remade", (toys.Walk, gymnasium.utils.EzPickle), {})())


def test_a_notebooks_class_follows_its_globals_flags_and_registration(monkeypatch):
    values, cell = flags.FlagValues(), types.ModuleType("__main__")
    holder = flags.DEFINE_float("wind", 0.0, "", flag_values=values)
    values(["script", "--wind=0.125"])
    vars(cell).update(toys=toys, FLAGS=values, WIND=holder, GUST=0.0)
    code = "class Windy(toys.Walk):\n  def noise(self): return FLAGS.wind + WIND.value + GUST"
    exec(code, vars(cell))
    monkeypatch.setitem(sys.modules, "__main__", cell)
    spec = gymnasium.envs.registration.EnvSpec("Windy-v0", "__main__:Windy", max_episode_steps=3)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    env = envs.make("gymnasium/Windy-v0")
    before = [fingerprints.of_task(x) for x in (env, Impatient(env))]
    assert first_move(env) == first_move(envs.make(lambda: gymnasium.make("Windy-v0"))) == 0.25
    cell.GUST = 0.25
    for old, task in zip(before, (env, Impatient(env)), strict=True):
        assert comparison.task_changes(old, fingerprints.of_task(task)) == ["GUST: 0.0 -> 0.25"]
    assert first_move(env) == 0.5


@pytest.mark.slow(optimized=False)
def test_a_change_in_an_instance_of_a_library_shows_in_the_fingerprint():
    instance = gymnasium.make("CartPole-v1")
    first, second = (
        json.loads(json.dumps(fingerprints.of_task(envs.make(instance)))) for _ in "ab"
    )
    assert comparison.task_changes(first, second) == []
    instance.unwrapped.gravity = 1.0
    assert comparison.task_changes(first, fingerprints.of_task(envs.make(instance)))


@pytest.mark.slow
def test_an_edited_package_gets_new_workers(tmp_path, monkeypatch):
    (tmp_path / "lab_tasks").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for noise in (0.5, 0.125):
        (tmp_path / "lab_tasks/__init__.py").write_text(
            f"import {toys.__name__} as toys\n"
            f"class Task(toys.Walk):\n  def noise(self): return {noise}"
        )
        assert first_move(walk(__import__("lab_tasks").Task)) == noise
        del sys.modules["lab_tasks"]


@pytest.mark.slow(optimized=False)
def test_a_video_shows_the_episode_itself_even_if_it_could_not_be_replayed(tmp_path):
    env = walk(toys.UnseededWalk, length=2, drift=0.0)
    state = env.step(KEY, env.reset(KEY)[0], jnp.zeros(1))[0]
    np.testing.assert_array_equal(env.render(state, 16), np.full((8, 16, 3), 10))
    assert jaxrl.play(STILL, env, tmp_path / "a.gif", size=16).steps > 0
    assert env.step_seconds == 0.05
    blind = envs.make(toys.Echo, episode_length=2)
    with pytest.raises(jaxrl.ConfigError, match="Echo has no picture"):
        blind.render(blind.reset(KEY)[0], 16)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r'(?s)toys\.py", line \d+, in step.*the arm is stuck'),
        pytest.param("exit", "exit status 7", marks=pytest.mark.slow),
    ],
)
def test_a_failing_worker_is_reported_and_replaced(how, message):
    env = envs.make(toys.Fragile, how=how, episode_length=3)
    with pytest.raises(Exception, match=message):
        jaxrl.evaluate(Constant(action=jnp.array(0)), env, episodes=2)
    assert not POOL._processes._running
    assert not env.reset(KEY)[0].terminated and POOL._processes._running


def test_the_workers_are_other_processes_and_see_what_could_not_be_sent_to_them():
    lock, parent = threading.Lock(), os.getpid()

    class Local(toys.Walk):
        def noise(self):
            with lock:
                return 0.25 * (os.getppid() == parent)

    assert first_move(walk(Local)) == 0.25
