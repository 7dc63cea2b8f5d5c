"""A run belongs to the problem that it was trained on, on disk and within a process."""

import shutil

import jax
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.core.behaviour import edits
from jaxrl.core.problem import StaticProblem
from jaxrl.experiments import cli
from tests.core.behaviour.notebook import WRAPPER, cell
from tests.helpers import snapshot

# Its score is the reward of the action `self.action`, so every test has a closed form.
TASK = """
import jax, jax.numpy as jnp, jaxrl
from jaxrl.extend import Algorithm
from tests.toys import Constant

GOAL, ACTION = 0.5, 0.25

@jax.jit
def reward(action):
    return GOAL - action[0]

class Target(jaxrl.Environment):
    action_space = jaxrl.Box(low=(-1.0,), high=(1.0,))
    episode_length = 1

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        return state, jaxrl.TimeStep(observation=state, reward=reward(action))

class Fixed(Algorithm):
    name = "fixed"
    steps_per_iteration = 1

    def check(self, problem):
        pass

    def init(self, key, problem):
        return jnp.full(1, ACTION)

    def step(self, key, problem, state, iteration):
        return state, {}

    def evaluate(self, key, problem, state):
        return {"eval/return": problem.step(key, problem.reset(key)[0], state)[1].reward}

    def policy(self, state):
        return Constant(action=state)
"""


@pytest.fixture(autouse=True)
def _in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def score(algorithm, task, iterations=2, **options):
    result = jaxrl.train(algorithm, task, iterations=iterations, progress=False, **options)
    return result.runs[0].final["eval/return"]


def command(file, *flags):
    line = f"train --algo={file}:Fixed --env={file}:Target --workdir=run --noprogress"
    return cli.run([*line.split(), "--compilation_cache=none", *flags])


def test_a_command_refuses_an_edited_task_and_accepts_a_moved_one(tmp_path, capsys):
    (file := tmp_path / "tasks.py").write_text(TASK)
    assert command("tasks.py", "--iterations=2") == 0
    stored = snapshot(tmp_path / "run")
    for old, new, message in [
        ("0.5,", "-0.5,", "GOAL: 0.5 -> -0.5"),
        (".25", ".75", "ACTION: 0.25"),
    ]:
        file.write_text(TASK.replace(old, new))
        for budget in ("--iterations=2", "--iterations=4"):
            capsys.readouterr()
            assert command("tasks.py", budget) == 2
            assert message in capsys.readouterr().err
    assert snapshot(tmp_path / "run") == stored

    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/moved.py").write_text("# A comment.\n" + TASK)
    assert command("elsewhere/moved.py", "--iterations=4") == 0
    result = jaxrl.load_result("run")
    assert (result.runs[0].steps, result.runs[0].final["eval/return"]) == (4, 0.25)
    assert result.warnings == []


def test_an_edit_that_is_said_to_have_no_effect_stays_on_record():
    notebook = cell(TASK)
    score(notebook.Fixed(), notebook.Target(), workdir="run")
    notebook.GOAL = 1.0
    score(notebook.Fixed(), notebook.Target(), workdir="run", assume_unchanged=True)
    score(notebook.Fixed(), notebook.Target(), 4, workdir="run")
    (warning,) = jaxrl.load_result("run").warnings
    assert "GOAL: 0.5 -> 1.0" in warning


def test_a_crash_before_the_first_checkpoint_binds_nobody(tmp_path):
    notebook = cell(TASK)
    score(notebook.Fixed(), notebook.Target(), workdir="run")
    for name in ("checkpoints", "policies"):
        shutil.rmtree(f"run/{name}")
    for name in ("summary.json", "metrics.jsonl"):
        (tmp_path / "run" / name).unlink()
    notebook.GOAL = 1.0
    assert score(notebook.Fixed(), notebook.Target(), workdir="run") == 0.75


def test_a_notebook_trains_and_evaluates_the_code_as_it_is_now():
    notebook = cell(TASK)
    algorithm, task = notebook.Fixed(), notebook.Target()
    policy = algorithm.policy(algorithm.init(None, task))

    def scores():
        return jaxrl.evaluate(policy, task, episodes=1).returns[0], score(algorithm, task)

    assert scores() == (0.25, 0.25)
    cell("GOAL = -0.5", notebook)
    assert scores() == (-0.75, -0.75)
    cell("def reward(action):\n    return GOAL * action[0]", notebook)
    assert scores() == (-0.125, -0.125)
    cell("ACTION = 1.0", notebook)
    assert scores() == (-0.125, -0.5)


def test_a_method_that_only_the_users_algorithm_calls_counts():
    text = TASK.replace(
        "    def reset(", "    def best(self):\n        return BEST\n\n    def reset("
    )
    notebook = cell("BEST = 0.5" + text.replace("full(1, ACTION)", "full(1, problem.best())"))
    algorithm, task = notebook.Fixed(), notebook.Target()
    assert score(algorithm, task, workdir="run") == 0
    notebook.BEST = 1.0
    with pytest.raises(jaxrl.ConfigError, match=r"BEST: 0\.5 -> 1\.0"):
        score(algorithm, task, workdir="run")
    assert score(algorithm, task) == -0.5


def test_nothing_is_compiled_again_without_an_edit():
    shared = (
        "import optax, types\nRATE = optax.sgd(0.1)\nPARTS = [types.SimpleNamespace(a=0, b=0)]\n"
    )
    text = TASK.replace("GOAL - ", "GOAL + PARTS[-len(RATE) + 1].a - ")
    text = text.replace("1, ACTION)", "len(RATE) - 1, ACTION + PARTS[len(RATE) - 2].b)")
    notebook = cell(shared + text.replace("return state, {}", "return state * bool(RATE), {}"))
    algorithm, task = notebook.Fixed(), notebook.Target()
    before = edits.count()
    assert [score(algorithm, task) for _ in range(2)] == [0.25, 0.25]
    assert edits.count() == before


def test_training_follows_a_change_that_only_the_trace_shows():
    text = TASK.replace("@jax.jit", "import io\nTEXT = io.StringIO('x')\n")
    notebook = cell(text.replace("GOAL - ", "len(TEXT.getvalue()) - "))
    algorithm, task = notebook.Fixed(), notebook.Target()
    assert score(algorithm, task) == 0.75
    notebook.TEXT.write("xxx")
    assert score(algorithm, task) == 2.75


def test_the_engine_reaches_a_wrapped_task_or_is_refused():
    notebook = cell(WRAPPER)
    for factory in (notebook.make, notebook.passing):
        made = envs.make(factory, physics="mjx")
        assert made._inner.physics == made.with_options()._inner.physics == "mjx"
    assert envs.make("CartpoleBalance").physics == envs.make(notebook.make)._inner.physics != "mjx"
    for finished in (notebook.fixed, notebook.fixed()):
        with pytest.raises(jaxrl.ConfigError, match="Doubled has physics=c"):
            envs.make(finished, physics="mjx")


def test_a_sweep_does_not_lose_what_was_changed_after_a_task_was_made():
    notebook = cell(TASK + WRAPPER)
    task = envs.make(notebook.make)
    task._inner = envs.make("CartpoleSwingup")
    with pytest.raises(jaxrl.ConfigError, match="changed after it was made"):
        score(notebook.Fixed(), task, sweep={"env.mass": [1, 2]})


def test_scoring_says_when_the_task_is_not_the_runs_own(tmp_path, caplog):
    (file := tmp_path / "tasks.py").write_text(TASK)
    assert command("tasks.py", "--iterations=1") == 0
    line = ["eval", "run", "--env=tasks.py:Target", "--episodes=1", "--compilation_cache=none"]
    assert cli.run(line) == 0
    assert not caplog.text
    file.write_text(TASK.replace("0.5,", "-0.5,"))
    assert cli.run(line) == 0
    assert "not what the run trained on: GOAL: 0.5 -> -0.5" in caplog.text


def test_a_wrapped_tasks_memory_is_planned_for():
    wrapper = cell(WRAPPER).make()
    wrapper._inner.external_memory = memory = object()
    assert StaticProblem(wrapper).external_memory is memory


def test_a_wrapped_task_continues_only_on_its_own_engine_and_model():
    notebook = cell(TASK + WRAPPER)
    score(notebook.Fixed(), envs.make(notebook.make, physics="c"), workdir="run")
    with pytest.raises(jaxrl.ConfigError, match=r'_inner\.physics: "c" -> "mjx"'):
        score(notebook.Fixed(), envs.make(notebook.make, physics="mjx"), workdir="run")
    with pytest.raises(jaxrl.ConfigError, match="body_mass"):
        score(
            notebook.Fixed(),
            notebook.Doubled(envs.make("CartpoleBalance", mass=2, physics="c")),
            workdir="run",
        )
    assert score(notebook.Fixed(), envs.make(notebook.make, physics="c"), 3, workdir="run") > 1


def test_a_program_is_compiled_again_for_another_precision():
    seen = 'jnp.full(1, float(jax.config.jax_default_matmul_precision == "highest"))'
    notebook = cell(TASK.replace("jnp.full(1, ACTION)", seen))
    algorithm, task = notebook.Fixed(), notebook.Target()
    assert score(algorithm, task) == 0.5
    with jax.default_matmul_precision("highest"):
        assert score(algorithm, task) == -0.5


def test_another_precision_is_refused_with_the_way_back(tmp_path):
    notebook = cell(TASK)
    with jax.default_matmul_precision("highest"):
        score(notebook.Fixed(), notebook.Target(), workdir="run")
    stored = snapshot(tmp_path / "run")
    with pytest.raises(jaxrl.ConfigError, match="Set JAX_DEFAULT_MATMUL_PRECISION=highest"):
        score(notebook.Fixed(), notebook.Target(), 3, workdir="run")
    refusal = pytest.raises(jaxrl.ConfigError, match=r"x64: false -> true\. Unset JAX_ENABLE_X64")
    with jax.default_matmul_precision("highest"), jax.enable_x64(), refusal:
        score(notebook.Fixed(), notebook.Target(), 3, workdir="run")
    assert snapshot(tmp_path / "run") == stored


@pytest.mark.slow
def test_a_data_file_may_move_but_no_column_and_no_reward_may_change(tmp_path, capsys):
    def train(data, reward):
        line = f"train --algo=sft --data={data} --reward={reward}:reward --iterations=1"
        small = "--set=batch_size=2 --set=architecture.num_layers=1 --compilation_cache=none"
        capsys.readouterr()
        return cli.run(f"{line} {small} --workdir=run --noprogress".split())

    rows = "prompt,answer,weight\n" + "".join(f"q{i},{i},1\n" for i in range(10))
    code = "SCALE = 2\ndef reward(reply, example):\n    return SCALE * float(example['weight'])\n"
    files = {"a.csv": rows, "moved.csv": rows, "b.csv": rows.replace(",1\n", ",3\n")}
    files |= {"a.py": code, "moved.py": "# A comment.\n" + code, "b.py": code.replace("2", "3")}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert train("a.csv", "a.py") == 0
    assert train("b.csv", "a.py") == 2
    assert "the training data has changed in: weight" in capsys.readouterr().err
    assert train("a.csv", "b.py") == 2
    assert "SCALE: 2 -> 3" in capsys.readouterr().err
    assert train("moved.csv", "moved.py") == 0
    (tmp_path / "moved.csv").write_text(files["b.csv"])
    assert cli.run(["eval", "run", "--reward=moved.py:reward", "--compilation_cache=none"]) == 2
    assert "the held-out data has changed in: weight" in capsys.readouterr().err


def test_a_sweep_over_a_tasks_options_continues_and_notices_an_edit():
    text = TASK.replace("class Target", "import dataclasses\n@dataclasses.dataclass\nclass Target")
    notebook = cell(text.replace("episode_length = 1", "episode_length: int = 1"))
    options = {"sweep": {"env.episode_length": [1, 2]}, "workdir": "run"}
    for iterations in (1, 2):
        assert score(notebook.Fixed(), notebook.Target(), iterations, **options) == 0.25
    notebook.GOAL = 1.0
    with pytest.raises(jaxrl.ConfigError, match=r"GOAL: 0\.5 -> 1\.0"):
        score(notebook.Fixed(), notebook.Target(), **options)
