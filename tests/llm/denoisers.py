from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl import llm
from jaxrl.core.record import Record, static
from jaxrl.llm.generation.unmasking import MaskedSequence
from jaxrl.llm.training import updates
from jaxrl.llm.training.rows import Prompts

MASK = 2


class Table(Record):
    """A denoiser of two tokens whose logits are `params[state, position]`. It reads no prompt."""

    params: Any
    architecture: Any = static(default=llm.Architecture(vocab_size=2, causal=False))
    mesh: Any = static(default=None)

    def hidden(self, tokens, mask):
        length = self.params.shape[1]
        logits = self.params[tokens[:, -length:] @ 3 ** jnp.arange(length)]
        return jnp.pad(logits, [(0, 0), (tokens.shape[1] - length - 1, 1), (0, 0)]), None

    def logits(self, hidden):
        return hidden


def random_table(length):
    return Table(
        params=np.random.default_rng(0).standard_normal((3**length, length, 2), np.float32)
    )


def blank(rows, length, prompt=(0,)):
    tokens = np.tile(np.int32(prompt), (rows, 1))
    return MaskedSequence.around((tokens, tokens >= 0), length)


def as_rows(drawn, group_size=1):
    ids = jnp.zeros(len(drawn.tokens) // group_size, jnp.int32)
    prompts = Prompts(ids=ids, tokens=ids[:, None], mask=ids[:, None] == 0)
    support = {} if drawn.support is None else {"support": drawn.support}
    return llm.Rows.create(prompts, drawn).replace(notes={"step": drawn.step, **support})


def gradient(model, views, loss):
    sizes = {"length_limit": 1, "rows_at_once": len(views.tokens)}
    options = updates.UpdateOptions(loss=loss, sampling=llm.Sampling(), **sizes)
    return updates.gradient(model.params, model, views, options)[0]
