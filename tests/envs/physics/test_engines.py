import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from tests.envs.physics.states import GYMNASIUM, PLAYGROUND, batch_step, peak_contacts, visited
from tests.helpers import ROOT, start_python

slow = pytest.mark.slow
# One task for each model.
MODELS = [
    *("CartpoleSwingup", "PendulumSwingup", "AcrobotSwingup", "ReacherEasy", "FingerTurnHard"),
    *("FishSwim", "CheetahRun", "HopperStand", "WalkerWalk", "HumanoidRun", *GYMNASIUM),
    "Quadruped",
]


def errors_against_the_c_engine(name, physics):
    """For each state, the largest error of the observation and reward, relative to 1 + |value|."""
    state, actions, (_, expected) = visited(name)
    _, actual = batch_step(envs.make(name, physics=physics))(state, actions)
    ours, theirs = (
        np.column_stack([*jax.tree.leaves(x.observation), x.reward]) for x in (actual, expected)
    )
    errors = (np.abs(ours - theirs) / (1 + np.abs(theirs))).max(axis=1)
    print(name, physics, "percentiles 50, 90, 99, 100:", np.percentile(errors, [50, 90, 99, 100]))
    assert np.isfinite(errors).all()
    assert np.mean(actual.terminated == expected.terminated) >= 0.99
    return errors


@pytest.mark.parametrize(
    ("name", "physics"),
    [
        (MODELS[0], "mjx"),
        *(pytest.param(name, "mjx", marks=slow) for name in MODELS[1:]),
        *(pytest.param(name, "warp", marks=slow) for name in MODELS),
    ],
)
def test_engines_agree_on_one_step(name, physics):
    errors = errors_against_the_c_engine(name, physics)
    assert np.median(errors) < 1e-4
    assert np.mean(errors < 1e-3) >= 0.9


@pytest.mark.parametrize(
    "physics",
    [
        pytest.param("mjx", marks=pytest.mark.slow(optimized=False)),
        pytest.param("warp", marks=slow),
    ],
)
def test_resets_agree_and_divergence_is_reported_under_nested_vmaps(physics):
    env, reference = (envs.make("ReacherEasy", physics=name) for name in (physics, "c"))
    keys = jax.random.split(jax.random.key(0), (2, 3))
    state, observations = jax.jit(jax.vmap(jax.vmap(env.reset)))(keys)
    np.testing.assert_allclose(
        observations, jax.vmap(jax.vmap(reference.reset))(keys)[1], atol=1e-5
    )
    state.fields["qvel"] = state.fields["qvel"].at[1, 2].set(1e12)
    _, outcome = jax.vmap(batch_step(env))(state, jnp.zeros((2, 3, 2)))
    assert np.argwhere(np.isnan(outcome.reward)).tolist() == [[1, 2]]


@slow
@pytest.mark.parametrize("name", [*PLAYGROUND, *GYMNASIUM, "Quadruped"])
def test_warp_has_room_for_the_contacts_that_occur(name):
    assert peak_contacts(name) <= envs.make(name, physics="c").task.max_contacts


@pytest.mark.parametrize("name", envs.names())
def test_every_task_truncates_at_its_limit(name):
    env = envs.make(name, physics="c")
    is_box = isinstance(env.action_space, jaxrl.Box)
    action = jnp.zeros(env.action_space.size) if is_box else jnp.array(0)

    @jax.jit
    def last_two_steps(key):
        state = env.reset(key)[0].replace(steps=env.episode_length - 2)
        return jax.lax.scan(lambda s, _: env.step(key, s, action), state, length=2)[1]

    outcomes = last_two_steps(jax.random.key(0))
    ending, other = outcomes.truncated, outcomes.terminated
    if name == "CueRecall":  # Its last step is the answer, after which nothing is left to earn.
        ending, other = other, ending
    assert ending.tolist() == [False, True] and not other.any()


def test_mjx_multiplies_in_full_precision_and_needs_no_host():
    state, actions, _ = visited("CartpoleSwingup")
    traced = batch_step(envs.make("CartpoleSwingup", physics="mjx")).trace(state, actions)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert "callback" not in text


@slow
def test_mjx_does_not_hang_on_two_cores_with_an_integrator_that_factorises():
    script = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax
from tests.envs.physics.states import batch_step, envs, visited
state, actions, _ = visited("Quadruped")
step = batch_step(envs.make("Quadruped", physics="mjx"))
print(sum(int(jax.numpy.isfinite(step(state, actions)[1].reward).sum()) for _ in range(100)))
"""
    child = start_python("-c", script, cwd=ROOT)
    try:
        assert child.communicate(timeout=600)[0].splitlines()[-1] == str(100 * 256)
    finally:
        child.kill()
