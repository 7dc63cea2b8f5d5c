"""Tasks for a tiny model that has several skills. Their prompts have only a terse form."""

import itertools
import random
import string
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from jaxrl.core import option
from jaxrl.envs.text.factory import Generated, is_held_out, make_example
from jaxrl.llm import TextTask
from jaxrl.llm.methods.self_rewarding.judge import TERSE_TEMPLATE
from jaxrl.llm.tasks.examples import Example

_NODES, _DEGREE, _STOPS, _ROW = string.ascii_letters[:40], 8, 3, 4
_CHORES = {"=": lambda x: x, "<": lambda x: x[::-1], ">": lambda x: "".join(sorted(x))}
_DIGITS, _TOP_SCORE = 8, 5


class Routes(Generated):
    """`ak:` asks for three stops from a to k in one fixed graph. Many replies are right.

    Held-out chores, marked `retention`, ask to copy, reverse or sort four nodes.
    """

    train_size: int = option(1000, "The most training prompts.", minimum=1, maximum=10**6)
    held_out_size: int = option(
        256, "The most held-out paths, and as many chores.", minimum=1, maximum=10**6
    )
    teaches: Literal["paths", "everything"] = option(
        "paths", "One fixed path for each pair, or random paths and as many chores."
    )

    def task(self) -> TextTask:
        rng = random.Random(self.data_seed)
        edges = {node: rng.sample(_NODES, _DEGREE) for node in _NODES}

        def is_right(reply: str, example: Mapping[str, Any]) -> float:
            if "ends" not in example:
                return float(reply == example["answer"])
            walk = example["ends"][0] + reply + example["ends"][1]
            return float(
                len(reply) == _STOPS
                and all(b in edges.get(a, "") for a, b in itertools.pairwise(walk))
            )

        routes: dict[str, list[str]] = {}
        walks = [*_NODES]
        for _ in range(_STOPS + 1):
            walks = [walk + node for walk in walks for node in edges[walk[-1]]]
        for walk in walks:
            routes.setdefault(walk[0] + walk[-1], []).append(walk[1:-1])

        def path(ends: str) -> Example:
            return make_example(f"{ends}:", f"{ends}:", rng.choice(routes[ends]), ends=ends)

        pairs = rng.sample(sorted(routes), len(routes))
        trained, held = ([x for x in pairs if is_held_out(x) == side] for side in (False, True))
        held_out = [
            *map(path, held[: self.held_out_size]),
            *itertools.islice(_chores(rng, True), self.held_out_size),
        ]
        train = [*map(path, trained[: self.train_size])]
        if self.teaches == "everything":
            both = zip(map(path, itertools.cycle(trained)), _chores(rng, False), strict=False)
            train = [*itertools.islice(itertools.chain.from_iterable(both), self.train_size)]
        task = TextTask(train, held_out, reward=is_right, exact=self.exact)
        task.is_verifiable = True
        return task


def _chores(rng: random.Random, held_out: bool) -> Iterator[Example]:
    while True:
        row, sign = "".join(rng.sample(_NODES[:12], _ROW)), rng.choice([*_CHORES])
        if is_held_out(row) == held_out:
            answer = _CHORES[sign](row)
            yield make_example(row + sign, row + sign, answer, answer=answer, retention=held_out)


class Drafts(Generated):
    """Eight digits to sort. A reply scores 0 to 5, by the share of its places that are right."""

    judging_share: float = option(
        0.0, "Share of SFT's examples that ask for a draft's score.", minimum=0, maximum=1
    )

    def task(self) -> TextTask:
        rng = random.Random(self.data_seed)
        sides = self._sides(lambda side: self._examples(rng, side))
        return TextTask(*sides, reward=draft_quality, exact=self.exact, score_range=(0, _TOP_SCORE))

    def _examples(self, rng: random.Random, held_out: bool) -> Iterator[Example]:
        while True:
            digits = "".join(rng.choices(string.digits, k=_DIGITS))
            if is_held_out(answer := "".join(sorted(digits))) != held_out:
                continue
            prompt, draft = f"{digits}=", spoil(rng, answer)
            if not held_out and rng.random() < self.judging_share:
                question = TERSE_TEMPLATE.format(prompt=prompt, reply=draft)
                score = draft_quality(draft, {"answer": answer})
                yield make_example(question, question, f"{score:.0f}", answer="")
            else:
                yield make_example(prompt, prompt, draft, answer=answer)


def spoil(rng: random.Random, answer: str) -> str:
    """Each digit is drawn anew with a chance that is itself uniform."""
    chance = rng.random()
    return "".join(rng.choice(string.digits) if rng.random() < chance else x for x in answer)


def draft_quality(reply: str, example: Mapping[str, Any]) -> float:
    """Extra characters count as wrong places."""
    right = sum(a == b for a, b in zip(reply, example["answer"], strict=False))
    return float(int(_TOP_SCORE * right / max(len(reply), _DIGITS) + 0.5))
