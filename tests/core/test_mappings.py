"""A process that compiles without end does not run out of memory mappings."""

import math
from pathlib import Path
from unittest import mock

import jax
import pytest
from jax._src import dispatch as jax_dispatch

from jaxrl.core import mappings
from jaxrl.runner.compile.program import compile_program
from tests.helpers import cpu_only, start_python

LIMIT = Path("/proc/sys/vm/max_map_count")
pytestmark = [
    cpu_only,
    pytest.mark.skipif(
        not LIMIT.exists() or int(LIMIT.read_text()) > 300_000, reason="The limit is out of reach."
    ),
]

# Mappings that cannot be freed stand for the hours of work that would take most of the limit.
NEARLY_FULL = """
import mmap, resource, jax, jax.numpy as jnp, numpy as np, jaxrl
from jaxrl import mappings
from tests.toys import Nothing, Walk
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
jax.config.update("jax_enable_compilation_cache", False)
jaxrl.train(Walk(), Nothing(), iterations=1, progress=False)
held = [mmap.mmap(-1, 1) for _ in range({limit} - {room} - mappings._count())]

@jax.jit
def kernels(x, times):
    for index in range(40):
        x = jax.lax.fori_loop(0, times, lambda _, x: x + 1, jnp.append(x, 0))
    return x[0]
"""
MANY_SHAPES = "for size in range(1, 20): assert kernels(np.ones(100 * size), 1) == 41"
LONG_SWEEP = """
result = jaxrl.train(Walk(), Nothing(), iterations=2, sweep={"size": range(4, 24)}, progress=False)
assert [run.status for run in result.runs] == ["ok"] * 20
"""
UNGUARDED = "mappings._Guard._make_room = lambda guard: None\n"


def run(work, room=2200):
    process = start_python(
        "-c", NEARLY_FULL.format(limit=LIMIT.read_text().strip(), room=room) + work
    )
    errors = process.communicate()[1]
    return process.returncode, errors


def test_programs_are_freed_before_the_next_is_compiled(monkeypatch):
    cleared = mock.Mock()
    assert mappings._caches == [jax.clear_caches, compile_program.cache_clear]
    monkeypatch.setattr(mappings, "_caches", [cleared])
    monkeypatch.setattr(mappings, "_MAX_SHARE_OF_TIME_COUNTING", math.inf)
    # Far from the limit, near it, after freeing little, and too soon to try again.
    counts = [1_000, 46_000, 40_000, 46_000]
    monkeypatch.setattr(mappings, "_count", mock.Mock(side_effect=counts))
    guard = mappings._Guard(65_530)
    for calls in (0, 1, 1):
        guard(jax_dispatch.BACKEND_COMPILE_EVENT, 0)
        assert cleared.call_count == calls


@pytest.mark.slow
@pytest.mark.parametrize("work", [MANY_SHAPES, LONG_SWEEP], ids=["shapes", "sweep"])
def test_old_programs_make_room_for_new_ones(work):
    assert run(work) == (0, "")
    assert run(UNGUARDED + work)[0] != 0


@pytest.mark.slow
def test_a_process_with_no_room_left_is_told_so():
    status, errors = run("import time; time.sleep(0.5); kernels(np.ones(1), 1)", room=500)
    assert status == 1 and "raise vm.max_map_count" in errors
