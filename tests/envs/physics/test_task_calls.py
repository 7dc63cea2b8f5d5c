"""A MuJoCo task's own state, controls, perturbations and named terms."""

import dataclasses

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import jaxrl
from jaxrl import ConfigError, envs
from jaxrl.core.behaviour import comparison, fingerprints
from jaxrl.core.behaviour.traces import trace_digests

# A free mass of 1 kg: a force u for a step of 0.1 s adds 0.1 u to its speed.
MODEL = mujoco.MjModel.from_xml_string("""
<mujoco><option timestep="0.1"/><worldbody>
  <body name="goal" mocap="true"/>
  <body name="puck"><joint name="x" type="slide" axis="1 0 0"/><geom size=".1" mass="1"/></body>
</worldbody><actuator><motor joint="x"/></actuator></mujoco>""")
UNIT = jaxrl.Box(low=(-1.0,), high=(1.0,))


def init_state(key, physics):
    return {"command": jax.random.uniform(key), "queued": jnp.zeros(1), "age": 0}


def update_state(key, before, action, after):
    return {"command": jax.random.uniform(key), "queued": action, "age": after.state["age"] + 1}


DELAYED = envs.MujocoTask(
    name="Delayed",
    model=MODEL,
    start=lambda key, model: {"qpos": jnp.zeros(1)},
    init_state=init_state,
    update_state=update_state,
    action_space=UNIT,
    control=lambda physics, action: 10 * physics.state["queued"],
    observe=lambda physics: {"speed": physics.qvel, "command": physics.state["command"]},
    reward=lambda before, action, after: {"old": before.state["command"], "speed": after.qvel[0]},
    metrics=lambda before, action, after: {"age": after.state["age"]},
    episode_length=4,
)


def unroll(env, actions, key=0):
    def run(key, actions):
        state, first = env.reset(key)
        steps = jax.random.split(key, len(actions)), actions
        return first, jax.lax.scan(lambda s, x: env.step(x[0], s, x[1]), state, steps)[1]

    return jax.jit(run)(jax.random.key(key), actions)


@pytest.mark.parametrize(
    "physics", ["c", *(pytest.param(x, marks=pytest.mark.slow) for x in ("mjx", "warp"))]
)
def test_a_state_delays_actions_and_rewards_the_command_that_was_seen(physics):
    env = envs.make(DELAYED, physics=physics)
    first, steps = unroll(env, jnp.array([[1.0], [-0.5], [0.25], [0.0]]))
    np.testing.assert_allclose(steps.observation["speed"][:, 0], [0, 1, 0.5, 0.75], atol=1e-6)
    commands = np.append(first["command"], steps.observation["command"])
    assert len(set(commands.tolist())) == 5
    np.testing.assert_array_equal(steps.reward_terms["old"], commands[:-1])
    np.testing.assert_allclose(steps.reward, commands[:-1] + np.array([0, 1, 0.5, 0.75]), 1e-6)
    np.testing.assert_array_equal(steps.metrics["age"], [1, 2, 3, 4])


def test_gradients_pass_through_the_state_and_the_control():
    env = envs.make(DELAYED).for_gradients()
    gradient = jax.grad(lambda actions: unroll(env, actions)[1].reward.sum())(jnp.zeros((4, 1)))
    np.testing.assert_allclose(gradient[:, 0], [3, 2, 1, 0], atol=1e-4)


def test_the_state_has_random_numbers_of_its_own():
    task = dataclasses.replace(
        DELAYED,
        start=lambda key, model: {"qvel": jax.random.uniform(key, (1,))},
        chance_reward=lambda key, after: jax.random.uniform(key),
    )
    first, steps = unroll(envs.make(task), jnp.zeros((2, 1)))
    assert first["speed"][0] != first["command"]
    assert (steps.reward_terms["chance_reward"] != steps.observation["command"]).all()
    np.testing.assert_allclose(steps.reward, sum(steps.reward_terms.values()), 1e-6)


def test_a_perturbation_pushes_and_moves_a_target_before_the_step():
    def perturb(physics):
        kick = 2.0 * (physics.state["age"] == 1)
        return {"qvel": physics.qvel + kick, "mocap_pos": physics.mocap_pos + 1}

    task = dataclasses.replace(
        DELAYED,
        perturb=perturb,
        observe=lambda physics: jnp.array([physics.qpos[0], physics.body("goal").xpos[2]]),
    )
    seen = unroll(envs.make(task), jnp.zeros((3, 1)))[1].observation
    np.testing.assert_allclose(seen, [[0, 1], [0.2, 2], [0.4, 3]], atol=1e-6)


def test_discrete_actions_can_choose_controls():
    task = envs.MujocoTask(
        name="BangBang",
        model=MODEL,
        start=DELAYED.start,
        action_space=jaxrl.Discrete(size=3),
        control=lambda physics, action: jnp.array([[-10.0], [0.0], [20.0]])[action],
        reward=lambda before, action, after: after.qvel[0],
    )
    steps = unroll(envs.make(task), jnp.array([2, 0, 1]))[1]
    np.testing.assert_allclose(steps.reward, [2, 1, 1], 1e-6)
    assert not steps.reward_terms


@pytest.mark.parametrize(
    ("name", "edited"),
    [
        ("init_state", lambda key, physics: init_state(key, physics) | {"age": 1}),
        ("update_state", lambda *x: update_state(*x) | {"queued": -x[2]}),
        ("control", lambda physics, action: 11 * physics.state["queued"]),
        ("perturb", lambda physics: {"qvel": physics.qvel / 2}),
        ("metrics", lambda before, action, after: {"age": before.state["age"]}),
    ],
)
def test_an_edit_of_any_function_changes_the_trace(name, edited):
    tasks = DELAYED, dataclasses.replace(DELAYED, **{name: edited})
    found = comparison.task_changes(*(fingerprints.of_task(envs.make(x)) for x in tasks))
    assert "computes something else" in found[-1]


@pytest.mark.parametrize("hazard", [None, lambda key, after: -jax.random.uniform(key)])
def test_a_task_is_traced_in_the_form_that_stored_runs_hold(hazard):
    task = envs.MujocoTask(
        name="Plain",
        model=MODEL,
        reward=lambda before, action, after: after.qvel[0] - action[0],
        chance_reward=hazard,
        control=lambda physics, action: action,
        action_space=UNIT,
    )
    function, arguments = envs.make(task)._behaviour_trace()

    def stored(key, before, action, after):
        old, new = envs.Physics(MODEL, before), envs.Physics(MODEL, after)
        return {
            "observation": task.observe(new),
            "reward": (task.reward(old, action, new), hazard and hazard(key, new)),
            "terminated": task.terminated(new),
        }

    now, then = (trace_digests(x, *arguments)[0] for x in (function, stored))
    assert {name: now[name] for name in then} == then
    assert now.keys() - then.keys() == {"start", "control"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init_state": None}, "needs an `init_state`"),
        ({"init_state": None, "update_state": None}, "`physics.state` exists only once"),
        (
            {"init_state": lambda key, physics: {"mode": "trot"}},
            "`init_state`.* must return arrays",
        ),
        (
            {"init_state": lambda key: {}},
            r"`init_state` of Delayed must be a function of \(key, ph",
        ),
        ({"update_state": lambda *x: {"age": 0}}, "`update_state`.* changes its structure"),
        ({"update_state": lambda *x: update_state(*x) | {"age": 0.5}}, "age changes from int32"),
        ({"update_state": lambda *x: None}, "`update_state`.* changes its structure"),
        ({"action_space": None}, "needs an `action_space`"),
        ({"control": None}, "needs a `control`"),
        ({"control": lambda physics, action: action[0]}, r"`control`.* shape \(1,\), not of shape"),
        ({"perturb": lambda physics: physics.qvel}, "`perturb` of Delayed must return a dict"),
        ({"perturb": lambda physics: {"qvell": 0}}, "Did you mean qvel"),
        ({"perturb": lambda physics: {"qvel": jnp.zeros(2)}}, r"qvel from `perturb`.* \(1,\)"),
        ({"reward": lambda *x: {"a": x[2].qvel}}, r"'a' must be a scalar, not an array of shape"),
        ({"reward": lambda *x: {}}, "returned no terms"),
        ({"reward": 1.0}, "`reward` of Delayed must be a function"),
        ({"chance_reward": lambda key, after: {"old": 0.0}}, "'old', which `reward` has too"),
        ({"metrics": lambda *x: 1.0}, "`metrics` of Delayed must be a dict"),
        ({"metrics": lambda *x: {"=1+1": 0.0}}, "has the name '=1"),
        ({"metrics": lambda *x: {"a": {"b": 0.0}}}, "'a' must be a scalar, not dict"),
        ({"privileged_keys": "speed"}, "must be a sequence"),
        ({"privileged_keys": ("sped",)}, "Did you mean speed"),
        ({"privileged_keys": ("speed", "command")}, "no actor can see"),
        ({"privileged_keys": ("a",), "observe": lambda physics: physics.qpos}, "must be a dict"),
    ],
)
def test_a_bad_function_is_named_when_the_task_is_made(changes, message):
    with pytest.raises(ConfigError, match=message):
        envs.make(dataclasses.replace(DELAYED, **changes))
