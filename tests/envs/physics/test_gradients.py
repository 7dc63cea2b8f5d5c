"""Gradients through the engines, against central differences of float64 simulations."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.core.metrics import as_tallies
from jaxrl.envs.physics import finite_differences
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.envs.physics.mjx_gradients import differentiable
from tests.control.diffsim.test_short_horizon import TINY
from tests.envs.physics.states import batch_step, renamed_task, visited
from tests.envs.physics.test_dynamics import PUCK
from tests.toys import Clock

slow = pytest.mark.slow
STEPS = 5


def short_return(env):
    def total(actions, state):
        def step(state, action):
            state, outcome = env.step(None, state, action)
            return state, outcome.reward

        return jax.lax.scan(step, state, actions)[1].sum()

    return total


def starts_and_actions(name, count):
    """States from all over the first hundred random steps, most of them in contact."""
    state = jax.tree.map(lambda x: x[np.linspace(3, 99, count).astype(int)], visited(name)[0])
    space = envs.make(name, physics="c").action_space
    # A fish moves so little in five steps that differences of its return are mostly rounding.
    steps = 40 if name == "FishSwim" else STEPS
    unit = np.random.default_rng(1).uniform(-0.9, 0.9, (count, steps, space.size))
    return space.from_unit(unit).astype(np.float32), state


def widened(tree):
    return jax.tree.map(lambda x: x.astype(float) if x.dtype == np.float32 else x, tree)


def central_differences(env, actions, state, step=1e-6):
    with jax.enable_x64():
        actions, state = widened((actions, state))
        moves = step * np.eye(actions[0].size).reshape(-1, 1, *actions[0].shape)
        returns = jax.jit(jax.vmap(jax.vmap(short_return(env)), (0, None)))
        up, down = (np.asarray(returns(actions + sign * moves, state)) for sign in (1, -1))
    return ((up - down) / (2 * step)).T.reshape(actions.shape)


def gradients(env, actions, state):
    return np.asarray(jax.jit(jax.vmap(jax.grad(short_return(env))))(actions, state))


def relative_errors(actual, expected):
    """For each start whose return depends on the actions at all."""
    norm = lambda x: np.linalg.norm(x.reshape(len(x), -1), axis=1)  # noqa: E731
    matters = norm(expected) > 1e-6
    assert matters.mean() >= 0.25 and norm(actual)[~matters].max(initial=0) < 1e-5
    errors = norm(actual - expected)[matters] / norm(expected)[matters]
    print("percentiles 50, 90, 100:", np.percentile(errors, [50, 90, 100]))
    return errors


@pytest.mark.parametrize(
    "name",
    [
        *("CheetahRun", "Hopper-v5", pytest.param("WalkerWalk", marks=slow)),
        *(pytest.param(x, marks=slow) for x in ("CartpoleSwingup", "FishSwim", "HumanoidRun")),
        *(pytest.param(x, marks=slow) for x in ("Ant-v5", "Humanoid-v5", "Reacher-v5")),
    ],
)
def test_the_c_engines_gradient_of_a_return_matches_central_differences(name):
    env, (actions, state) = envs.make(name, physics="c"), starts_and_actions(name, 24)
    expected = central_differences(env, actions, state)
    with jax.enable_x64():
        in_float64 = relative_errors(gradients(env, *widened((actions, state))), expected)
    as_trained = relative_errors(gradients(env, actions, state), expected)
    assert np.median(in_float64) < 1e-4 and np.percentile(in_float64, 90) < 1e-3
    assert np.median(as_trained) < 1e-4 and np.percentile(as_trained, 90) < 1e-2


def test_the_warm_start_is_part_of_the_walkers_gradient():
    env, (actions, state) = envs.make("WalkerWalk"), starts_and_actions("WalkerWalk", 24)

    def step(key, state, action):
        fixed = jax.lax.stop_gradient(state.fields["qacc_warmstart"])
        return env.step(key, state.replace(fields=state.fields | {"qacc_warmstart": fixed}), action)

    without = gradients(types.SimpleNamespace(step=step), actions, state)
    assert relative_errors(without, central_differences(env, actions, state)).max() > 0.01


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartpoleSwingup", {}),
        ("WalkerWalk", {}),
        ("Hopper-v5", {}),
        ("CheetahRun", {"solver_iterations": 1}),
    ],
)
def test_mjxs_gradient_of_a_return_matches_central_differences(name, options):
    env, (actions, state) = envs.make(name, physics="mjx", **options), starts_and_actions(name, 8)
    # The C engine is no reference here: where a solver stops early, the two engines differ.
    with jax.enable_x64():
        reference = envs.make(renamed_task(name), physics="mjx", **options)
    assert env.describe() | {"name": reference.name} == reference.describe()
    expected = central_differences(reference, actions, state)
    errors = relative_errors(gradients(env, actions, state), expected)
    assert np.median(errors) < 1e-3 and np.percentile(errors, 75) < 1e-2


def test_the_cheetahs_gradient_is_right_at_rest_on_the_ground():
    task = dataclasses.replace(renamed_task("CheetahRun"), reward=lambda _, a, x: x.sensordata[0])
    assert_right_at_rest(task, "c")


@pytest.mark.parametrize(
    ("physics", "integrator", "options"),
    [
        ("c", "Euler", {}),
        ("c", "RK4", {}),
        pytest.param("mjx", "Euler", {}, marks=slow),
        pytest.param("mjx", "RK4", {"solver": "cg"}, marks=slow),
        pytest.param("mjx", "implicitfast", {"solver_iterations": 1}, marks=slow),
    ],
)
def test_a_solver_that_starts_converged_still_feels_the_controls(physics, integrator, options):
    model = mujoco.MjModel.from_xml_string(f"""
    <mujoco><option integrator="{integrator}"/><worldbody><geom type="plane" size="1 1 1"/>
      <body pos="0 0 .1"><geom size=".1" mass="1"/><site name="skin" size=".11"/>
        <joint name="x" type="slide" axis="1 0 0"/><joint name="z" type="slide"/>
        <joint axis="0 1 0" damping=".01"/>
    </body></worldbody><sensor><touch site="skin"/></sensor><actuator>
      <motor joint="x" ctrlrange="-1 1"/><motor joint="z" ctrlrange="-1 1" gear=".01"/>
    </actuator></mujoco>""")
    task = envs.MujocoTask(
        name="Ball",
        model=model,
        start=lambda key, model: {},
        reward=lambda before, action, after: after.qvel[0] + after.sensordata[0],
    )
    assert_right_at_rest(task, physics, **options)


def assert_right_at_rest(task, physics, **options):
    reference = envs.make(task, physics="c")
    state, _ = jax.vmap(reference.reset)(jax.random.split(jax.random.key(0), 2))
    actions, step = np.zeros((2, STEPS, reference.action_space.size), "f"), batch_step(reference)
    for _ in range(500):
        state, _ = step(state, actions[:, 0])
    assert abs(state.fields["qvel"]).max() < 0.01
    actual = gradients(envs.make(task, physics=physics, **options), actions, state)
    expected = central_differences(reference, actions, state, step=1e-3)
    assert relative_errors(actual, expected).max() < 0.02


def test_a_control_at_either_bound_has_the_gradient_from_inside():
    task = dataclasses.replace(renamed_task("CartpoleSwingup"), reward=lambda _, a, x: x.qvel[0])
    env = envs.make(task, physics="c")
    state = env.reset(jax.random.key(0))[0]
    slope = jax.vmap(jax.grad(lambda action: env.step(None, state, action)[1].reward))
    low, middle, high, beyond = slope(jnp.array([[-1.0], [0.0], [1.0], [1.5]]))[:, 0]
    assert middle > 0.05 and beyond == 0
    np.testing.assert_allclose([low, high], middle, rtol=1e-4)


def test_only_the_inputs_that_vary_are_simulated_again(monkeypatch):
    env, counts = envs.make(renamed_task("ReacherEasy"), physics="c"), []

    def counted(*arguments, columns, **options):
        counts.append(len(columns))
        return finite_differences.pull_back_through_solver(*arguments, columns=columns, **options)

    monkeypatch.setattr("jaxrl.envs.physics.c_engine.pull_back_through_solver", counted)
    state = env.reset(jax.random.key(0))[0]

    def distance(actions, target):
        start = state.replace(fields=state.fields | {"mocap_pos": target})
        end = jax.lax.scan(lambda s, action: (env.step(None, s, action)[0], ()), start, actions)[0]
        return env.view(end).geom("target").xpos[0] - env.view(end).geom("finger").xpos[0]

    arguments = jnp.ones((2, 2)) / 2, state.fields["mocap_pos"]
    assert np.any(jax.grad(distance)(*arguments))
    by_target = jax.grad(distance, (0, 1))(*arguments)[1]
    np.testing.assert_allclose(by_target, [[1, 0, 0]], atol=1e-5)
    assert counts == [8, 8, 11, 11]  # Two each of ctrl, qpos, qvel and warm start; then the target.


def test_steps_that_vary_different_inputs_keep_their_own_gradients():
    env = envs.make(PUCK, physics="c")
    start = env.reset(jax.random.key(0))[0]

    def speed(force, steps):
        state = env.step(None, start, force)[0]
        for _ in range(steps):
            state = env.step(None, state, jnp.zeros(1))[0]
        return state.fields["qvel"][0]

    for steps in (1, 0):
        slope = jax.jit(jax.grad(speed), static_argnums=1)(jnp.ones(1), steps)
        np.testing.assert_allclose(slope, [0.01 / 4], rtol=1e-5)


def test_differences_in_pieces_give_the_jacobian_and_keep_failures_apart(monkeypatch):
    monkeypatch.setattr(finite_differences, "_SIMULATIONS_AT_ONCE", 7)
    rng = np.random.default_rng(0)
    rows, matrix, cotangents = (rng.normal(size=shape) for shape in ((5, 4), (4, 3), (5, 3)))
    rows[[1, 2], 0], cotangents[2] = np.nan, 0

    def simulate(rows, active):
        assert len(rows) <= 7 and np.isfinite(rows[active]).all()
        return np.where(active[:, None], np.sin(rows) @ matrix, np.nan)

    actual, _ = finite_differences.pull_back(
        simulate, rows, cotangents, columns=np.array([1, 3]), centers=np.zeros(4)
    )
    expected = (np.cos(rows) * (cotangents @ matrix.T))[:, [1, 3]]
    expected[1] = np.nan
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_the_copying_route_for_other_devices_gives_the_same_gradient(monkeypatch):
    inputs = starts_and_actions("Hopper-v5", 3)
    expected = gradients(envs.make("Hopper-v5", physics="c"), *inputs)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    actual = gradients(envs.make(renamed_task("Hopper-v5"), physics="c"), *inputs)
    np.testing.assert_array_equal(actual, expected)


class Wasteful(Clock):
    """Each step has 10,000 intermediate values that its gradient depends on."""

    def reset(self, key):
        return jnp.ones(1), jnp.ones(1)

    def step(self, key, state, action):
        state = jnp.sin((state + action) * jnp.arange(1e4)).mean(keepdims=True)
        return state, jaxrl.TimeStep(observation=state, reward=state[0])


def bytes_kept_for_each_step(env):
    state = jax.eval_shape(env.reset, jax.random.key(0))[0]

    def kept(steps):
        actions = jnp.zeros((steps, env.action_space.size))
        backward = jax.eval_shape(
            lambda s: jax.vjp(lambda a: short_return(env)(a, s), actions)[1], state
        )
        return jaxrl.core.trees.size_in_bytes(backward)

    return (kept(20) - kept(10)) / 10


@pytest.mark.parametrize(
    ("physics", "options", "limit"),
    [
        ("c", {}, 300),
        pytest.param("mjx", {}, 20_000, marks=slow),
        pytest.param("mjx", {"solver_iterations": 1}, 300, marks=slow),
    ],
)
def test_the_backward_pass_keeps_little_of_a_step_of_ten_substeps(physics, options, limit):
    env = envs.make("WalkerWalk", physics=physics, **options).for_gradients()
    assert 0 < bytes_kept_for_each_step(env) < limit


def test_any_other_environment_is_rematerialised():
    assert bytes_kept_for_each_step(Wasteful().for_gradients()) < 100
    assert bytes_kept_for_each_step(Wasteful()) > 10_000


def doubled_until_large(x, shift):
    return jax.lax.while_loop(lambda x: x[0] < 9, lambda x: 2 * x + shift, x)


def test_a_jacobian_reverses_a_loop_of_unknown_length_and_drops_a_diverged_one():
    loop = differentiable(
        lambda f: {"x": jnp.sqrt(doubled_until_large(f["x"], f["shift"]))}, reversible=False
    )

    def total(fields):
        x = loop(fields)["x"]
        return jnp.where(jnp.isfinite(x), x, 0).sum()

    found = jax.vmap(jax.grad(total))({"x": jnp.array([[1.0], [np.nan]]), "shift": jnp.ones(2)})
    slope = 0.5 / np.sqrt(15)  # Three doublings give 8 x + 7 shift.
    np.testing.assert_allclose(found["x"], [[8 * slope], [0]], rtol=1e-6)
    np.testing.assert_allclose(found["shift"], [7 * slope, 0], rtol=1e-6)


@pytest.mark.slow(optimized=False)
def test_a_simulation_that_diverges_in_training_costs_only_its_own_step():
    env, key = envs.make("CartpoleSwingup", physics="c"), jax.random.key(0)
    shac = jaxrl.SHAC(**TINY)

    @jax.jit
    @jax.vmap
    def first_step(speed):
        state = shac.init(key, env)
        fields = state.slots.episode.env_state.fields
        fields["qvel"] = fields["qvel"].at[3].add(speed)
        return as_tallies(shac.step(key, env, state, 0)[1])

    metrics = first_step(jnp.array([0.0, 1e12]))
    assert list(metrics["nonfinite/transitions"].count) == [0, 1]
    assert list(metrics["nonfinite/updates"].count) == [0, 0]
    assert np.all(metrics["gradient_norm/return"].total > 0)


class Looping(Wasteful):
    def step(self, key, state, action):
        state = doubled_until_large(state, action)
        return state, jaxrl.TimeStep(observation=state, reward=0.0)


def test_what_cannot_be_differentiated_is_refused_with_its_remedy():
    with pytest.raises(jaxrl.ConfigError, match=r"cannot differentiate Looping.step.*`scan`"):
        jaxrl.train(jaxrl.SHAC(), Looping(), steps=1)
    task = dataclasses.replace(
        renamed_task("CartpoleBalance"), observe=lambda x: doubled_until_large(x.qpos, 1.0)
    )
    with pytest.raises(
        jaxrl.ConfigError, match=r"cannot differentiate `reward`, `observe` or .* of Copy"
    ):
        jaxrl.train(jaxrl.SHAC(), envs.make(task, physics="c"), steps=1)
    with pytest.raises(jaxrl.ConfigError, match="RFO needs continuous actions"):
        jaxrl.train(jaxrl.RFO(), envs.make("CartPole-v1"), steps=1)


@slow
def test_warp_is_refused_with_its_remedy():
    with pytest.raises(jaxrl.ConfigError, match=r"no gradients.*physics=mjx"):
        jaxrl.train(jaxrl.RFO(), envs.make("CartpoleBalance", physics="warp"), steps=1)
    jaxrl.RFO().check(envs.make("Humanoid-v5", physics="mjx"))


def test_auto_passes_over_warp_for_gradients(monkeypatch):
    client = types.SimpleNamespace(platform_version="cuda 12")
    monkeypatch.setattr(
        jax, "local_devices", lambda: [types.SimpleNamespace(platform="gpu", client=client)]
    )
    assert resolve_engine("auto", gradients=True) == "mjx"
    assert resolve_engine("warp", gradients=True) == "warp"


def test_solver_options_change_the_model_and_the_record_only_when_given():
    own, changed = (
        envs.make("Hopper-v5", physics="c", **options)
        for options in ({}, {"solver": "cg", "solver_iterations": 3})
    )
    assert (own.model.opt.iterations, changed.model.opt.iterations) == (100, 3)
    assert (own.describe()["solver"], changed.describe()["solver"]) == ("NEWTON", "CG")
    assert "solver_changes" not in own.describe()
    assert changed.describe()["solver_changes"] == {"solver": "cg", "solver_iterations": 3}
    for task, options, cause in [
        ("Hopper-v5", {"solver": "Newtn"}, "newton"),
        ("Hopper-v5", {"solver_iterations": 0}, "solver_iterations"),
        ("Hopper-v5", {"solver": "pgs", "physics": "mjx"}, "no PGS"),
        ("Pendulum-v1", {"solver": "cg"}, "no solver"),
    ]:
        with pytest.raises(jaxrl.ConfigError, match=cause):
            envs.make(task, **options)
