"""The C engine's calls by name, which let its programs into the disk cache."""

import ctypes
import gc
import operator
import signal

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from jaxrl.envs.physics import host_calls, xla_handlers
from jaxrl.envs.physics.c_engine import CEngine
from jaxrl.envs.physics.state import EngineOptions
from tests.helpers import cpu_only, run_python

pytestmark = cpu_only
BALL = """
<mujoco><option gravity="0 0 {gravity}" timestep="0.5"/><worldbody><body>
<joint name="z" type="slide"/><geom size="1" rgba="{red} 0 0 1"/></body></worldbody>
<actuator><motor joint="z" ctrlrange="-1 1"/></actuator></mujoco>
"""
STATE = {name: jnp.zeros(1) for name in ("qpos", "qvel")}


def ball(gravity=-8, red=1):
    return mujoco.MjModel.from_xml_string(BALL.format(gravity=gravity, red=red))


def falling(model, substeps=1):
    engine = CEngine(model, EngineOptions(("qpos", "qvel"), 0))
    fall = jax.jit(lambda x: engine.simulate(x, jnp.zeros(1), jnp.array(True), substeps)["qvel"][0])
    return fall.lower(STATE)


def test_only_models_with_the_same_bytes_share_a_handler():
    programs = [falling(ball()), falling(ball(-8.001)), falling(ball(red=0)), falling(ball(), 2)]
    assert len({one.as_text() for one in programs}) == 4
    assert falling(ball()).as_text() == programs[0].as_text()
    assert "callback" not in programs[0].as_text()
    speeds = [one.compile()(STATE) for one in programs]
    np.testing.assert_allclose(speeds, [-4, -4.0005, -4, -8], rtol=1e-6)


def test_editing_one_model_does_not_reach_its_twin():
    first = ball(-6)
    falling(first)
    first.opt.gravity[2] = 100
    assert falling(ball(-6)).compile()(STATE) == -3


def test_a_program_outlives_its_engine():
    fall = falling(ball(-2)).compile()
    fall(STATE).block_until_ready()
    jax.clear_caches()
    gc.collect()
    assert fall(STATE) == -1


def test_an_exception_becomes_the_programs_error_and_the_next_call_works():
    def halve(output, x):
        if x[0] < 0:
            raise ValueError("négative")
        output[...] = x / 2

    result = jax.ShapeDtypeStruct((1,), jnp.float32)
    call = jax.jit(lambda x: host_calls.call_on_host("halve", halve, result, x))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ValueError: négative"):
        call(-jnp.ones(1)).block_until_ready()
    assert call(jnp.ones(1)) == 0.5


@pytest.mark.usefixtures("ctrl_c_enabled")
def test_a_ctrl_c_that_is_pending_when_the_call_begins_is_an_error_and_no_crash():
    class Handler:
        def answer(self, frame):
            pass

        def failure(self, error):
            return 7 if isinstance(error, KeyboardInterrupt) else 1

    callback = xla_handlers._Callback(xla_handlers._Uninterruptible(Handler()))
    frame = ctypes.pointer(xla_handlers._Frame())
    # `map` makes both calls from C, as XLA would, so Python sees the signal only in the second.
    calls = [getattr(ctypes.CDLL(None), "raise"), callback], [signal.SIGINT.value, frame]
    assert list(map(operator.call, *calls)) == [0, 7]
    assert callback(frame) is None


@pytest.mark.slow(optimized=False)
def test_a_process_may_end_while_the_engine_is_stepping():
    script = """
import jax, jax.numpy as jnp
from jaxrl import envs
env, key = envs.make("CartpoleBalance"), jax.random.key(0)
step = lambda state, _: (env.step(key, state, jnp.zeros(1))[0], None)
jax.jit(lambda: jax.lax.scan(step, env.reset(key)[0], length=30_000)[0])()
print("sent")
"""
    assert run_python("-c", script) == "sent\n"
