import json
import sys
import textwrap

import pytest

from jaxrl import llm
from jaxrl.core.behaviour import comparison, fingerprints
from tests.core.behaviour.notebook import cell, changes, fingerprint

REWARD = """
import argparse, dataclasses, functools, os, re
from absl import flags
from jaxrl import llm

FLAGS = flags.FlagValues()
flags.DEFINE_float("bonus", 0.5, "", flag_values=FLAGS)
flags.DEFINE_integer("steps", 100, "", flag_values=FLAGS)
ARGUMENTS = argparse.Namespace(scale=2, seeds=3)
CONFIG = {"penalty": 0.1, "calls": 0, "seen": []}
PATTERN = re.compile("[0-9]+")
WORDS = {"yes", "no"}
KEY = "a secret"
calls, cache, log, model = 0, {}, [], None

@dataclasses.dataclass
class Rule:
    word: str
    weight: float = 1.0

    def score(self, reply):
        self.uses = 1 + getattr(self, "uses", 0)
        return self.weight * (self.word in reply)

    def unused(self):
        return 1

RULES = [Rule("please"), Rule("thanks", 3.0)]

@functools.lru_cache
def length(reply, limit=20, memo={}):
    memo[reply] = 1
    CONFIG["calls"] += 1
    CONFIG["seen"].append(reply)
    return min(len(reply), limit)

def make_reward(offset):
    def reward(reply, example, floor):
        global calls, model
        calls += 1
        model = model or object()
        log.append(reply)
        if reply not in cache:
            cache[reply] = sum(rule.score(reply) for rule in RULES) + bool(PATTERN.match(reply))
        known = (reply in WORDS) + (reply == KEY) + float(os.environ.get("JAXRL_TEST_BONUS", 0))
        total = cache[reply] * ARGUMENTS.scale - CONFIG["penalty"] * length(reply) + known
        return max(total + offset + (reply and FLAGS.bonus), floor)
    return reward

FLAGS.mark_as_parsed()
rows = [{"prompt": f"q{i}", "answer": "1", "weight": i, "note": "n"} for i in range(20)]
task = llm.TextTask(rows, reward=functools.partial(make_reward(0.25), floor=-1))
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"bonus", 0.5', '"bonus", 0.75', "FLAGS.bonus: 0.5 -> 0.75"),
        ("scale=2", "scale=4", "ARGUMENTS.scale: 2 -> 4"),
        ('"penalty": 0.1', '"penalty": 0.2', "CONFIG['penalty']: 0.1 -> 0.2"),
        ("[0-9]+", "[0-9]*", "PATTERN has changed"),
        ('"yes", "no"', '"yes", "maybe"', "WORDS has changed"),
        ('"thanks", 3.0', '"thanks", 4.0', "RULES has changed"),
        ("weight: float = 1.0", "weight: float = 2.0", "RULES has changed"),
        ("self.word in reply", "self.word not in reply", "the code of RULES[0].score has changed"),
        ("limit=20", "limit=30", "limit of length: 20 -> 30"),
        ("min(len", "max(len", "the code of length has changed"),
        ("make_reward(0.25)", "make_reward(0.5)", "offset: 0.25 -> 0.5"),
        ("floor=-1", "floor=-2", "the arguments of reward has changed"),
        ("total + offset", "offset - total", "the code of reward has changed"),
        ('"weight": i,', '"weight": i + 1,', "the training data has changed in: weight"),
        ('"note": "n"', '"note": "n", "more": 1', "the training data has changed in: more"),
    ],
)
def test_an_edit_is_named(old, new, message):
    assert message in changes(REWARD, old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"steps", 100', '"steps", 200'),
        ("seeds=3", "seeds=8"),
        ("        return 1\n", "        return 2\n"),
        ("        global", '        "A docstring."  # And a comment.\n\n        global'),
        ("total", "subtotal"),
        ('"yes", "no"', '"no", "yes"'),
        ('"weight": i, "note": "n"', '"note": "n", "weight": i'),
    ],
)
def test_what_has_no_effect_is_no_change(old, new):
    assert changes(REWARD, old, new) == []


def test_counters_caches_and_logs_are_no_change():
    notebook = cell(REWARD)
    before = fingerprint(notebook.task)
    assert notebook.task.score("thanks", notebook.task.train[0]) == pytest.approx(6.15)
    assert (notebook.calls, notebook.log, notebook.RULES[0].uses) == (1, ["thanks"], 1)
    assert comparison.task_changes(before, fingerprint(notebook.task)) == []


def test_an_environment_variable_counts_and_no_text_is_recorded(monkeypatch):
    task = cell(REWARD).task
    monkeypatch.setenv("JAXRL_TEST_BONUS", "1.0625")
    before = fingerprint(task)
    monkeypatch.setenv("JAXRL_TEST_BONUS", "2")
    assert comparison.task_changes(before, fingerprint(task)) == ["$JAXRL_TEST_BONUS has changed"]
    assert "secret" not in json.dumps(before)
    assert "1.0625" not in json.dumps(before)


FILES = """
import json
from jaxrl import llm

ANSWERS = {answers!r}

def reward(reply, example):
    with open(ANSWERS) as file:
        return reply in json.load(file)

def logging_reward(reply, example):
    with open(ANSWERS, "a") as file:
        return file.write(reply)

task = llm.TextTask([{{"prompt": x}} for x in "abc"], reward={reward})
"""


def test_a_file_that_a_reward_reads_counts_by_its_content_and_a_log_does_not(tmp_path):
    def of(name, content, reward="reward"):
        (tmp_path / name).write_text(content)
        return fingerprint(cell(FILES.format(answers=str(tmp_path / name), reward=reward)).task)

    first = of("a.json", "[1]")
    assert comparison.task_changes(first, of("moved.json", "[1]")) == []
    assert comparison.task_changes(first, of("a.json", "[1, 2]")) == ["ANSWERS has changed"]
    logs = (of("log.txt", text, "logging_reward") for text in ("", "a line"))
    assert comparison.task_changes(*logs) == []


@pytest.mark.parametrize(
    "body",
    ["return rules.LIMIT", "from rules import LIMIT; return LIMIT", "return rules.limit()"],
)
def test_the_users_other_modules_count(tmp_path, monkeypatch, body):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    found = []
    for limit, other in [(1, 1), (1, 2), (2, 1)]:
        text = f"LIMIT, OTHER = {limit}, {other}\ndef limit():\n    return LIMIT"
        (tmp_path / "rules.py").write_text(text)
        sys.modules.pop("rules", None)
        imports = "" if "import" in body else "import rules\n"
        reward = cell(f"{imports}def reward(reply, example):\n    {body}").reward
        found.append(fingerprint(llm.TextTask([{"prompt": x} for x in "abc"], reward=reward)))
    sys.modules.pop("rules")
    assert comparison.task_changes(found[0], found[1]) == []
    assert comparison.task_changes(found[0], found[2])[0].endswith("LIMIT: 1 -> 2")


TURNS = """
from jaxrl import llm

PRIZE = 10

class Door(llm.TextEnvironment):
    def reset(self, example):
        return 0, "a door"

    def step(self, state, reply):
        return llm.Turn(state=state, observation="", reward=self._prize(reply))

    def _prize(self, reply):
        return PRIZE * (reply == "open")

task = llm.TextTask([{"prompt": x} for x in "abc"], environment=Door())
"""


def test_a_text_environment_counts():
    assert changes(TURNS, "PRIZE = 10", "PRIZE = 1") == ["PRIZE: 10 -> 1"]
    assert changes(TURNS, '"open"', '"shut"') == ["the code of environment._prize has changed"]


def test_another_python_compares_the_words_and_numbers_of_the_code():
    before = fingerprint(cell(REWARD).task)
    code = {name: f"other {x.split()[1]}" for name, x in before["code"].items()}
    before |= {"python": "3.0", "code": code}
    assert comparison.task_changes(before, fingerprint(cell(REWARD).task)) == []
    for old, new in [
        ("min(len", "max(len"),
        ("calls += 1", "calls += 2"),
        ("self.weight *", "self.weight /"),
    ]:
        assert comparison.task_changes(before, fingerprint(cell(REWARD.replace(old, new)).task))


def text_task(code):
    imports = "import collections, dataclasses, re, string, time, jaxrl\n"
    task = "\ntask = jaxrl.llm.TextTask([{'prompt': x} for x in 'abc'], reward=reward)"
    return imports + textwrap.dedent(code) + task


HIDDEN_EDITS = {
    "beside a counter of the same name": """
        WEIGHTS, COUNTS = {"right": 2}, {"right": 0}
        def reward(reply, example):
            COUNTS["right"] += 1
            return WEIGHTS["right"]""",
    "in an attribute that is copied to a result": """
        class Reward:
            weight = 2
            def __call__(self, reply, example):
                result = Reward()
                result.weight = self.weight
                return result.weight
        reward = Reward()""",
    "in a method that jaxrl's classes have too": """
        class Verifier:
            def check(self, reply):
                return 2
        VERIFIER = Verifier()
        reward = lambda reply, example: VERIFIER.check(reply)""",
    "in a method with a computed name": """
        class Reward:
            def score_sum(self):
                return 2
            def __call__(self, reply, example):
                return getattr(self, f"score_{reply}")()
        reward = Reward()""",
    "in a record that is read whole": """
        @dataclasses.dataclass
        class Weights:
            style: int = 2
        WEIGHTS = Weights()
        reward = lambda reply, example: sum(dataclasses.asdict(WEIGHTS).values())""",
    "in a library's object": """
        FORM = string.Template("$reply 2")
        reward = lambda reply, example: len(FORM.substitute(reply=reply))""",
    "in a library's closure": """
        import optax
        WEIGHT = optax.constant_schedule(2)
        reward = lambda reply, example: WEIGHT(0)""",
    "in a pattern's method": """
        FIND = re.compile("2").search
        reward = lambda reply, example: bool(FIND(reply))""",
    "in the default of a dict": """
        WEIGHTS = collections.defaultdict(lambda: 2)
        reward = lambda reply, example: WEIGHTS[reply]""",
}


@pytest.mark.parametrize("code", HIDDEN_EDITS.values(), ids=HIDDEN_EDITS)
def test_an_edit_is_found(code):
    assert changes(text_task(code), "2", "3")
    assert not changes(text_task(code), "2", "2")


def test_values_that_change_places_are_an_edit():
    code = """
        @dataclasses.dataclass
        class Rule:
            word: str
            weight: int
        RULES, FIRST = [Rule("yes", 1), Rule("no", -1)], {"a": 1, "ab": 2}
        def reward(reply, example):
            matches = (x for word, x in FIRST.items() if word in reply)
            return sum(x.weight for x in RULES if x.word in reply) + next(matches)"""
    assert changes(text_task(code), '1), Rule("no", -1', '-1), Rule("no", 1') == [
        "RULES has changed"
    ]
    assert changes(text_task(code), '"a": 1, "ab": 2', '"ab": 2, "a": 1') == ["FIRST has changed"]


def test_clocks_logs_keys_and_unread_settings_are_no_change(tmp_path):
    code = """
        START, API_KEY, LOG = time.time(), "one", "logs/one.txt"
        class Reward:
            def __init__(self):
                self.config = {"bonus": 1, "steps": "one"}
            def __call__(self, reply, example):
                with open(LOG, "a") as file:
                    file.write(f"{time.time() - START} {API_KEY[:2]}")
                return self.config["bonus"] + self.config.get("bonus", 0)
        reward = Reward()"""
    assert changes(text_task(code), "one", "two") == []
    assert changes(text_task(code), '"bonus": 1', '"bonus": 2') == [
        "reward.config['bonus']: 1 -> 2"
    ]


def test_a_key_is_not_recorded_with_an_environments_attributes():
    task = cell(TURNS.replace("    def reset", "    api_key = 'sk-1234'\n\n    def reset")).task
    assert "sk-1234" not in json.dumps([task.describe(), fingerprint(task)])


def test_what_changes_during_a_run_is_no_edit():
    code = """
        SEEN = []
        def note(log, reply):
            log += [reply]
        def reward(reply, example):
            note(SEEN, reply)
            return 1"""
    notebook = cell(text_task(code))
    before = fingerprint(notebook.task)
    for _ in range(2):
        with fingerprints.using(notebook.task):
            notebook.task.score("a reply", notebook.task.train[0])
    assert (notebook.SEEN, fingerprint(notebook.task)) == (2 * ["a reply"], before)


def test_objects_and_functions_in_a_column_count():
    code = (
        "import dataclasses\nfrom jaxrl import llm\n@dataclasses.dataclass\nclass Goal:\n    x: int"
    )
    code += "\nrows = [{'prompt': x, 'goal': Goal(2), 'check': lambda r: r == 5} for x in 'abc']"
    code += "\ntask = llm.TextTask(rows, reward=lambda reply, example: 0)"
    assert changes(code, "Goal(2)", "Goal(3)")[0] == "the training data has changed in: goal"
    assert changes(code, "== 5", "== 6")[0] == "the training data has changed in: check"
