import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import llm
from jaxrl.llm.training.components import StepContext
from jaxrl.llm.training.rows import Prompts, with_rewards
from jaxrl.llm.training.updates import Totals

CHECKPOINTS = Path(__file__).with_name("checkpoints")
"""Made by transformers, with its answers beside them: see `oracle.py`."""
FAMILIES = ("llama", "qwen2", "qwen3")
GREEDY = llm.Sampling(temperature=0)
KEY = jax.random.key(0)

logits_of = jax.jit(llm.Decoder.__call__)


@functools.cache
def tiny(**options):
    """Weights large enough for every token and position to matter."""
    sizes = {"vocab_size": 12, "hidden_size": 16, "mlp_size": 24, "num_heads": 2}
    model = llm.Decoder.create(KEY, llm.Architecture(**sizes | options))
    return model.replace(params=shaken(model.params))


def shaken(tree):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + 0.3 * rng.standard_normal(x.shape, np.float32), tree)


def rows_of(*lengths):
    rng = np.random.default_rng(1)
    return [rng.integers(0, 12, length).tolist() for length in lengths]


def copy_of(family, folder, **config_changes):
    folder = shutil.copytree(CHECKPOINTS / family, folder / family)
    edit_json(folder / "config.json", **config_changes)
    return folder


def edit_json(path, **changes):
    """`...` removes an entry."""
    content = json.loads(path.read_text(encoding="utf-8")) | changes
    path.write_text(json.dumps({name: x for name, x in content.items() if x is not ...}))


def assert_answers(answers, model, tokenizer, atol):
    """The tokens, logits and greedy replies of a padded batch are those of transformers."""
    conversations = json.loads(str(answers["conversations"]))
    rows = [tokenizer.encode_chat(messages) for messages in conversations]
    batch = llm.pad_left(rows)
    logits = logits_of(model, *batch)
    options = {"max_new_tokens": 24, "sampling": GREEDY}
    replies = llm.sample(KEY, model, *batch, end_tokens=tokenizer.end_tokens, **options)
    texts = llm.generate(model, tokenizer, conversations, **options)
    for index, row in enumerate(rows):
        expected = answers[f"logits_{index}"]
        assert row == answers[f"tokens_{index}"].tolist()
        np.testing.assert_allclose(logits[index, -len(expected) :], expected, 0, atol)
        reply = np.asarray(replies.tokens[index])[replies.mask[index]]
        assert reply.tolist() == answers[f"reply_{index}"].tolist()
        assert texts[index].encode().hex() == answers[f"text_{index}"]


def bare_rows(lengths, width=None, **fields):
    """Rows of these lengths, each with a prompt of its own."""
    mask = jnp.arange(width or max(lengths)) < jnp.array(lengths)[:, None]
    zeros, tokens = jnp.zeros(mask.shape), jnp.zeros(mask.shape, int)
    prompts = Prompts(ids=jnp.arange(len(mask)), tokens=tokens, mask=jnp.ones_like(mask))
    completions = llm.Completions(tokens=tokens, mask=mask, log_probs=zeros, entropies=zeros)
    return llm.Rows.create(prompts, completions).replace(**fields)


class LowTokens(llm.Reward):
    """Graded, so that an untrained model has something to learn from."""

    def __call__(self, key, dataset, rows):
        return -(rows.tokens * rows.mask).sum(1) / rows.mask.sum(1) / 257


def scripted_context(grpo, task, play, iteration=0):
    """`play(prompts, group_size)` gives each row's reward, or whole rows. No model runs."""

    def scripted(key, prompts, group_size):
        made = play(prompts, group_size)
        if isinstance(made, llm.Rows):
            return with_rewards(made, made.rewards)
        ones = jnp.ones((len(made), 1))
        drawn = llm.Completions(
            tokens=ones.astype(int), mask=ones > 0, log_probs=-ones, entropies=ones
        )
        rows = llm.Rows.create(prompts, drawn)
        return with_rewards(
            rows.replace(version=rows.version + iteration), jnp.asarray(made, float)
        )

    context = bare_context(grpo, task, iteration)
    vars(context)["play"] = scripted
    return context


def bare_context(grpo, task, iteration=0):
    nothing = dict.fromkeys(("model", "origin", "reward_state"))
    return StepContext(**vars(grpo.context(task)), iteration=iteration, **nothing)


def rows_saying(dataset, replies, ids=None):
    """One row for each reply, to these examples or else all to the first."""
    encoded = [[*dataset.tokenizer.encode(x), dataset.tokenizer.end_token] for x in replies]
    tokens, mask = (x[:, ::-1] for x in llm.pad_left([row[::-1] for row in encoded]))
    zeros = jnp.zeros(mask.shape)
    drawn = llm.Completions(tokens=tokens, mask=mask, log_probs=zeros, entropies=zeros)
    return llm.Rows.create(dataset.prompts(np.array([0] if ids is None else ids)), drawn)


def loss_gradient(loss, log_probs, rows):
    totals = Totals.of(rows.mask, rows.mask.shape[1])
    return jax.grad(lambda x: loss(x, jnp.zeros_like(x), rows, totals)[0])(jnp.asarray(log_probs))


SMALL_MODEL = llm.Architecture(hidden_size=16, mlp_size=16, num_layers=1, num_heads=2)
LETTERS = [
    {"prompt": f"{x}{'?' * (i % 3)}", "answer": x.upper(), "chosen": x, "rejected": "no"}
    for i, x in enumerate("abcdefghijklmnopqrst")
]
