import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core.behaviour.traces import trace_digests
from tests.core.behaviour.notebook import WRAPPER, changes
from tests.helpers import run_python

LINE = """
import jax, jax.numpy as jnp, numpy as np, jaxrl

GOAL = 0.5
WEIGHTS = np.arange(100.0)
UNUSED = 1

@jax.jit
def distance(position):
    return jnp.abs(position[0] - GOAL)

class Line(jaxrl.Environment):
    action_space = jaxrl.Box(low=(-0.2,), high=(0.2,))
    episode_length = 5

    def __init__(self):
        self._drift = 0.01

    def reset(self, key):
        position = jax.random.uniform(key, (1,), minval=-1)
        return position, position

    def step(self, key, state, action):
        position = state + action + self._drift
        cost = jnp.asarray(WEIGHTS)[jnp.int32(position[0])]
        bonus = jax.lax.cond(position[0] > 1e6, lambda: 7.0, lambda: 0.0)
        reward = bonus - distance(position) - cost
        return position, jaxrl.TimeStep(observation=position, reward=reward)

    def render(self, state, size):
        return np.zeros((size, size, 3), np.uint8)

task = Line()
"""
EDITS = [
    ("GOAL = 0.5", "GOAL = -0.5", "GOAL: 0.5 -> -0.5"),
    ("np.arange(100.0)", "np.arange(100.0) + (np.arange(100) == 77)", "WEIGHTS has changed"),
    ("jnp.abs(", "jnp.square(", "the code of distance has changed"),
    ("self._drift = 0.01", "self._drift = 0.02", "_drift: 0.01 -> 0.02"),
    ("lambda: 7.0", "lambda: 8.0", "the code of Line.step has changed"),
    ("bonus - distance", "bonus + distance", "the code of Line.step has changed"),
    ("minval=-1", "minval=-2", "the code of Line.reset has changed"),
]
NO_EDITS = [
    ("GOAL = 0.5", "# The goal.\n\n\nGOAL = 1 / 2  # A comment."),
    ("action):\n", 'action):\n        """A docstring."""\n'),
    ("UNUSED = 1", "UNUSED = 2"),
    ("size, 3)", "size, 4)"),
    ("cost", "price"),
    ("key, state, action):", "key: jax.Array, state: jax.Array, action) -> tuple:"),
    ("episode_length = 5", "episode_length = 5\n    score_range = (-9, 9)"),
]


@pytest.mark.parametrize("other_jax", [False, True])
@pytest.mark.parametrize(("old", "new", "message"), EDITS)
def test_an_edit_is_named(old, new, message, other_jax):
    assert changes(LINE, old, new, other_jax=other_jax)[0] == message


@pytest.mark.parametrize("other_jax", [False, True])
@pytest.mark.parametrize(("old", "new"), NO_EDITS)
def test_what_has_no_effect_is_no_change(old, new, other_jax):
    assert changes(LINE, old, new, other_jax=other_jax) == []


def test_code_that_is_rearranged_to_the_same_trace_is_no_change():
    inline = "jnp.abs(position[0] - 0.5) - cost\n        unused = reward * 2"
    assert changes(LINE, "distance(position) - cost", inline) == []


def test_the_trace_shows_what_no_name_does():
    text = LINE.replace("- GOAL", "- SOURCE.getvalue().count('x')")
    text = "import io\nSOURCE = io.StringIO('x')\n" + text
    assert changes(text, "StringIO('x')", "StringIO('xx')") == [
        "the task computes something else for: reward"
    ]


def test_python_behind_a_callback_counts_although_the_trace_is_equal():
    callback = "jax.pure_callback(lambda x: np.float32(x * GOAL), position[0], position[0])"
    text = LINE.replace("jnp.abs(position[0] - GOAL)", callback)
    assert changes(text, "GOAL = 0.5", "GOAL = 0.25") == ["GOAL: 0.5 -> 0.25"]


def random_program(seed):
    """A list of operations, each on two earlier results, the last of which uses every other."""
    rng = np.random.default_rng(seed)
    return [[rng.integers(4), index, rng.integers(index + 1), rng.normal()] for index in range(8)]


def digest_of_program(program, wrap=lambda function: function):
    operations = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum]

    def run(x):
        values = [x]
        for operation, first, second, constant in program:
            values.append(wrap(operations[operation])(values[first], values[second] + constant))
        return {"result": values[-1]}

    return trace_digests(run, jax.ShapeDtypeStruct((3,), jnp.float32))[0]


@pytest.mark.parametrize("seed", range(10))
def test_a_traces_digest_follows_every_operation_operand_and_constant(seed):
    program, line = random_program(seed), 1 + seed % 7
    original = digest_of_program(program)
    assert (
        digest_of_program(program, jax.checkpoint)
        == digest_of_program(program, jax.jit)
        == original
    )
    for place, change in {
        0: lambda x: (x + 1) % 4,
        2: lambda x: int(not x),
        3: lambda x: x + 1e-4,
    }.items():
        edited = [list(row) for row in program]
        edited[line][place] = change(edited[line][place])
        assert digest_of_program(edited) != original


GAME = """
import jax.numpy as jnp
from jaxrl.mean_field import MeanFieldGame

CROWDING, SHOCK = 1.0, 2.0

class Ring(MeanFieldGame):
    num_states, num_actions, horizon = 4, 2, 3

    def move(self, state, action, now):
        return (state + action) % 4

    def reward(self, state, action, now, after):
        return now.noise - CROWDING * now.distribution[state]

    def list_noise(self):
        return [(0.5, [0.0] * 4), (0.5, [SHOCK] * 4)]

task = Ring()
"""


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ("1.0, 2.0", "3.0, 2.0", "reward, terminal_reward"),
        ("1.0, 2.0", "1.0, 3.0", "noise"),
        ("state + action", "state - action", "move"),
    ],
)
def test_a_games_methods_count(old, new, parts):
    assert changes(GAME, old, new)[-1] == f"the task computes something else for: {parts}"
    assert changes(GAME, old, new, other_jax=True)


def test_a_fingerprint_is_the_same_in_another_process_and_folder(tmp_path):
    text = LINE + GAME.replace("task =", "game =") + WRAPPER
    text += """
NAMES, HERE = {"a", "b", "c", "d"}, __file__
text = jaxrl.llm.TextTask(
    [{"prompt": x, "tags": {x, "y", "z"}} for x in "abc"],
    reward=lambda reply, example: reply in NAMES or reply == HERE,
)
import json
from jaxrl.core.behaviour.fingerprints import of_task
made = [jaxrl.envs.make(name) for name in ("CartpoleBalance", "BeachBar")]
print(json.dumps([of_task(x) for x in (task, game, text, make(), *made)]))
"""
    printed = []
    for name in ("first", "second"):
        (script := tmp_path / name / f"{name}.py").parent.mkdir()
        script.write_text(text)
        printed.append(json.loads(run_python(script, env={"PYTHONHASHSEED": str(len(name))})))
    assert printed[0] == printed[1]
    assert printed[0][0]["values"]["GOAL"] == "=0.5"


def test_a_derivative_of_the_users_own_counts_although_the_trace_is_equal():
    rule = "\ndistance.defjvp(lambda x, dx: (distance(*x), 3.0 * dx[0][0]))\nclass Line"
    text = LINE.replace("@jax.jit", "@jax.custom_jvp").replace("\nclass Line", rule)
    assert changes(text, "3.0 *", "4.0 *") == ["the code of distance.jvp has changed"]
