"""A family from outside the package works everywhere, and the shared layers import none."""

import ast
import base64
import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.core import family
from jaxrl.experiments import cli
from tests.helpers import ROOT, run_python
from tests.toys import Clock, Constant

FITTING = '''
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from jaxrl import Policy
from jaxrl.extend import Algorithm, Config, Decision, Family, Scores, Snapshot, SnapshotFigure
from jaxrl.extend import option, register_family


class Slope(Config):
    slope: int = option(4, "Of the line to fit.")
    name = "Slope"

    def describe(self):
        return {"name": self.name, "family": "fitting", "options": {"slope": self.slope}}


class Line(Policy):
    slope: jnp.ndarray

    def act(self, key, carry, observation, reward):
        return Decision(action=self.slope * observation)

    def batch_shape(self, observation):
        return observation.shape


class Halving(Algorithm):
    """Halves its error in every iteration."""

    name: ClassVar[str] = "halving"
    score_metric: ClassVar[str] = "eval/error"
    minimizes_score: ClassVar[bool] = True
    steps_per_iteration: ClassVar[int] = 1

    def check(self, problem):
        pass

    def init(self, key, problem):
        return jnp.zeros(())

    def step(self, key, problem, state, iteration):
        return (state + problem.slope) / 2, {}

    def evaluate(self, key, problem, state):
        line = Snapshot(array=state * jnp.arange(3))
        return {"eval/error": abs(problem.slope - state), "eval/line": line}

    def policy(self, state):
        return Line(slope=state)


def score(policy, problem, request):
    error = abs(problem.slope * request.episodes - float(policy(float(request.episodes))))
    return Scores(metrics={"eval/error": error}, heading=f"The error at {request.episodes}")


DRAWN = []


def draw(line):
    DRAWN.append(line.tolist())
    return Figure()


TASKS = {"Slope": Slope}
register_family(
    Family(
        name="fitting",
        score=score,
        package="fitting",
        tasks="fitting",
        example_observation=lambda policy, problem: np.float32(0),
        x_axis="iteration",
        x_label="updates",
        metric_ranges={"eval/error": (0, 10)},
        figures=(SnapshotFigure(snapshot="eval/line", title="The fit", description="", draw=draw),),
    )
)
'''


@pytest.fixture
def fitting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(family, "_registered", {})
    Path("fitting.py").write_text(FITTING)
    yield __import__("fitting")
    del sys.modules["fitting"]


def test_a_family_of_ones_own_is_trained_scored_exported_and_reported(fitting, capsys):
    def command(line, status=0):
        assert cli.run(line.split()) == status
        return "".join(capsys.readouterr())

    own = "--algo=fitting:Halving --compilation_cache=none"
    assert envs.names("fitting") == ("Slope",)
    command(f"train {own} --env=Slope --set=env.slope=8 --iterations=3 --workdir=run")
    assert json.loads(command(f"eval run {own} --json --episodes=5"))["eval/error"] == 5
    changed = command(f"eval run {own} --episodes=2 --set=env.slope=9")
    assert "eval/error 4\n\nThe error at 2, with" in changed

    command("export run --out=line.stablehlo")
    exported = jax.export.deserialize(bytearray(Path("line.stablehlo").read_bytes()))
    assert exported.call(np.float32([1, 2])).tolist() == [7, 14]
    assert "Slope has no picture" in command("play run", status=2)

    page = jaxrl.report("run", "report.html").read_text()
    assert "<h3>The fit</h3>" in page and fitting.DRAWN == [[0, 7, 14]]
    curve = re.search(r'eval/error against iterations" src="[^,]*,([^"]*)', page)[1]
    assert b"<!-- updates -->" in base64.b64decode(curve)
    with pytest.raises(jaxrl.ConfigError, match="score it with what is in fitting"):
        jaxrl.PPO().check(envs.make("Slope"))


def test_a_family_cannot_take_the_name_of_one_of_ours():
    with pytest.raises(jaxrl.ConfigError, match="'text' is taken"):
        family.register_family(family.Family(name="text", score=print))


@pytest.mark.parametrize("name", family.family_names())
def test_a_built_in_task_is_of_the_family_that_lists_it(name):
    task = envs.names(name)[-1 if name == "control" else 0]
    options = {"path": __file__} if task == family.find_family(name).data_task else {}
    assert family.family_of(envs.make(task, **options)).name == name


def test_an_environments_own_attribute_family_leaves_it_a_control_task(tmp_path):
    (env := Clock()).family = ["arms"]
    assert family.family_of(env).name == "control"
    assert jaxrl.export_policy(Constant(action=np.ones(1)), env, tmp_path / "out").exists()


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


OF_A_FAMILY = re.compile(r"jaxrl\.(llm|mean_field|risk|envs\.(text|games|tabular))\b")


def test_the_shared_layers_import_no_family():
    layers = ("jaxrl/core", "jaxrl/runner", "jaxrl/storage", "jaxrl/reporting", "experiments/cli")
    paths = [x for layer in layers for x in (ROOT / layer).rglob("*.py")]
    found = {
        path.name
        for path in (*paths, ROOT / "envs/factory.py", ROOT / "envs/registry.py")
        for name in imported_by(path)
        if OF_A_FAMILY.match(name) or name.startswith("jaxrl.control")
    }
    # These modules are for language models alone.
    assert found == {"generate_command.py", "eval_text.py", "export_text.py"}


def test_a_control_task_loads_no_other_family(tmp_path):
    """The run is planned, and refused before it compiles."""
    script = f"""
import sys
from jaxrl.experiments import cli
line = "train --algo=ppo --env=CheetahRun --workdir={tmp_path} --steps=1 --runs_at_once=0"
assert cli.run(line.split()) == 2
print(*sys.modules)
"""
    modules = run_python("-c", script).split()
    assert "jaxrl.runner.training" in modules
    assert not list(filter(OF_A_FAMILY.match, modules))
