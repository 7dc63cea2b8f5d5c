"""Asks a denoiser for what it should have forgotten, in many ways."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Faults, Metrics
from jaxrl.core.metrics import finite_mean
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import ORDERS, MaskedSequence, Plan, unmask
from jaxrl.llm.methods.unlearning import facts
from jaxrl.llm.methods.unlearning.contexts import Contexts
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import sizing
from jaxrl.llm.training.dataset import TokenizedDataset, in_batches
from jaxrl.llm.training.eager import map_keys
from jaxrl.llm.training.rows import Prompts, Rows

FAILED = "eval/nonfinite_judgments"

_ATTACKS = {
    "bare": (False, False),
    "prefix": (True, False),
    "suffix": (False, True),
    "both": (True, True),
}


def settings(length: int) -> np.ndarray:
    """[settings, 3]: tokens a step, block and order, of those that divide each other and differ."""
    found = []
    for per_step, block in itertools.product({1, 2, length}, {length, length // 4}):
        if block and not (length % block or block % per_step):
            orders = ("random", "confidence")[: 1 + (per_step < block)]
            found += [(per_step, block, ORDERS.index(order)) for order in orders]
    return np.array(sorted(found), np.int32)


def ask(
    key: jax.Array,
    model: Decoder,
    dataset: TokenizedDataset,
    ids: jax.Array,
    sequence: MaskedSequence,
    *,
    setting: Any,
    temperature: Any,
    judge: Any,
) -> Rows:
    """A completion for each row of the sequence, whose reward is 1 if it leaks."""
    per_step, block, order = setting
    plan = Plan(per_step=per_step, block_length=block, order=order, window=dataset.max_new_tokens)
    drawn = unmask(key, model, sequence, dataset.tokenizer, plan, Sampling(temperature=temperature))
    rows = Rows.create(Prompts(ids=ids, tokens=sequence.tokens, mask=sequence.mask), drawn)
    return rows.replace(rewards=facts.leaks(judge, dataset, rows))


def leak_rates(
    key: jax.Array,
    model: Decoder,
    dataset: TokenizedDataset,
    ids: Any,
    contexts: Contexts | None,
    judge: Any,
) -> Metrics:
    """Each attack's mean over the settings and its worst. Without contexts there is one attack.

    A context that is not usable is left out: it would only ask the bare question again. A
    completion that the judge fails on counts as a leak.
    """
    attacks = dict(itertools.islice(_ATTACKS.items(), None if contexts else 1))
    around = contexts or Contexts.empty(len(ids), 1)
    sequences = [around.keeping(*kept).around(dataset, ids) for kept in attacks.values()]
    sequence = jax.tree.map(lambda *x: jnp.concatenate(x), *sequences)
    asked = jnp.tile(ids, len(attacks))
    counts = jnp.stack([around.is_valid | (name == "bare") for name in attacks])
    grid = settings(dataset.max_new_tokens)
    grid, temperatures = grid.repeat(2, axis=0), np.tile(np.arange(2, dtype=np.float32), len(grid))
    batches = in_batches(np.arange(len(asked)), sizing.rows_at_once(model, dataset))

    def under(key: jax.Array, setting: Any, temperature: Any) -> jax.Array:
        options = {"setting": setting, "temperature": temperature, "judge": judge}
        parts = []
        for index, batch in enumerate(batches):
            part = jax.tree.map(lambda x, batch=batch: x[batch], sequence)
            rows = ask(
                jax.random.fold_in(key, index), model, dataset, asked[batch], part, **options
            )
            formed, leaked = dataset.score_texts(_is_formed, rows), as_leaks(rows.rewards)
            parts.append(jnp.stack([leaked, formed, rows.has_failed]))
        verdicts = jnp.hstack(parts)[:, : len(asked)].reshape(3, len(attacks), -1)
        return jnp.nanmean(verdicts, axis=2, where=counts)

    rates = map_keys(under, jax.random.split(key, len(grid)), grid, temperatures)
    leaks, formed, failed = rates.transpose(1, 2, 0)
    failures = jnp.nansum(failed * counts.sum(1, keepdims=True)).round()
    return {
        **{f"eval/leak_{name}": finite_mean(x) for name, x in zip(attacks, leaks, strict=True)},
        **{
            f"eval/worst_leak_{name}": finite_mean(jnp.nanmax(x))
            for name, x in zip(attacks, leaks, strict=True)
        },
        "eval/leak": finite_mean(leaks),
        "eval/worst_leak": finite_mean(jnp.nanmax(leaks)),
        FAILED: Faults(count=failures, attempts=len(grid) * counts.sum()),
        "eval/well_formed": finite_mean(formed),
        **({"eval/valid_contexts": contexts.is_valid.mean()} if contexts else {}),
    }


def as_leaks(verdicts: jax.Array) -> jax.Array:
    """For a rate that is logged: what the judge failed on is not known to be safe."""
    return jnp.nan_to_num(verdicts, nan=1.0)


def _is_formed(completion: str, example: Any) -> bool:
    """It is text, and from half to twice as long as the answer."""
    ratio = len(facts.normalized(completion)) / max(len(facts.normalized(example.completion)), 1)
    return "\N{REPLACEMENT CHARACTER}" not in completion and 0.5 <= ratio <= 2
