"""The user's own functions that the stored commands name. Stored runs rely on what they return."""

import numpy as np

from jaxrl import llm


def plainness(reply, example=None):
    return sum(x.isascii() for x in reply)


def starts_plainly(reply, example):
    return reply[:1].isascii()


def outcome(reply, example):
    return [plainness(reply), len(set(reply))], [reply.count("a")]


def judge(prompts, rubrics, firsts, seconds):
    return [np.heaviside(plainness(a) - len(b), 0.5) for a, b in zip(firsts, seconds, strict=True)]


class Chatter(llm.TextEnvironment):
    max_turns = 2

    def reset(self, example):
        return None, "."

    def step(self, state, reply):
        return llm.Turn(
            state=None, observation="!", reward=plainness(reply), is_over=reply.isascii()
        )
