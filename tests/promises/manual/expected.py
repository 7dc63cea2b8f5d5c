"""What the examples assume and must produce, and which are not run.

An entry finds its examples by a piece of their text, on any page of either manual. An entry that
finds none fails a test.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from tests.helpers import run_python


@dataclasses.dataclass(frozen=True, kw_only=True)
class Break:
    """A deliberate break of the release's manual, which is read with `new` in place of `old`."""

    old: str
    new: str
    upgrade: str
    """The step that `CHANGELOG.md` gives, in its words."""


BREAKS: list[Break] = []

# Regular expressions, each with its reason. The names and flags in these are still checked.
NOT_RUN = {
    r"(?m)^%?pip install ": "It installs packages. .ci/check-installs and the notebooks' tests do.",
    r"^(\w+=\S+ )?bash ": "It is a script of the repository, which sets up an environment.",
    r"^#!/bin/bash\n#SBATCH": "It needs a Slurm cluster.",
    r"^gcloud ": "It needs a TPU slice.",
    r"^jaxrl bench ": "It installs peers and times them. The benchmarks' tests run each, cut.",
    r"^jaxrl reproduce ": "It takes up to hours. The reproductions' tests run each smoke scale.",
}

# The release's fences have no titles, and its prose says where these go.
SAVED_AS = {
    "class Reinforce(": "reinforce.py",
    "class TestReinforce(": "test_reinforce.py",
    "def judge(prompts": "mine.py",
    "def outcome(reply": "mine.py",
    "def score(reply": "mine.py",
}

# A function's parameters name variables of the page. `shell` runs a command in the page's folder.
BEFORE = {}
"""These make what an example assumes, and return any variables that it needs."""
AFTER = {}
"""These check what the page says of an example, which therefore runs at its printed size."""


def _for_example(table, text):
    return lambda function: table.setdefault(text, function)


def before(text):
    return _for_example(BEFORE, text)


def after(text):
    return _for_example(AFTER, text)


@before('load_policy("runs/a/policies/run_0.npz")')
def _a_run_of_the_cheetah(shell, key):
    shell("jaxrl train --algo=ppo --env=CheetahRun --workdir=runs/a")
    _, observation = jaxrl.envs.make("CheetahRun").reset(key)
    return {"observation": observation, "observations": np.stack([observation] * 3)}


@before("jaxrl report runs/* ")
def _two_runs_to_compare(shell):
    for algorithm in ("ppo", "sac"):
        if not Path("runs", algorithm).exists():
            flags = f"--env=Pendulum-v1 --num_seeds=2 --workdir=runs/{algorithm}"
            shell(f"jaxrl train --algo={algorithm} {flags}")


@before("    jaxrl.PPO(gamma=0.995),\n")
def _the_call_in_place_of_the_command():
    """Both name one workdir, but only the command starts from a preset."""
    shutil.rmtree("runs/a")


@before('load_policy("runs/crater/')
def _a_state_of_the_grid():
    return {"observation": np.int32(0)}


@before("jaxrl.RecurrentPPO(memory=jaxrl.DeltaMemory()), env")
def _a_task_for_a_memory(key):
    env = jaxrl.envs.make("CueRecall")
    return {"env": env, "observation": env.reset(key)[1]}


@before("pamd.apply(params, x, y)")
def _pairs_of_latents(key):
    x, y = jax.random.normal(key, (2, 4, 50))
    return {"x": x, "y": y, "target": np.ones(4)}


@before("unmasking=order")
def _a_diffusion_model():
    folder = "DIFFUSION_MODEL"
    return {"model": llm.load_model(folder), "tokenizer": llm.load_tokenizer(folder)}


@before("llm.track_record(policy, task)")
def _policies_to_route_between():
    # An untrained model solves nothing, so the prompt alone decides what counts as solved.
    rows = [{"prompt": f"{x}+1=", "answer": f"{x + 1}"} for x in range(12)]
    task = llm.TextTask(rows, reward=lambda reply, example: int(example["answer"]) % 2)
    policies = 2 * [jaxrl.train(jaxrl.SFT(model="FOLDER_OR_NAME"), task, iterations=1).policy()]
    return {"task": task, "policies": policies, "prompts": ["1+1=", "2 1="], "costs": [1, 2]}


@after('name="Slider", model="slider.xml"')
def _the_slider_learns(result):
    _, returns = result.curve()
    assert returns[0] < -15 < returns[-1]


@after("class Line(jaxrl.Environment)")
def _the_line_learns(result):
    _, returns = result.curve()
    assert returns[0] < -2 < returns[-1]


@after("class Fishing(")
def _the_game_is_short_and_learns(result, example):
    _, scores = result.curve("eval/exploitability")
    assert example.text.count("\n") <= 40 and scores[-1] < scores[0] / 5


@after("# around 1; at α = 1 they are around 1.55")
def _the_mdp_has_the_values_in_its_comments(solution, lower, upper, score):
    assert lower <= 1 <= upper < lower + 0.03 and score == 1
    assert solution.bounds(1) == pytest.approx((1.55, 1.55), abs=0.01)


@after("# outputs[:, 99:] again")
def _the_delta_layer_decodes_what_it_would_have_output(last, outputs):
    np.testing.assert_allclose(last, outputs[:, 99:], rtol=1e-3, atol=1e-6)


@after("class Brevity(")
def _the_reward_for_brevity_shortens_completions(result):
    assert all(result.curve("train/length", run)[1][-1] < 2 for run in range(2))
    assert result.curve("train/length")[1][0] > 7


@after("jaxrl train --algo=reinforce.py:Reinforce")
def _reinforce_learns_and_its_export_needs_no_jaxrl(shell):
    result = jaxrl.load_result("runs/mine")
    first, last = np.median([result.curve(run=run)[1][[0, -1]] for run in (1, 3, 5, 7)], axis=0)
    assert first < 20 and last > 450
    shell("jaxrl export runs/mine --algo=reinforce.py:Reinforce --run=1")
    script = """
import json, pathlib, sys, jax, numpy as np
sys.modules["jaxrl"] = None
policy = jax.export.deserialize(bytearray(pathlib.Path("policy.stablehlo").read_bytes()))
print(json.dumps(policy.call(np.float32([[0, 0, -0.1, -1], [0, 0, 0.1, 1]])).tolist()))
"""
    assert json.loads(run_python("-c", script)) == [0, 1]


@after("jaxrl report runs/mine --out=mine.html")
def _its_report_names_the_swept_rate():
    assert "learning_rate=0.03" in Path("mine.html").read_text(encoding="utf-8")


@after('name="Follower"')
def _the_slider_follows_commands(result):
    _, errors = result.curve("eval/mean/speed_error")
    assert errors[-1] < errors[0] / 2


@after("def control_step(")
def _the_robots_software_does_what_the_task_does(control_step, key):
    env = jaxrl.envs.make("Quadruped")
    policy, step = jaxrl.load_result("runs/quadruped").policy(0, best=True), jax.jit(env.step)
    state = jax.jit(env.reset)(key)[0]
    for _ in range(3):
        state = step(key, state, np.linspace(-0.2, 0.2, 12))[0]
    own = state.task_state | {"noise": 0, "is_delayed": False}
    physics = env.view(state.replace(task_state=own))
    gravity = physics.body("torso").xmat.T @ np.array([0, 0, -1])
    sensors = physics.qvel[3:6], gravity, physics.qpos[7:], physics.qvel[6:]
    action, targets = control_step(3, *sensors, own["command"], own["last_action"])
    np.testing.assert_allclose(action, policy(env.task.observe(physics)), atol=1e-5)
    np.testing.assert_allclose(targets, env.task.control(physics, action), atol=1e-5)
