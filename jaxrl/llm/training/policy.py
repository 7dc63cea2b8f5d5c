"""A trained language model, as the runner exports it."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.config import checked
from jaxrl.core.errors import ConfigError
from jaxrl.core.files import PathLike
from jaxrl.core.metrics import Mean, as_tallies, to_numbers
from jaxrl.core.policy import Decision, Policy
from jaxrl.core.random_streams import MAX_SEED, Stream, stream_key
from jaxrl.core.record import static
from jaxrl.llm.generation.text import checked_unmasking, generate, reply_limit
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.chat_template import Conversation
from jaxrl.llm.models.checkpoint import save_model
from jaxrl.llm.models.decoder import Decoder, Precision, is_concrete
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation
from jaxrl.llm.training.dataset import Targets, TokenizedDataset
from jaxrl.llm.training.diffusion.objective import held_out_loss
from jaxrl.llm.training.losses import token_mean
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.start import open_start
from jaxrl.llm.training.updates import assemble, log_probs_of

_BATCH_SIZE = 32
_logger = logging.getLogger("jaxrl")


class LanguagePolicy(Policy):
    """`policy.generate(prompts)` gives replies, and `policy(tokens)` the next token."""

    params: Any
    """All weights, or only the adapters."""
    architecture: Architecture = static()
    tokenizer_files: tuple[tuple[str, str], ...] = static(repr=False)
    dtype: Precision = static()
    chat: bool | None = static()
    base: tuple[str, str | None, str | None] | None = static()
    """The name, revision and checksum of the checkpoint that adapters belong to."""

    @property
    def model(self) -> Decoder:
        """With adapters, this reads the checkpoint that they were trained on."""
        if self.base is None:
            return Decoder(params=self.params, architecture=self.architecture, dtype=self.dtype)
        adapter = jax.tree.leaves(self.params)[0]
        mesh = getattr(adapter.sharding, "mesh", None) if is_concrete(adapter) else None
        frozen = open_start(*self.base).model(self.dtype, mesh)
        return assemble(frozen.replace(architecture=self.architecture), self.params)

    @property
    def tokenizer(self) -> Tokenizer:
        """The one that it was trained with."""
        return _tokenizer(self.tokenizer_files)

    def with_base(self, name: PathLike, revision: str | None = None) -> Self:
        """The same adapters, after their checkpoint has moved. Other content is refused."""
        if self.base is None:
            raise ConfigError("This policy holds all its weights, so it has no base.")
        start = open_start(str(name), revision, self.base[2])
        start.check_content()
        return self.replace(base=start.address)

    def generate(self, prompts: Sequence[str | Conversation], **options: Any) -> list[str]:
        """Takes the options of `llm.generate`."""
        return generate(self.model, self.tokenizer, prompts, **{"chat": self.chat, **options})

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        return Decision(action=self(observation, key))

    def __call__(self, observation: Any, key: jax.Array | None = None) -> jax.Array:
        tokens = np.asarray(observation) if is_concrete(observation) else observation
        shape, model = self.batch_shape(tokens), self.model
        if not self.architecture.causal:
            raise ConfigError("A diffusion model has no next token. Use its generate method.")
        logits = model.logits(model.hidden(tokens.reshape(-1, tokens.shape[-1]))[0][:, -1])
        chosen = logits.argmax(1) if key is None else jax.random.categorical(key, logits)
        return chosen.reshape(shape)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        if not (jnp.ndim(observation) and jnp.issubdtype(observation.dtype, jnp.integer)):
            raise ConfigError("This policy takes tokens. For text, use its generate method.")
        return tuple(observation.shape[:-1])

    def _example_observation(self, problem: Any) -> Any:
        raise ConfigError("A language model is exported for transformers, in models/run_N.")

    def _export(self, folder: Path) -> None:
        save_model(folder, self.model, self.tokenizer)


def evaluate(
    policy: LanguagePolicy,
    task: TextTask,
    *,
    examples: int = 500,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    seed: int = 0,
    max_length: int | None = None,
    skip_long: bool = False,
    unmasking: Unmasking | None = None,
) -> dict[str, float]:
    """Scores replies to held-out prompts, if the task can, and the loss on their completions."""
    count = checked("examples", examples, int, minimum=1)
    key = stream_key(checked("seed", seed, int, minimum=0, maximum=MAX_SEED), Stream.TEST)
    unmasking = checked_unmasking(policy.architecture, unmasking)
    has_completions = all(x.completion for x in (*task.train, *task.held_out))
    corpus = read_task(
        policy,
        task,
        "completion" if has_completions else None,
        max_new_tokens,
        max_length,
        skip_long,
    )
    if not (has_completions or corpus.can_score):
        raise ConfigError("This task has no completions, answers or reward function to score by.")
    model, metrics = policy.model, dict[str, Any]()

    def loss(rows: Rows) -> dict[str, Mean]:
        return {"loss": token_mean(-log_probs_of(model, rows, Sampling(), 1), rows.mask)}

    if has_completions and unmasking:
        metrics |= held_out_loss(model, corpus, count, 1)
    elif has_completions:
        metrics |= evaluation.judge_targets(loss, corpus, count, _BATCH_SIZE)
    if corpus.can_score:
        metrics |= evaluation.judge_replies(
            key,
            model,
            corpus,
            count=count,
            batch_size=_BATCH_SIZE,
            max_new_tokens=corpus.max_new_tokens,
            temperature=temperature,
            unmasking=unmasking,
        )
    scores = to_numbers(as_tallies(metrics))
    if corpus.can_score and "eval/reward" not in scores:
        _logger.warning(
            "There is no eval/reward: %d replies could not be scored, and no score_range says "
            "what the lowest score is.",
            scores["eval/nonfinite_episodes"],
        )
    return scores


def read_task(
    policy: LanguagePolicy,
    task: TextTask,
    targets: Targets,
    max_new_tokens: int | None,
    max_length: int | None = None,
    skip_long: bool = False,
) -> TokenizedDataset:
    """A task in a policy's tokens."""
    task.refresh()
    most, has_gap = policy.architecture.max_length, not policy.architecture.causal
    limit = checked("max_new_tokens", max_new_tokens, int | None, minimum=1)
    return TokenizedDataset(
        task,
        policy.tokenizer,
        targets=targets,
        chat=policy.chat,
        max_length=min(checked("max_length", max_length, int | None, minimum=2) or most, most),
        max_new_tokens=reply_limit(policy.architecture, policy.tokenizer, limit)
        if has_gap
        else limit,
        skip_long=skip_long,
        has_gap=has_gap,
    )


@functools.lru_cache(maxsize=2)
def _tokenizer(texts: tuple[tuple[str, str], ...]) -> Tokenizer:
    return Tokenizer("the policy", dict(texts))
