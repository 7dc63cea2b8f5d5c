"""What the parts of GRPO have to work with."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.record import Record, static
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import evaluation
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rewards import with_rewards
from jaxrl.llm.training.rows import Prompts, Rows


class StepContext(Record):
    """The trainer as it stands during one iteration, an evaluation or its start."""

    grpo: Any
    """Its options and parts."""
    corpus: TokenizedDataset = static()
    model: Decoder
    start: Decoder | None
    """The starting model. One from scratch is kept only if a part `needs_reference`."""
    reward_state: Any
    iteration: Any

    def roll_out(
        self, key: jax.Array, prompts: Prompts, group_size: int, sampling: Sampling | None = None
    ) -> Rows:
        """So many replies to each prompt, from the current weights."""
        rows: Rows = self.grpo.rollout(
            key,
            self.model,
            self.corpus,
            prompts,
            group_size=group_size,
            sampling=sampling or self.grpo.sampling,
            max_new_tokens=self.corpus.max_new_tokens,
        )
        return rows.replace(version=jnp.full_like(rows.version, self.iteration))

    def play(self, key: jax.Array, prompts: Prompts, group_size: int) -> Rows:
        """The same with their rewards. Those that could not be scored are masked."""
        rollout_key, reward_key = jax.random.split(key)
        rows = self.roll_out(rollout_key, prompts, group_size)
        rows = self.grpo.reward.assess(reward_key, self, rows)
        return with_rewards(rows, rows.rewards)

    def play_groups(self, key: jax.Array, ids: jax.Array) -> Rows:
        """A group for each example, along a new first axis. Their shapes never change."""
        rows = self.play(key, self.corpus.prompts(ids), self.grpo.group_size)
        width = self.grpo.rollout.prompt_length(self.corpus)
        return rows.replace(prompts=rows.prompts.widened(width)).split(len(ids))

    def held_out(
        self, key: jax.Array, count: int, group_size: int = 1, sampling: Sampling | None = None
    ) -> Iterator[Rows]:
        """Replies to so many held-out prompts, in batches and without rewards."""
        at_once = max(evaluation.rows_at_once(self.model, self.corpus) // group_size, 1)
        batches = evaluation.held_out_batches(self.corpus, count, at_once)
        for index, (ids, counts) in enumerate(batches):
            prompts = self.corpus.prompts(ids)
            rows = self.roll_out(jax.random.fold_in(key, index), prompts, group_size, sampling)
            yield rows.replace(mask=rows.mask & counts.repeat(len(rows.mask) // len(ids))[:, None])
