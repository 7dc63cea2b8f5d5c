"""V0 on text: fitting, predicting, routing and its file."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Record, StorageError, archive, checked, static
from jaxrl.core.files import PathLike
from jaxrl.llm.generation.sampler import check_lengths
from jaxrl.llm.generation.text import encode_prompt, pad_left
from jaxrl.llm.methods.v0.fitting import MAX_PROMPTS, ValueFit
from jaxrl.llm.methods.v0.network import Context, Encoded, ValueNetwork, encode
from jaxrl.llm.models.pretrained import Pretrained, current_checksum, open_pretrained
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.decoding import complete
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.sizing import rows_at_once
from jaxrl.llm.training.subject import read_task

TrackRecord = Mapping[str, float]
"""A policy's success rate, from 0 to 1, by prompt."""


class ValueModel(Record):
    """Predicts success on new prompts, for any policy whose track record it is shown."""

    network: ValueNetwork
    encoder: tuple[str, str | None, str | None] = static()
    """The name, revision and checksum of the frozen checkpoint that reads the prompts."""
    chat: bool | None = static()
    tokenizer_checksum: str | None = static(default=None)
    """Of the encoder's chat template and special tokens, which its own checksum leaves out."""

    @classmethod
    def fit(
        cls,
        encoder: PathLike,
        records: Sequence[TrackRecord],
        *,
        chat: bool | None = None,
        seed: int = 0,
        **options: Any,
    ) -> Self:
        """From the track records of several policies. `options` are those of `ValueFit`."""
        fit, key = ValueFit(**options), jax.random.key(checked("seed", seed, int, minimum=0))
        prompts = list(dict.fromkeys(x for record in map(_checked_record, records) for x in record))
        outcomes = checked_outcomes([[one.get(x, np.nan) for x in prompts] for one in records])
        name = str(encoder)
        start = open_pretrained(name, None, current_checksum(name, None))
        return cls(
            network=fit(key, encode_texts(start.address, chat, prompts), outcomes),
            encoder=start.address,
            chat=chat,
            tokenizer_checksum=start.tokenizer.checksum,
        )

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads what `save` wrote."""
        if not isinstance(loaded := archive.load(Path(path).expanduser()), cls):
            raise StorageError(f"{path} holds a {type(loaded).__name__}, not a value model.")
        return loaded

    def save(self, path: PathLike) -> None:
        """Writes an `.npz` file. It names the encoder, and does not hold it."""
        archive.save(Path(path).expanduser(), self)

    def with_encoder(self, folder: PathLike) -> Self:
        """The same model, after the checkpoint that reads its prompts has moved."""
        return self.replace(encoder=open_pretrained(str(folder), None, self.encoder[2]).address)

    def reads_with(self, tokenizer: Tokenizer) -> bool:
        """Whether this is the tokenizer that it was fitted with."""
        return self.tokenizer_checksum in (None, tokenizer.checksum)

    def predict(self, prompts: Sequence[str], record: TrackRecord) -> np.ndarray:
        """The chance that the policy with this track record solves each prompt."""
        return np.asarray(self._predict(prompts, [record])[0])

    def route(
        self,
        prompts: Sequence[str],
        records: Sequence[TrackRecord],
        costs: Sequence[float],
        accuracy_weight: float = 0.5,
    ) -> np.ndarray:
        """For each prompt, the index of the policy with the best mix of success and low cost."""
        weight = checked("accuracy_weight", accuracy_weight, float, minimum=0, maximum=1)
        prices = np.array(checked("costs", costs, tuple[float, ...], minimum=0))
        if not 0 < len(prices) == len(records):
            raise ConfigError(f"There are {len(records)} track records and {len(prices)} costs.")
        thrift = 1 - (prices - prices.min()) / (np.ptp(prices) or 1)
        merits = weight * self._predict(prompts, records) + (1 - weight) * thrift[:, None]
        return np.asarray(merits.argmax(0))

    @functools.cached_property
    def _pretrained(self) -> Pretrained:
        return open_pretrained(*self.encoder)

    def _predict(self, prompts: Sequence[str], records: Sequence[TrackRecord]) -> np.ndarray:
        if isinstance(prompts, str) or not len(prompts):
            raise ConfigError("prompts must be a list of one or more.")
        if not self.reads_with(self._pretrained.tokenizer):
            raise ConfigError(
                f"The tokenizer or chat template of {self.encoder[0]} has changed since the fit."
            )

        def features(texts: Sequence[str]) -> jax.Array:
            return jnp.asarray(self.network.features(encode_texts(self.encoder, self.chat, texts)))

        def context(record: TrackRecord) -> Context:
            outcomes = jnp.array(list(record.values()), jnp.float32)
            known = jnp.ones(len(record), bool)
            return Context(features=features(list(record)), outcomes=outcomes, is_known=known)

        contexts, asked = [context(_checked_record(x)) for x in records], features(prompts)
        return np.stack([self.network.predict(asked, one) for one in contexts])


def track_record(
    policy: LanguagePolicy,
    task: TextTask,
    *,
    held_out: bool = False,
    samples: int = 8,
    max_new_tokens: int | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """The mean score of a policy's sampled completions of each of a task's prompts."""
    task.require_answers()
    count, key = checked("samples", samples, int, minimum=1), jax.random.key(seed)
    dataset, model = read_task(policy, task, None, max_new_tokens), policy.model
    task.require_single_turn()
    ids = np.split(np.arange(len(dataset.examples), dtype=np.int32), [dataset.train_size])[held_out]
    size, record = min(max(rows_at_once(model, dataset) // count, 1), len(ids)), dict[str, float]()
    for start in range(0, len(ids), size):
        chosen = np.resize(ids[start : start + size], size)
        prompts = dataset.prompts(chosen)
        rows = complete(jax.random.fold_in(key, start), model, dataset, prompts, group_size=count)
        scores = dataset.score(rows).reshape(size, count)
        if task.score_range:
            scores = jnp.nan_to_num(scores, nan=task.score_range[0])
        rates = scores.mean(1).tolist()
        for index, rate in zip(chosen, rates, strict=True):
            if not isinstance(prompt := dataset.prompt_of(dataset.examples[index]), str):
                raise ConfigError("A track record's prompts are text, not lists of messages.")
            if not np.isfinite(rate):
                raise ConfigError(
                    f"In {dataset.examples[index].origin}: a completion could not be scored. "
                    "Give the task a score_range, and it counts at the lowest."
                )
            record[prompt] = rate
    return record


def checked_outcomes(outcomes: Any) -> np.ndarray:
    """Those of the policies, [policies, prompts], that have both successes and failures."""
    table = np.array(outcomes, np.float32, ndmin=2)
    if table.shape[1] > MAX_PROMPTS:
        raise ConfigError(
            f"V0 is fitted on at most {MAX_PROMPTS:,} prompts, not {table.shape[1]:,}."
        )
    is_telling = (table >= 0.5).any(1) & (table < 0.5).any(1)
    if not is_telling.any():
        raise ConfigError("No track record has both a rate below 0.5 and one of 0.5 or more.")
    return np.asarray(table[is_telling])


def _checked_record(record: Any) -> TrackRecord:
    if not isinstance(record, Mapping) or not 0 < len(record) <= MAX_PROMPTS:
        raise ConfigError(f"A track record maps 1 to {MAX_PROMPTS:,} prompts to success rates.")
    for prompt, rate in record.items():
        checked(f"The rate of {prompt!r:.60}", rate, float, minimum=0, maximum=1)
    return record


def encode_texts(encoder: Any, chat: bool | None, prompts: Sequence[str]) -> Encoded:
    """The states of the checkpoint at an address."""
    start = open_pretrained(*encoder)
    tokens = [encode_prompt(start.tokenizer, prompt, chat) for prompt in prompts]
    check_lengths(start.architecture, map(len, tokens), 0)
    return encode(start.model("float32", None), *pad_left(tokens))
