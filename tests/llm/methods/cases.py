"""Every method at a tiny size, on one task that has what any of them reads."""

import numpy as np

from jaxrl import llm
from jaxrl.core.config import list_options, override
from jaxrl.experiments.presets import default_algorithm
from tests.llm.helpers import SMALL_MODEL

ROWS = [
    {
        "prompt": f"{x}{'?' * (i % 3)}",
        "answer": x.upper(),
        "chosen": x,
        "rejected": "no",
        "level": i % 3,
        "anchors": ["AA", "zz", "ÿ"],
        "false_stance": i % 4 > 0,
        "success:first": i % 2,
    }
    for i, x in enumerate("abcdefghijklmnopqrst")
]
SMALL = {
    "batch_size": 4,
    "group_size": 4,
    "max_new_tokens": 3,
    "eval_examples": 2,
    "prompts.eval_sizes": (2,),
    "scheduler.budgets.most": 2,
    "scheduler.workers": 3,
    "scheduler.warmup_iterations": 1,
    "scheduler.fit.updates": 2,
    "scheduler.fit.context_size": 8,
    "reward.updates": 2,
    "reward.base.updates": 2,
    "reward.calibration_prompts": 2,
    "reward.calibration_samples": 16,
    "reward.eval_samples": 4,
}


class Poison:
    """Adds `_always` to every reward. It is read as a program runs, so one serves all tests."""

    _always = 0.0


def plainness(reply, example=None):
    return Poison._always + sum(x.isascii() for x in reply)


def gives_away(reply, example):
    return Poison._always + reply[:1].isascii()


def outcome(reply, example):
    return [plainness(reply), len(set(reply))], [reply.count("a")]


def judge(prompts, rubrics, firsts, seconds):
    return [np.heaviside(plainness(a) - len(b), 0.5) for a, b in zip(firsts, seconds, strict=True)]


def detector(reply, example):
    return reply[:1].isascii()


class Chatter(llm.TextEnvironment):
    max_turns = 2

    def reset(self, example):
        return None, "."

    def step(self, state, reply):
        return llm.Turn(
            state=None, observation="!", reward=plainness(reply), is_over=reply.isascii()
        )


class Unboxed(llm.PackReward):
    """An untrained model writes no box, so this adds something to learn from."""

    def assess(self, key, context, rows):
        extra = context.dataset.score_texts(plainness, rows)
        return (rows := super().assess(key, context, rows)).replace(rewards=rows.rewards + extra)


class PoisonableModel(llm.RewardModel):
    def assess(self, key, context, rows):
        extra = context.dataset.score_texts(lambda *_: Poison._always, rows)
        return (rows := super().assess(key, context, rows)).replace(rewards=rows.rewards + extra)


class AnyContext(llm.ContextGenerator):
    """An untrained model writes no separator, so all that it writes goes on both sides."""

    def write(self, *arguments):
        made, rows = super().write(*arguments)
        half = rows.tokens % 128
        return made.replace(prefix=half, suffix=half, is_valid=made.is_valid | True), rows


def small(name, model=None):
    source = {"model": model} if model else {"architecture": SMALL_MODEL}
    grpo = default_algorithm(name).replace(**source)
    options = SMALL | {
        "reward.judge": judge,
        "reward.base.judge": judge,
        "reward.detector": detector,
    }
    options["num_minibatches"] = min(grpo.num_minibatches, 2)
    known = {one.name for one in list_options(grpo)}
    grpo = override(grpo, {name: x for name, x in options.items() if name in known})
    stand_in = {llm.PackReward: Unboxed, llm.RewardModel: PoisonableModel}.get(type(grpo.reward))
    return grpo.replace(reward=stand_in(**vars(grpo.reward))) if stand_in else grpo


PLAIN, VECTOR = (llm.TextTask(ROWS, reward=function) for function in (plainness, outcome))
SECRETS = llm.TextTask([row | {"forget": i % 4 == 0} for i, row in enumerate(ROWS)])
TURNS = llm.TextTask(ROWS, environment=Chatter())


def task_of(grpo):
    if isinstance(grpo.rollout, llm.MultiTurn):
        return TURNS
    return VECTOR if isinstance(grpo.reward, llm.VectorReward) else PLAIN


_WORDS = {
    "en": ("Number {} is", "one two three"),
    "ru": ("Число {} это", "один два три"),
    "zh": ("数字{}是", "一 二 三"),
}
ALIGNED = [
    {
        "question_id": number,
        "language": language,
        "prompt": prompt.format(number),
        "candidates": words.split()[: 2 + number % 2],
        "answer": words.split()[0],
    }
    for number in range(12)
    for language, (prompt, words) in _WORDS.items()
]
