"""Other libraries let a state's types drift, and a loop's carry must keep them."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError


def cast_like(tree: Any, first: Any, task: str) -> Any:
    """In the shapes and dtypes that `reset` gave, unless that would cut fractions off."""

    def cast(path: Any, x: Any, old: Any) -> jax.Array:
        is_float = [jnp.issubdtype(jnp.result_type(one), jnp.floating) for one in (x, old)]
        if is_float == [True, False]:
            raise ConfigError(
                f"{task} resets {jax.tree_util.keystr(path)} to a whole number, and then steps it "
                "to a float. Reset it to a float."
            )
        return jnp.asarray(x, old.dtype).reshape(old.shape)

    return jax.tree.map_with_path(cast, tree, first)
