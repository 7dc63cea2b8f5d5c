"""The reward."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Faults, Metrics, option
from jaxrl.core.metrics import Tallies, add_tallies, as_tallies
from jaxrl.llm.cache import derived
from jaxrl.llm.generation.text import texts_of
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.methods.tsrl import judges
from jaxrl.llm.methods.tsrl.anchors import anchors_of, evenly_spaced
from jaxrl.llm.methods.tsrl.judges import Match
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.models.pretrained import Pretrained, describe_source, open_pretrained
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.training.components import GRPOConfig, Reward, StepContext
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.eager import floats, on_host
from jaxrl.llm.training.rows import Rows, mean_of_all, with_rewards

_FAILED = "eval/nonfinite_judgments"


class Tournament(Reward):
    """A completion's win rate against its prompt's anchors, by a judge or the task's scores."""

    method: ClassVar[str] = "tsrl"
    reads_text: ClassVar[bool] = True

    judge: Any = option(
        None, "A function, or FILE.py:name, of (prompts, rubrics, firsts, seconds)."
    )
    judge_model: str | None = option(None, "A judging model's folder or hub name.")
    rubric: str = option(judges.RUBRIC, "For examples that have none of their own.")
    num_anchors: int | None = option(None, "Anchors to use, evenly spaced. [all]", minimum=1)
    both_orders: bool = option(True, "Whether to ask twice, or once in a random order.")
    judge_batch_size: int = option(64, "The most pairs in one call of the judge.", minimum=1)

    def validate(self) -> None:
        if self.judge is not None and self.judge_model is not None:
            raise ConfigError("Give a judge or a judge_model, not both.")

    def sources(self) -> list[dict[str, Any]]:
        return [describe_source("judge_model", self.judge_model)] if self.judge_model else []

    def check_within(self, grpo: GRPOConfig) -> None:
        grpo.require_single_turn("TSRL compares whole completions")

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        _anchors(dataset)
        if self.judge is not None:
            dataset.task.guard.function(self.judge, *judges.JUDGE_PARAMETERS)
        elif self.judge_model is not None:
            open_pretrained(self.judge_model, holder=dataset)
        elif not dataset.can_score:
            raise ConfigError("TSRL needs a judge: set reward.judge or reward.judge_model.")

    def held_bytes(self, dataset: TokenizedDataset, trained: int) -> int:
        """A judge's weights, and its pass over two completions of each prompt."""
        if self.judge_model is None:
            return 0
        judge = open_pretrained(self.judge_model, holder=dataset).shapes("float32", None)
        return judges.bytes_of(judge, dataset.prompt_length + 2 * dataset.max_new_tokens)

    def score_range(self, dataset: TokenizedDataset) -> tuple[float, float]:
        return 0.0, 1.0

    def reported(self, rows: Rows) -> jax.Array:
        """A comparison that failed teaches nothing, but it is no win either."""
        return rows.rewards * (1 - rows.notes["failed"] / rows.notes["asked"])

    def assess(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        dataset = context.dataset

        def play(reward: Tournament, seed: Any, ids: Any, tokens: Any, mask: Any) -> np.ndarray:
            rng = np.random.default_rng(seed)
            completions = texts_of(dataset.tokenizer, tokens, mask)
            return reward.win_rates(rng, dataset, ids, completions).astype(np.float32)

        arrays = jax.random.key_data(key), rows.ids, rows.tokens, rows.mask
        rates, failed, asked = on_host(play, floats(3, len(rows.mask)), self, *arrays)
        return rows.replace(rewards=rates, notes=rows.notes | {"failed": failed, "asked": asked})

    def describe(self, rows: Rows) -> Metrics:
        faults = Faults(count=rows.notes["failed"].sum(), attempts=rows.notes["asked"].sum())
        return {"nonfinite/judgments": faults}

    def evaluate(self, key: jax.Array, context: StepContext) -> Metrics:
        """The win rate, unless that is `eval/reward` already, and the judge's own accuracy."""
        dataset, count, total = context.dataset, context.trainer.eval_examples, Tallies()
        greedy = Sampling(temperature=0)
        for rows in context.held_out(key, count, 1, greedy) if dataset.can_score else ():
            counts, rows = rows.is_live, self.assess(key, context, rows)
            failed, asked = ((rows.notes[x] * counts).sum() for x in ("failed", "asked"))
            rates = self.reported(with_rewards(rows, rows.rewards))
            scores: Metrics = {
                "eval/win_rate": mean_of_all(rates, counts, 0.0),
                _FAILED: Faults(count=failed, attempts=asked),
            }
            total = add_tallies(total, as_tallies(scores))
        examples = (dataset.examples[index] for index in dataset.held_out_sample(count)[0])
        if known := [x for x in examples if x.pair and not x.has_several_turns]:

            def agree(reward: Tournament, seed: Any) -> np.ndarray:
                matches = [Match(x, self._rubric(x), *x.pair) for x in known if x.pair]
                wins = reward.wins(np.random.default_rng(seed), dataset, matches)
                return wins.mean(0).astype(np.float32)

            wins = on_host(agree, floats(len(known)), self, jax.random.key_data(key))
            scores = {
                "eval/judge_agreement": mean_of_all(wins, jnp.ones(len(known), bool), 0.0),
                _FAILED: Faults(count=jnp.isnan(wins).sum(), attempts=len(known)),
            }
            total = add_tallies(total, as_tallies(scores))
        return dataset.with_skipped(total, count, {"eval/win_rate": 0.0})

    def win_rates(
        self, rng: np.random.Generator, dataset: TokenizedDataset, ids: Any, texts: Sequence[str]
    ) -> np.ndarray:
        """[3, rows]: the win rates, the judgments lost with a failed one, and all asked for."""
        matches, owners = [], []
        for owner, (index, completion) in enumerate(zip(ids, texts, strict=True)):
            example, anchors = dataset.examples[index], _anchors(dataset)[index]
            anchors, rubric = evenly_spaced(anchors, self.num_anchors), self._rubric(example)
            matches += [Match(example, rubric, completion, anchor) for anchor in anchors]
            owners += [owner] * len(anchors)
        wins = self.wins(rng, dataset, matches)
        # One order alone would bring the judge's bias for a position back.
        is_decided = np.isfinite(wins).all(0)
        total = np.bincount(owners, np.where(is_decided, wins.mean(0), 0))
        decided, played = np.bincount(owners, is_decided), np.bincount(owners)
        rates = total / np.where(decided, decided, np.nan)
        return np.stack([rates, len(wins) * (played - decided), len(wins) * played])

    def wins(
        self, rng: np.random.Generator, dataset: TokenizedDataset, matches: list[Match]
    ) -> np.ndarray:
        """[orders, matches]: how far each `first` beats its `second`."""
        count = len(matches)
        swaps = np.indices((2, count))[0] if self.both_orders else rng.integers(2, size=(1, count))
        asked = [
            Match(x.example, x.rubric, x.second, x.first) if is_swapped else x
            for order in swaps
            for x, is_swapped in zip(matches, order, strict=True)
        ]
        verdicts = self.verdicts(rng, dataset, asked).reshape(swaps.shape)
        return np.where(swaps, 1 - verdicts, verdicts)

    def verdicts(
        self, rng: np.random.Generator, dataset: TokenizedDataset, matches: list[Match]
    ) -> np.ndarray:
        """The judge's, in the order given. NaN marks one that failed."""
        if self.judge is not None:
            judge = dataset.task.guard.function(self.judge, *judges.JUDGE_PARAMETERS)
        elif self.judge_model is not None:
            opened = open_pretrained(self.judge_model, holder=dataset)
            tokenizer = opened.tokenizer.with_template_kwargs(
                None, legacy=dataset.tokenizer.is_legacy
            )
            judge = judges.ModelJudge(_weights_of(dataset, opened), tokenizer)
        else:
            return np.heaviside(score_gaps(dataset, matches), 0.5)
        return judges.ask(judge, matches, dataset.task.guard, self.judge_batch_size)

    def _rubric(self, example: Example) -> str:
        return str(example.given("rubric") or self.rubric)


def score_gaps(dataset: TokenizedDataset, matches: Sequence[Match]) -> np.ndarray:
    """By how much the task's own score prefers each first completion."""
    scores: dict[tuple[int, str], float] = {}

    def score(example: Example, completion: str) -> float:
        if (key := (id(example), completion)) not in scores:
            scores[key] = dataset.task.score(completion, example)
        return scores[key]

    return np.array([score(x.example, x.first) - score(x.example, x.second) for x in matches])


@derived
def _anchors(dataset: TokenizedDataset) -> list[list[str]]:
    return [anchors_of(example) for example in dataset.examples]


@derived
def _weights_of(dataset: TokenizedDataset, judge: Pretrained) -> Decoder:
    """A checkpoint keeps one form of its weights, and the trainer may be using another."""
    return judge.model("float32", None)
