"""The counting of waits. A CPU's optimised HLO marks loops and branches as a GPU's does."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from jaxrl.core import hardware, host_waits
from jaxrl.rl import collector
from tests.core.test_host_waits import POLICY, Settling
from tests.gpu_compile import results
from tests.gpu_compile.waits import find_waits


def waits_of(function, *arguments, **options):
    return find_waits(jax.jit(function).lower(*arguments).compile().as_text(), **options)


def counted(*arguments, **options):
    return sorted((x.kind, x.times, x.is_at_every_turn) for x in waits_of(*arguments, **options))


def branch(x):
    return jax.lax.cond(x > 0, jnp.sin, jnp.cos, x)


def repeat(times, function, x):
    return jax.lax.fori_loop(0, times, lambda _, x: function(x), x)


def test_a_loop_of_known_length_waits_only_for_what_is_in_it():
    assert counted(lambda x: repeat(5, jnp.sin, x), 1.0) == []
    assert counted(branch, 1.0) == [("conditional", 1, False)]
    (wait,) = waits_of(lambda x: repeat(3, lambda x: repeat(5, branch, x), x), 1.0)
    assert (wait.times, wait.is_at_every_turn) == (15, True)
    assert wait.source == "gpu_compile/test_waits.py:branch"


def test_a_loop_of_unknown_length_waits_at_every_turn_unless_it_is_the_runners():
    def loops(outer, inner, x):
        return repeat(outer, lambda x: repeat(inner, jnp.sin, branch(x)), x)

    assert counted(loops, 2, 2, 1.0) == [("conditional", 1, True), *[("loop", 2, True)] * 2]
    in_one_turn = [("conditional", 1, False), ("loop", 1, False), ("loop", 2, True)]
    assert counted(loops, 2, 2, 1.0, in_one_turn=True) == in_one_turn


def test_stated_turns_count_for_that_loop_alone():
    def blocks(times, x):
        with host_waits.usual_turns(4):
            return repeat(times, lambda x: repeat(times, jnp.sin, branch(x)), x)

    assert counted(blocks, 2, 1.0) == [
        ("conditional", 4, False),
        ("loop", 5, False),
        ("loop", 8, True),
    ]


def test_a_callback_inside_a_branch_is_found():
    def call(x):
        return jax.lax.cond(x > 0, lambda: jax.pure_callback(abs, x, x), lambda: x)

    found = counted(lambda x: repeat(3, call, x), jnp.float32(1))
    assert found == [("callback", 3, True), ("conditional", 3, True)]


def judged(waits=(), steps=16, device_bytes=10**9):
    training = {"steps": steps, "waits": list(map(dataclasses.asdict, waits))}
    memory = {"device_bytes": device_bytes, "planned_bytes": 10**9}
    parts = {"training": training, "evaluation": {"steps": None, "waits": []}}
    return results.faults({"is_compiled": True, **memory, **parts})


@pytest.mark.parametrize(("platform", "times"), [("cpu", 16), ("gpu", 5)])
def test_the_collector_passes_only_with_its_branch_for_gpus(platform, times, monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: platform)
    env, key = Settling(episode_length=20), jax.random.key(0)
    slots = jax.eval_shape(lambda: collector.init_slots(key, env, POLICY, 2, stagger=True))
    waits = waits_of(lambda slots: collector.collect(key, env, POLICY, slots, 16), slots)
    assert sum(wait.times for wait in waits) == times
    assert any("collector.py" in fault for fault in judged(waits)) == (platform == "cpu")


def test_a_low_plan_or_a_wait_for_each_step_fails():
    once = waits_of(branch, 1.0)
    assert judged(once) == []
    assert judged(once, steps=1) == ["Its training waits 1 times for each step."]
    assert judged(device_bytes=1_002_000_000) == ["It needs 1.002 GB, and the plan is 1 GB."]
