from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mujoco.batch import Batch

from jaxrl import envs
from jaxrl.rl import collector
from tests.envs.physics.states import batch_step, renamed_task, visited
from tests.helpers import assert_trees_equal, cpu_only, run_python
from tests.toys import Constant

# The second reads contact forces, which take another route through the engine.
BOTH_ROUTES = ["HopperStand", "Ant-v5"]


@pytest.fixture
def engine_calls(monkeypatch):
    """The simulations and substeps of each call to MuJoCo."""
    calls, step = [], Batch.step

    def counting_step(batch, ids, nstep):
        calls.append((batch.nsim if ids is None else len(ids), nstep))
        step(batch, ids, nstep)

    monkeypatch.setattr(Batch, "step", counting_step)
    return calls


@pytest.mark.parametrize("name", BOTH_ROUTES)
@pytest.mark.parametrize(
    ("field", "value"), [("qvel", np.nan), ("qpos", np.inf), ("qvel", 1e12), ("qvel", 9e9)]
)
def test_divergence_is_reported_and_spares_the_other_simulations(name, field, value):
    state, actions, healthy = visited(name)
    step = batch_step(envs.make(name, physics="c"))
    corrupted = jax.tree.map(np.copy, state)
    corrupted.fields[field][7, 3:] = value
    after = jax.device_get(step(corrupted, actions))
    assert np.isnan(after[1].reward[7]) and after[1].terminated[7]
    others = jax.tree.map(lambda x: np.delete(x, 7, axis=0), (after, healthy))
    assert_trees_equal(*others)
    assert_trees_equal(step(state, actions), healthy)


def test_the_collector_counts_a_divergence_and_starts_a_new_episode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, policy = envs.make("HopperStand", physics="c"), Constant(action=jnp.zeros(4))
    slots = collector.init_slots(jax.random.key(0), env, policy, 4, stagger=False)
    fields = slots.episode.env_state.fields
    fields["qvel"] = fields["qvel"].at[2].set(1e12)
    slots, _, metrics = collector.collect(jax.random.key(0), env, policy, slots, 3)
    assert metrics["nonfinite/transitions"].count == 1
    assert slots.episode.env_state.steps.tolist() == [3, 3, 2, 3]
    assert not list(tmp_path.iterdir())


def test_one_call_steps_all_seeds_and_only_used_starts_are_simulated(engine_calls):
    env, policy = envs.make("CheetahRun", physics="c"), Constant(action=jnp.zeros(6))

    def run(key, time_limits):
        slots = collector.init_slots(key, env, policy, 4, stagger=False)
        slots = slots.replace(episode=slots.episode.replace(time_limit=time_limits))
        slots, first, _ = collector.collect(key, env, policy, slots, 10)
        limits = jnp.where(time_limits == 3, 9, 1000)
        slots = slots.replace(episode=slots.episode.replace(time_limit=limits))
        return first.ended.sum() + collector.collect(key, env, policy, slots, 10)[1].ended.sum()

    # EnvSlot 0 of the first seed ends twice, slot 1 of the second once, and no other slot ends.
    time_limits = jnp.array([[3, 1000, 1000, 1000], [1000, 6, 1000, 1000]])
    endings = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0)), time_limits)
    assert endings.tolist() == [2, 1]
    assert [size for size, substeps in engine_calls if substeps == 1] == [8] * 20
    # The first starts, a next one for every slot, then replacements for the two that were used.
    assert [size for size, substeps in engine_calls if substeps == 200] == [8, 8, 2]


@pytest.mark.parametrize("name", BOTH_ROUTES)
def test_concurrent_calls_do_not_share_a_simulator(name):
    state, actions, _ = visited(name)
    step = batch_step(envs.make(name, physics="c"))
    variants = [actions * scale for scale in np.linspace(-1, 1, 8, dtype=np.float32)]
    expected = [jax.device_get(step(state, one)) for one in variants]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda one: jax.device_get(step(state, one)), variants))
    assert_trees_equal(actual, expected)


@pytest.mark.slow(optimized=False)
@cpu_only
def test_four_devices_under_shard_map_give_the_bits_of_one():
    script = """
import jax
jax.config.update("jax_num_cpu_devices", 4)
from jaxrl import envs
from tests.envs.physics.states import batch_step, visited
from tests.helpers import assert_trees_equal

state, actions, (expected, _) = visited("HopperStand")
mesh = jax.make_mesh((4,), ("runs",), (jax.sharding.AxisType.Auto,))
rows, step = jax.P("runs"), batch_step(envs.make("HopperStand"))
sharded = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False))
for _ in range(20):
    actual, _ = sharded(state, actions)
    assert_trees_equal(actual, expected)
print(len(actual.steps.devices()))
"""
    assert run_python("-c", script).strip() == "4"


def test_the_copying_route_for_other_devices_gives_the_same_bits(monkeypatch):
    state, actions, expected = visited("HopperStand")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    step = batch_step(envs.make(renamed_task("HopperStand"), physics="c"))
    assert "pure_callback" in str(jax.make_jaxpr(step)(state, actions))
    assert_trees_equal(step(state, actions), expected)
