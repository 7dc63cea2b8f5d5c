"""The fixed completions that a prompt's others are compared with."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from jaxrl.core import ConfigError, checked
from jaxrl.llm.generation.text import generate
from jaxrl.llm.methods.tsrl.judges import JUDGE_PARAMETERS, RUBRIC, Match, ask
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.tasks.examples import Example, read_example
from jaxrl.llm.tasks.guard import Guard, find_function

MAX_ANCHORS = 256

_CANDIDATES_FOR_AN_ANCHOR, _JUDGED_AT_ONCE = 4, 64

Item = TypeVar("Item")


def anchors_of(example: Example) -> list[str]:
    """The distinct ones in its field `anchors`, or in `anchor_1`, `anchor_2` and so on."""
    distinct = list(dict.fromkeys(example.texts("anchors", "anchor")))
    if not 0 < len(distinct) <= MAX_ANCHORS:
        raise ConfigError(
            f"In {example.origin}: there must be 1 to {MAX_ANCHORS} anchors, the fixed completions "
            "that others are compared with. llm.make_anchors writes them."
        )
    return distinct


def evenly_spaced(items: Sequence[Item], count: int | None) -> list[Item]:
    """The middle one of each of so many equal stretches."""
    count = min(count or len(items), len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def make_anchors(
    model: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[Any],
    judge: Any,
    *,
    count: int = 8,
    rubric: str = RUBRIC,
    **options: Any,
) -> list[list[str]]:
    """For each prompt, up to `count` of a model's completions, spread from worse to better.

    The judge ranks four times as many, each against all the others. `options` go to `generate`.
    """
    drawn = _CANDIDATES_FOR_AN_ANCHOR * checked("count", count, int, minimum=1, maximum=MAX_ANCHORS)
    judge, guard, chosen = find_function(judge, *JUDGE_PARAMETERS), Guard(), []
    if isinstance(prompts, str):
        raise ConfigError("prompts must be a list. Put a single prompt in brackets.")
    completions = generate(model, tokenizer, [x for x in prompts for _ in range(drawn)], **options)
    for index, prompt in enumerate(prompts):
        example = read_example({"prompt": prompt}, f"prompt {index}")
        candidates = list(dict.fromkeys(completions[index * drawn : (index + 1) * drawn]))
        pairs = list(itertools.permutations(range(len(candidates)), 2))
        matches = [Match(example, rubric, candidates[a], candidates[b]) for a, b in pairs]
        verdicts, wins = ask(judge, matches, guard, _JUDGED_AT_ONCE), np.zeros(len(candidates))
        if 2 * np.isnan(verdicts).sum() > len(verdicts):
            raise ConfigError(f"The judge failed on most completions of prompt {index}.")
        for pair, lead in zip(pairs, np.nan_to_num(verdicts - 0.5), strict=True):
            wins[list(pair)] += lead, -lead
        chosen.append(evenly_spaced([candidates[x] for x in wins.argsort(kind="stable")], count))
    return chosen
