import os

import jax
import pytest

import jaxrl
from jaxrl.runner.compile import disk_cache, program
from tests.helpers import cpu_only, read_json, start_python
from tests.toys import Nothing, Walk


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_SHORTEST_COMPILATION_SECONDS", 0.0)
    return tmp_path / "jaxrl" / "compiled"


def test_training_from_python_fills_the_cache_and_leaves_jaxs_settings_alone(folder):
    settings = dict(jax.config.values)
    jaxrl.train(Walk(), Nothing(), iterations=1)
    assert len(list(folder.glob("jit__advance-*"))) == 1 and dict(jax.config.values) == settings
    stored = set(folder.iterdir())
    jax.jit(lambda x: x + 17)(1)
    assert set(folder.iterdir()) == stored


def test_a_program_from_the_cache_still_knows_its_memory_and_its_callbacks(folder):
    def facts():
        with disk_cache.compilation_cache():
            structure = jax.tree.structure(Walk(scratch=50_000))
            compiled = program.Program(structure, jaxrl.core.problem.StaticProblem(Nothing()), 1)
            return compiled.working_bytes(), compiled.calls_python

    cold, stored = facts(), set(folder.glob("jit__advance-*"))
    assert facts() == cold and cold[0] >= 200_000 and set(folder.glob("jit__advance-*")) == stored


def test_none_and_jaxs_own_settings_win(folder, tmp_path):
    with disk_cache.compilation_cache("none"):
        jaxrl.train(Walk(), Nothing(), iterations=1)
    with disk_cache.compilation_cache(tmp_path / "own"):
        jaxrl.train(Walk(), Nothing(), iterations=1)
    assert not folder.exists() and list((tmp_path / "own").glob("jit__advance-*"))


def test_the_programs_used_longest_ago_go_first_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 25)
    names = [f"jit_f-{str(digit) * 64}-cache" for digit in range(3)] + ["my-own-cache"]
    for name, times in zip(names, [(9, 1), (2, 2), (3, 3), (0, 0)], strict=True):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, times)
    with disk_cache.compilation_cache(tmp_path):
        pass
    assert {path.name for path in tmp_path.iterdir()} == {names[0], *names[2:]}


@cpu_only
@pytest.mark.slow
def test_a_second_command_compiles_nothing_for_the_c_engine_and_gets_the_same_bits(tmp_path):
    def train(name, *flags):
        command = "-m jaxrl train --algo=ppo --env=Hopper-v5 --iterations=2 --set=eval_episodes=1"
        process = start_python(
            *command.split(),
            f"--workdir={tmp_path / name}",
            *flags,
            env={"JAX_LOG_COMPILES": "1", "XDG_CACHE_HOME": str(tmp_path)},
        )
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
        hits = [f"cache hit for 'jit_{x}'" in errors for x in ("_advance", "init", "evaluate_run")]
        return hits, read_json(tmp_path / name / "summary.json")["runs"][0]["final"]

    (cold, first), (warm, again) = train("a"), train("b")
    assert cold == [False] * 3 and warm == [True] * 3 and first == again
    assert train("c", "--seed=5", "--set=learning_rate=1e-4")[0] == [True] * 3
    hits, heavier = train("d", "--set=mass=2")
    assert hits == [False] * 3 and heavier != first
