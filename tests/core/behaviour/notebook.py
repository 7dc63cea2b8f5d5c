"""Code that is run as a notebook's cells are: from text, with no file, into one namespace."""

import json
import sys
import textwrap
import types

from jaxrl.core.behaviour import comparison, fingerprints

WRAPPER = """
import jaxrl

class Doubled(jaxrl.Environment):
    def __init__(self, inner):
        self._inner = inner
        self.action_space, self.episode_length = inner.action_space, 2

    def reset(self, key):
        return self._inner.reset(key)

    def step(self, key, state, action):
        state, outcome = self._inner.step(key, state, action)
        return state, outcome.replace(reward=2 * outcome.reward)

def make(mass=1):
    return Doubled(jaxrl.envs.make("CartpoleBalance", mass=mass))

def fixed():
    return Doubled(jaxrl.envs.make("CartpoleBalance", physics="c"))

def passing(physics="c"):
    return Doubled(jaxrl.envs.make("CartpoleBalance", physics=physics))
"""


def cell(text, notebook=None):
    """Runs some code in a notebook, by default a new one, and returns the notebook."""
    notebook = notebook or types.ModuleType("a_notebook")
    sys.modules[notebook.__name__] = notebook
    exec(compile(textwrap.dedent(text), "<cell>", "exec"), vars(notebook))
    return notebook


def fingerprint(task):
    return json.loads(json.dumps(fingerprints.of_task(task)))


def changes(text, old, new, *, other_jax=False, before=None):
    """What replacing `old` by `new` changes in the task that the text calls `task`."""
    assert old in text
    before = dict(before or fingerprint(cell(text).task))
    after = fingerprint(cell(text.replace(old, new)).task)
    if other_jax:  # It traces every function to other operations.
        before |= {"tracer": "earlier", "traces": dict.fromkeys(before["traces"], "earlier")}
    return comparison.task_changes(before, after)
