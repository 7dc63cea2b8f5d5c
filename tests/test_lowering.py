"""Every algorithm's accelerator preset lowers for CUDA and TPUs, and never calls the host."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from jaxrl import envs
from jaxrl.core import hardware
from jaxrl.envs import factory
from jaxrl.experiments import preset
from jaxrl.experiments.presets import ALGORITHMS

TASKS = {
    "control": "CartpoleSwingup",
    "mean_field": "ClassicBeachBar",
    "tabular": "CraterWalk",
    "text": "Arithmetic",
    "dco": "Facts",
    "dqn": "CartPole-v1",
}
# Their rewards, environments or readers of text are Python, so the runner steps them from Python.
READ_TEXT = (
    *("agreement_penalty", "bcr", "copro", "multi_turn", "sampo", "tsrl", "pretrain"),
    *("gradient_ascent", "leak_attack", "self_rewarding", "temporal_sr", "unlearning"),
)
QUICK = {"ppo": "Pendulum-v1", "cvar_q": "CraterWalk"}


@functools.cache
def problem_on(platform, task, physics, pixels):
    """Made anew for each platform, because JAX would reuse what it traced for another."""
    factory._shared.cache_clear()
    return envs.make(task, physics=physics, pixels=pixels and pixels.replace(renderer="jax"))


@pytest.fixture(scope="module", params=["cuda", "tpu"])
def platform(request):
    """Code that chooses by the device takes the accelerator's branch."""
    with hardware.targeting({"cuda": "gpu"}.get(request.param, "tpu")):
        yield request.param
    factory._shared.cache_clear()


def host_calls(name, task, platform, physics="mjx"):
    found = preset(name, task, hardware="accelerator")
    algorithm, problem = found.algorithm, problem_on(platform, task, physics, found.pixels)
    problem = envs.make(task, levels=(1, 2)) if name == "gas" else problem
    assert algorithm.is_compiled(problem)
    keys = jax.random.split(jax.random.key(0), 2)
    states = jax.eval_shape(jax.vmap(lambda key: algorithm.init(key, problem)), keys)
    step = jax.vmap(lambda key, state, n: algorithm.step(key, problem, state, n), (0, 0, None))
    traced = jax.jit(step).trace(keys, states, jnp.int32(0))
    if callbacks := re.findall(r"\w*callback\w*", str(traced.jaxpr)):
        return callbacks
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text
    return re.findall(r"callback|stablehlo\.(?:send|recv|infeed|outfeed)|@lapack", text)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *QUICK.items(),
        *(
            pytest.param(name, TASKS.get(name, TASKS[entry.family]), marks=pytest.mark.slow)
            for name, entry in ALGORITHMS.items()
            if name not in READ_TEXT and QUICK.get(name) != TASKS[entry.family]
        ),
    ],
)
def test_a_step_lowers_with_no_call_to_the_host(name, task, platform):
    assert host_calls(name, task, platform) == []


def test_the_c_engine_would_be_caught(platform):
    assert "pure_callback" in host_calls("ppo", "CartpoleSwingup", platform, physics="c")
