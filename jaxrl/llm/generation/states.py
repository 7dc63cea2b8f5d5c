"""The states of a delta rule, for rows whose tables list pages.

Each page of a prompt has the state after its last token. All pages of a slot's reply share one.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jaxrl.core import trees
from jaxrl.llm.generation.layout import Layout
from jaxrl.llm.generation.pages import Pass, mesh_axes, on_each_device, pages_at
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.delta import DeltaView
from jaxrl.llm.models.layers import Block
from jaxrl.llm.models.stack import apply_block


def apply_to_states(
    architecture: Architecture,
    mesh: Mesh | None,
    layout: Layout,
    block: Block,
    x: jax.Array,
    rows: Pass,
    states: Any,
) -> tuple[jax.Array, Any]:
    """A delta rule's block. It goes on from the state of the token before."""

    def states_at(rows: Pass, places: jax.Array) -> jax.Array:
        pages = pages_at(rows, places, layout.page)
        of_replies = jnp.minimum(pages, layout.slots * layout.reply_pages)
        return pages - of_replies - -of_replies // layout.reply_pages

    def read(rows: Pass, states: Any) -> Any:
        before = jax.tree.map(lambda x: x[states_at(rows, rows.places - 1)], states)
        return trees.select(rows.places > 0, before, trees.zeros_like(before))

    def write(rows: Pass, states: Any, after: Any) -> Any:
        own = states_at(rows, rows.places)
        return jax.tree.map(lambda x, new: x.at[own].set(new.astype(x.dtype)), states, after)

    by_row = PartitionSpec(mesh_axes(mesh, 1)[0])
    before = on_each_device(mesh, read, by_row, by_row)(rows, states)
    # A page's padding follows its tokens, where it would decay the state, so it is moved first.
    padding = (rows.tokens < 0).sum(1)
    view = DeltaView(mask=_rolled(rows.tokens >= 0, padding))
    x, after = apply_block(architecture, block, _rolled(x, padding), view, before)
    return _rolled(x, -padding), on_each_device(mesh, write, by_row, by_row)(rows, states, after)


def _rolled(x: jax.Array, shifts: jax.Array) -> jax.Array:
    if x.shape[1] == 1:
        return x
    return jax.vmap(lambda row, shift: jnp.roll(row, shift, axis=0))(x, shifts)
