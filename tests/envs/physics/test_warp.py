import importlib.metadata
import itertools
import threading
import tomllib
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
import warp as wp
from packaging.requirements import Requirement

import jaxrl
from jaxrl import envs
from jaxrl.envs.physics import warp_calls, warp_room
from jaxrl.envs.physics.engine import make_engine, resolve_engine
from jaxrl.envs.physics.state import DERIVED_FIELDS, STATE_FIELDS, EngineOptions, default_fields
from jaxrl.runner.compile.program import compile_program
from jaxrl.runner.run.batch_trainer import BatchTrainer
from tests.control.ppo.test_ppo import SMALL
from tests.envs.physics.states import batch_step, visited
from tests.helpers import ROOT

slow = pytest.mark.slow
# At a height of 0 one foot touches the floor, and at -0.1 all thirteen do.
TABLE = f"""
<mujoco>
  <worldbody>
    <geom type="plane" size="5 5 1"/>
    <body>
      <joint name="height" type="slide" axis="0 0 1"/>
      <geom size=".1" pos="0 0 .099"/>
      {"".join(f'<geom size=".1" pos="{x} 0 .15"/>' for x in range(1, 13))}
    </body>
  </worldbody>
  <actuator><motor joint="height" ctrlrange="-1 1"/></actuator>
</mujoco>
"""


def table(max_contacts=2):
    task = envs.MujocoTask(
        name="Table",
        model=mujoco.MjModel.from_xml_string(TABLE),
        reward=lambda before, action, after: after.qpos[0],
        max_contacts=max_contacts,
        episode_length=4,
    )
    return envs.make(task, physics="warp")


def step_from(env, heights):
    state, _ = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), len(heights)))
    state.fields["qpos"] = jnp.array(heights, float)[:, None]
    return jax.device_get(batch_step(env)(state, jnp.zeros((len(heights), 1))))


def live_arrays():
    """The float arrays of the simulations that were stepped last."""
    recording = next(reversed(warp_calls._lanes[-1].recordings.values()))
    data = recording.workspace.stages["step"].args[1]
    arrays = [*vars(data).values(), *vars(data.efc).values(), *vars(data.contact).values()]
    arrays = [x.numpy() for x in arrays if isinstance(x, wp.array)]
    return data, [x for x in arrays if x.dtype == np.float32]


@slow
@pytest.mark.parametrize("trouble", [-0.1, np.nan])
def test_a_world_without_room_for_its_contacts_fails_alone(trouble):
    env = table()
    usual, _ = step_from(env, [0, 0, -0.01])
    state, outcome = step_from(env, [0, trouble, -0.01])
    assert np.isnan(outcome.reward).tolist() == outcome.terminated.tolist() == [False, True, False]
    np.testing.assert_array_equal(state.fields["qvel"][::2], usual.fields["qvel"][::2])
    assert (usual.fields["qvel"] > -9.81 * 0.002 + 1e-3).all()  # The floor holds them.


@slow
def test_with_enough_room_that_world_goes_on():
    assert np.isfinite(step_from(table(13), [0, -0.1, 0])[1].reward).all()


@slow
def test_a_batch_that_drops_contacts_is_never_passed_off_as_sound():
    assert np.isnan(step_from(table(), [-0.1] * 40 + [0])[1].reward).all()


def test_the_spare_room_for_contacts_does_not_grow_with_the_batch():
    model, pairs = mujoco.MjModel.from_xml_string(TABLE), np.array([[0, x] for x in range(1, 14)])
    sizes = [warp_room.pooled_contacts(model, pairs, 2, count) for count in (1, 3, 1000)]
    assert sizes == [13, 39, 16 * 13 + 984 * 2]


@slow
def test_only_a_failure_blanks_the_data():
    env = table()
    step_from(env, [0, 0, 0])
    data, _ = live_arrays()
    data.contact.pos.numpy()[-1] = 7
    step_from(env, [0, 0, 0])
    assert (data.contact.pos.numpy()[-1] == 7).all()
    step_from(env, [0, np.nan, 0])
    assert any(np.isnan(x).any() for x in live_arrays()[1])
    data.efc.J.numpy()[1, -1] = np.nan  # A row that no later step writes.
    step_from(env, [0, 0, 0])
    assert not any(np.isnan(x).any() for x in live_arrays()[1])


@slow
@pytest.mark.parametrize("name", ["HopperStand", "FingerTurnHard", "Humanoid-v5"])
def test_no_field_depends_on_earlier_steps(name):
    states, actions, _ = visited(name, 32)
    reference = envs.make(name, physics="c")
    defaults = default_fields(reference.model)
    fields = tuple(x for x in STATE_FIELDS + DERIVED_FIELDS if defaults[x].size)
    state = {x: states.fields[x] for x in STATE_FIELDS if x in fields}

    def new_simulator(physics="warp"):
        options = EngineOptions(fields, reference.task.max_contacts)
        engine = make_engine(physics, reference.model, options)
        simulate = jax.vmap(engine.simulate, (0, 0, None, None))
        return jax.jit(lambda x, n: simulate(x, jnp.array(actions), True, n), static_argnums=1)

    others, used = jax.tree.map(lambda x: x[::-1], state), new_simulator()
    for substeps in (0, 2):
        expected = new_simulator()(state, substeps)
        for factor in (1, 1e4, 1e30, np.nan):
            used(others | {"qvel": others["qvel"] * factor}, 2)["qvel"].block_until_ready()
            jax.tree.map(np.testing.assert_array_equal, used(state, substeps), expected)
    ours, theirs = used(state, 0), new_simulator("c")(state, 0)
    for field in set(fields) - {"qacc_warmstart", "cfrc_ext", "sensordata"}:
        np.testing.assert_allclose(ours[field], theirs[field], 1e-3, 1e-3, err_msg=field)


def compiled_step(env, *counts):
    step = env.step
    for _ in counts:
        step = jax.vmap(step, (None, 0, 0))
    example = jax.eval_shape(env.reset, jax.random.key(0))[0], jnp.zeros(env.action_space.size)
    arguments = jax.tree.map(lambda x: jnp.zeros((*counts, *x.shape), x.dtype), example)
    return jax.jit(step).lower(jax.random.key(0), *arguments).compile(), arguments


@slow
def test_the_memory_of_all_worlds_is_foreseen_and_freed(monkeypatch):
    monkeypatch.setattr(warp_calls, "_MEASURED_WORLDS", 100)
    env, device = table(), jax.devices("cpu")[0]
    program, arguments = compiled_step(env, 4, 100)
    memory, core = env.external_memory, wp.get_device("cpu").runtime.core
    foreseen = memory.needed([program.as_text()], device)
    with wp.ScopedMemoryTracker(print=False) as tracker:
        tracker.clear()
        jax.block_until_ready(program(jax.random.key(0), *arguments))
        taken = core.wp_alloc_tracker_get_peak_bytes()
        assert sum(x.nbytes for x in live_arrays()[1]) < taken <= foreseen < 1.5 * taken
        assert program.memory_analysis().temp_size_in_bytes < taken / 50
        memory.prepare([], device)
        assert core.wp_alloc_tracker_get_current_bytes() < taken / 50


def test_a_gpu_leaves_warp_what_xla_does_not_take(monkeypatch):
    gpu = fake_gpu(monkeypatch)
    gpu.memory_stats = lambda: {"bytes_limit": 60 * 10**9}
    assert warp_calls.WarpMemory().available(gpu) == 19 * 10**9


def doubler(count):
    numbers, doubled = wp.zeros(count), wp.zeros(2 * count)

    def double():
        for half in (0, count):
            wp.copy(doubled, numbers, dest_offset=half)

    return warp_calls.Workspace(inputs={"x": numbers}, outputs={"y": doubled}, stages={"a": double})


def doubled(x, size=None):
    outputs = {"y": jax.ShapeDtypeStruct((size or 2 * len(x),), jnp.float32)}
    return warp_calls.call(doubler, ["a"], {"x": x}, outputs)["y"]


def test_a_call_that_fails_raises_and_few_workspaces_are_kept():
    with pytest.raises(Exception, match="12 bytes do not fit"):
        doubled(np.ones(1, np.float32), size=3).block_until_ready()
    for count in range(1, 11):
        assert doubled(np.arange(count, dtype=np.float32)).tolist() == [*range(count)] * 2
    assert [count for _, count in warp_calls._lanes[-1].recordings] == [*range(3, 11)]


def run_on_gpu(ordinal, value, stream=None):
    x, y = np.full(1, value, np.float32), np.zeros(2, np.float32)
    call = warp_calls._Call(doubler, 1, ("a",), (("x", 4),), (("y", 8),))
    warp_calls._lane(ordinal).run(call, stream, [x.ctypes.data, y.ctypes.data])
    return y.tolist()


@pytest.fixture
def gpus_played_by_the_cpu(monkeypatch):
    monkeypatch.setattr(warp_calls, "_lanes", {})
    monkeypatch.setattr(wp, "get_cuda_device", lambda ordinal: wp.get_device("cpu"))


def test_work_goes_on_xlas_stream_and_ends_before_its_memory_is_reused(
    gpus_played_by_the_cpu, monkeypatch
):
    run_on_gpu(0, 1)
    events = []

    def noting(name):
        return lambda *arguments, stream: events.append((name, stream.cuda_stream))

    monkeypatch.setattr(wp, "Stream", lambda device, **handle: types.SimpleNamespace(**handle))
    monkeypatch.setattr(wp, "synchronize_stream", lambda x: events.append(("wait", x.cuda_stream)))
    monkeypatch.setattr(wp, "copy", noting("copy"))
    monkeypatch.setattr(wp, "capture_launch", noting("launch"))
    for stream in (5, 5, 6):
        run_on_gpu(0, 1, stream)
    warp_calls._lane(0).free([(doubler, 1)])
    on_5, on_6 = ([(name, x) for name in ("copy", "launch", "copy")] for x in (5, 6))
    assert events == [*on_5, *on_5, ("wait", 5), *on_6, ("wait", 6)]


def test_a_busy_device_holds_up_its_own_calls_only(gpus_played_by_the_cpu, monkeypatch):
    """The first launch waits, as one does when a GPU's queue is full."""
    assert [run_on_gpu(0, 9), run_on_gpu(1, 9)] == [[9, 9]] * 2
    launches, waiting, release = itertools.count(), threading.Event(), threading.Event()

    def launch(graph, stream, usual=wp.capture_launch):
        if next(launches) == 0:
            waiting.set()
            release.wait(20)
        usual(graph)

    monkeypatch.setattr(wp, "capture_launch", launch)
    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(run_on_gpu, 0, 1)
        assert waiting.wait(10)
        behind = pool.submit(run_on_gpu, 0, 2)
        try:
            assert pool.submit(run_on_gpu, 1, 3).result(10) == [3, 3] and not behind.done()
        finally:
            release.set()
    assert (first.result(), behind.result()) == ([1, 1], [2, 2])


def fake_gpu(monkeypatch, driver=(13, 0), toolkit=(13, 4), arch=90, reachable=True, pools=True):
    client = types.SimpleNamespace(platform_version="PJRT C API\ncuda 12080")
    device = types.SimpleNamespace(platform="gpu", client=client, local_hardware_id=3)
    card = types.SimpleNamespace(arch=arch, is_mempool_supported=pools, total_memory=80 * 10**9)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(wp, "get_cuda_driver_version", lambda: driver)
    monkeypatch.setattr(wp, "get_cuda_toolkit_version", lambda: toolkit)
    monkeypatch.setattr(wp, "is_cuda_available", lambda: reachable)
    monkeypatch.setattr(wp, "get_cuda_device", {3: card}.get)
    monkeypatch.setattr(wp, "get_cuda_supported_archs", lambda: [75, 80, 90])
    return device


@pytest.mark.parametrize("machine", [{}, {"driver": (12, 4), "toolkit": (12, 9), "arch": 75}])
def test_auto_picks_warp_where_it_runs(machine, monkeypatch):
    fake_gpu(monkeypatch, **machine)
    assert resolve_engine("auto") == "warp"


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"driver": (12, 8), "reachable": False}, "driver for CUDA 13.0, and this one is for 12.8"),
        ({"driver": (12, 2), "toolkit": (12, 9)}, "driver for CUDA 12.4"),
        ({"driver": None, "reachable": False}, "cannot reach"),
        ({"toolkit": None}, "with CUDA"),
        ({"arch": 70}, "capability 7.5, and this one has 7.0"),
        ({"pools": False}, "memory pools"),
    ],
)
def test_where_it_cannot_auto_picks_mjx_and_warp_is_refused(machine, reason, monkeypatch, caplog):
    fake_gpu(monkeypatch, **machine)
    assert resolve_engine("auto") == "mjx" and reason in caplog.text
    with pytest.raises(jaxrl.ConfigError, match=f"{reason}.*physics=mjx"):
        make_engine("warp", mujoco.MjModel.from_xml_string(TABLE), EngineOptions((), 2))


@pytest.mark.parametrize(
    ("platform", "version", "engine"),
    [("cpu", "cpu", "c"), ("gpu", "rocm 6", "mjx"), ("tpu", "", "mjx")],
)
def test_auto_picks_by_device(platform, version, engine, monkeypatch):
    device = fake_gpu(monkeypatch)
    device.platform, device.client.platform_version = platform, version
    assert resolve_engine("auto") == engine


@pytest.mark.parametrize("package", ["mujoco", "mujoco-mjx", "warp-lang"])
def test_packages_whose_private_parts_are_used_are_held_to_the_tested_series(package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {x.name: x.specifier for x in map(Requirement, project["dependencies"])}[package]
    major, minor = map(int, (installed := importlib.metadata.version(package)).split(".")[:2])
    assert installed in allowed and f"{major}.{minor + 1}" not in allowed


@slow
def test_frames_are_like_the_ray_casters_whatever_was_drawn_before():
    def camera(renderer):
        env = envs.make("CheetahRun", physics="c", pixels=envs.Pixels(renderer=renderer, size=32))
        return env, jax.jit(jax.vmap(env.draw))

    (env, draw), (_, draw_in_jax) = camera("warp"), camera("jax")
    state, _ = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 3))
    upright, fields = state.simulation, state.simulation.fields
    turned, lost = (
        upright.replace(fields=fields | {"qpos": fields["qpos"].at[:, 2].set(angles)})
        for angles in (jnp.array([0, 1, -1.5]), jnp.nan)
    )
    frames = np.array(draw(turned, state.discs), float)
    for other in (upright, lost):
        draw(other, state.discs).block_until_ready()
        np.testing.assert_array_equal(draw(turned, state.discs), frames)
    errors = abs(frames[:, None] - np.array(draw_in_jax(turned, state.discs))).mean((2, 3, 4))
    assert errors.argmin(axis=1).tolist() == [0, 1, 2] and errors.diagonal().max() < 15


@slow
def test_training_builds_every_graph_before_it_starts_and_prints_none(monkeypatch, capfd, tmp_path):
    """The second call continues the run, with its programs from the disk."""
    captures, at_start = [], []

    def capture(usual=wp.ScopedCapture):
        captures.append(usual())
        return captures[-1]

    def trainer(*arguments):
        at_start.append(len(captures))
        return BatchTrainer(*arguments)

    monkeypatch.setattr(wp, "ScopedCapture", capture)
    monkeypatch.setattr("jaxrl.runner.run.loop.BatchTrainer", trainer)
    env = table()
    for iterations in (1, 2):
        result = jaxrl.train(SMALL, env, iterations=iterations, workdir=tmp_path)
        assert 0 < at_start[-1] == len(captures) and result.runs[0].status == "ok"
        compile_program.cache_clear()
        jax.clear_caches()
        env.external_memory.prepare([], jax.devices("cpu")[0])
    assert at_start[1] > at_start[0] and "Module" not in "".join(capfd.readouterr())
    assert wp.config.log_level == wp.LOG_WARNING
