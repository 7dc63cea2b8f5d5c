"""Puts trained weights into a batch's fresh state, and takes them out of a finished one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Algorithm, lockstep, trees
from jaxrl.rl.transfer import Transfer, weights, with_arrays
from jaxrl.storage.first_weights import FirstWeights

# Without a directory, a result keeps no more than this of each run besides its policy.
_MOST_BYTES_KEPT = 100_000_000


def with_weights(
    transfer: Transfer,
    algorithms: Any,
    state: Any,
    sources: Sequence[FirstWeights],
    *,
    is_stacked: bool,
) -> Any:
    """No compiled program sees them before they are in the state, so none depends on them."""
    parts = [
        x.policy if x.arrays is None else {name: x.arrays[name] for name in transfer.learned}
        for x in sources
    ]
    given: Any = jax.tree.map(lambda *x: np.stack(x), *parts) if is_stacked else parts[0]
    if sources[0].arrays is None and is_stacked:
        given = jax.vmap(transfer.from_policy)(algorithms, state, given)
    elif sources[0].arrays is None:
        given = transfer.from_policy(jax.tree.map(lambda x: x[0], algorithms), state, given)
    fresh = trees.named_leaves(state)
    # Each is copied, since a network and its target may be one array, and both are donated.
    placed = {
        name: jnp.copy(lockstep.put(np.asarray(x, fresh[name].dtype), fresh[name].sharding))
        for name, x in given.items()
    }
    return with_arrays(state, placed)


def learned_by_each(algorithm: Algorithm, state: Any, count: int, *, is_stacked: bool) -> list[Any]:
    """The weights of a batch's first runs, on the host, or nothing if they are too large."""
    arrays = weights(state, algorithm)
    if trees.size_in_bytes(arrays) > _MOST_BYTES_KEPT * count:
        return []
    arrays = jax.tree.map(lockstep.to_host, arrays)
    if not is_stacked:
        return [jax.tree.map(np.array, arrays)]
    return [{name: np.array(x[index]) for name, x in arrays.items()} for index in range(count)]
