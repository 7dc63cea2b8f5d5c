"""An API key reaches no file of a run, however it is passed."""

import dataclasses

import pytest

import jaxrl
from jaxrl import envs, llm
from tests.helpers import snapshot
from tests.toys import Clock, Walk

pytestmark = pytest.mark.usefixtures("unoptimized_programs")


class Judged(Walk):
    api_key: str = "sk-default"


@dataclasses.dataclass
class Remote(Clock):
    api_key: str = "sk-default"


class RemoteGame(envs.RockPaperScissors):
    api_key: str = "sk-default"


def text_task(key):
    task = llm.TextTask([{"prompt": x, "answer": x} for x in "abc"])
    task.options = {"api_key": key}
    return task


@pytest.mark.parametrize(
    "arguments",
    [
        lambda key: (Judged(api_key=key), Remote(), {}),
        lambda key: (Judged(), Clock(), {"api_key": [key, f"{key}2"]}),
        lambda key: (Walk(), Remote(), {"env.api_key": [key, f"{key}2"]}),
        lambda key: (Walk(), RemoteGame(api_key=key), {}),
        lambda key: (Walk(), text_task(key), {}),
    ],
    ids=["option", "sweep", "task's sweep", "game", "text"],
)
def test_a_key_is_not_stored_and_may_be_replaced(arguments, tmp_path):
    for iterations, key in enumerate(["sk-first", "sk-second"], start=1):
        algorithm, problem, sweep = arguments(key)
        result = jaxrl.train(
            algorithm, problem, iterations=iterations, sweep=sweep, workdir=tmp_path, progress=False
        )
        assert not [path for path, x in snapshot(tmp_path).items() if key.encode() in x]
    assert [run.steps for run in result.runs] == [20] * (2 if sweep else 1)
