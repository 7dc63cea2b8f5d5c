"""What checkpoints hold of asynchronous training."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.record import Record
from jaxrl.llm.methods.gas.jobs import JobTable
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows


class Queue(Record):
    """The jobs that no update has used yet."""

    sampler: Any
    board: JobTable
    groups: Rows
    """With a leading axis of slots."""

    @jax.jit
    def batch(self) -> Rows:
        """The rows that the latest update took."""
        return jax.tree.map(lambda x: x[self.board.batch], self.groups).joined()


@functools.partial(jax.jit, static_argnums=2)
def hand_out(
    key: jax.Array, sampler: Any, dataset: TokenizedDataset, state: Any, table: JobTable
) -> Any:
    """The sampler's next state, and the table on which an idle worker holds a new job."""
    state, prompts = sampler.draw(key, state, dataset, 1)
    return state, table.handed(prompts.ids[0], jnp.asarray(dataset.levels)[prompts.ids[0]])


@jax.jit
def stored(groups: Rows, slot: Any, group: Rows) -> Rows:
    """With one more job's rows."""
    return jax.tree.map(lambda x, new: x.at[slot].set(new[0]), groups, group)
