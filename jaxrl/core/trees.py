"""Small operations on pytrees."""

import functools
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.core.random_streams import normal

Tree = TypeVar("Tree")


def select(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """Chooses between two trees. The condition's axes are the leading axes of every leaf."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        trailing = (1,) * (jnp.ndim(a) - condition.ndim)
        return jnp.where(condition.reshape(condition.shape + trailing), a, b)

    return jax.tree.map(choose, if_true, if_false)


def all_finite(tree: Any) -> jax.Array:
    """Whether no leaf holds a NaN or an infinity."""
    checks = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]
    return functools.reduce(jnp.logical_and, checks, jnp.array(True))


def zeros_like(tree: Tree) -> Tree:
    """Zeros with the shapes and dtypes of a tree's leaves."""
    return jax.tree.map(jnp.zeros_like, tree)


def merge_leading_axes(tree: Tree) -> Tree:
    """Turns the axes [time, slot] of every leaf into one axis of rows."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def add_noise(key: jax.Array, tree: Tree, std: Any) -> Tree:
    """Adds independent Gaussian noise to every entry."""
    leaves, structure = jax.tree.flatten(tree)
    noisy = [
        leaf + std * normal(key, leaf.shape, leaf.dtype)
        for key, leaf in zip(jax.random.split(key, len(leaves)), leaves, strict=True)
    ]
    result: Tree = jax.tree.unflatten(structure, noisy)
    return result


def strongly_typed(tree: Tree) -> Tree:
    """The tree as arrays without weak types, which would make a loop's carry change type."""

    def strong(leaf: Any) -> jax.Array:
        array = jnp.asarray(leaf)
        return jnp.array(array, array.dtype) if jax.typeof(array).weak_type else array

    return jax.tree.map(strong, tree)


def size_in_bytes(tree: Any) -> int:
    """The total size of a tree's leaves, which may be abstract."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def named_leaves(tree: Any) -> dict[str, Any]:
    """The leaves under dotted paths, in the tree's own order."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def type_difference(before: Any, after: Any, what: str) -> str | None:
    """Says how two trees differ in structure, shape or dtype, or returns None."""
    old, new = named_leaves(before), named_leaves(after)
    if len({jax.tree.structure(before), jax.tree.structure(after)}) > 1:
        return f"{what} changes its structure, from {list(old)} to {list(new)}"
    for name in old:
        was, now = (f"{leaf.dtype}{list(leaf.shape)}" for leaf in (old[name], new[name]))
        if was != now:
            return f"{f'{what} {name}'.strip()} changes from {was} to {now}"
    return None
