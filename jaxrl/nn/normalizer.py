"""Running means and variances, and the observation preprocessing built on them."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Record, static, trees, unknown_name

_MIN_VARIANCE = 1e-8
# An input that has been constant so far must not swamp the network when it first moves.
_MAX_DEVIATIONS = 10.0


class Moments(Record):
    """The mean and variance of everything seen so far. Starts as the identity transform."""

    count: jax.Array
    mean: jax.Array
    variance: jax.Array

    @classmethod
    def create(cls, shape: tuple[int, ...] = ()) -> Self:
        """Moments of no samples."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(count=jnp.zeros((), jnp.float32), mean=zeros, variance=zeros + 1)

    def update(self, samples: jax.Array, valid: jax.Array) -> Self:
        """Adds the valid rows of `samples`, by the pairwise formula of Chan et al. (1979)."""
        rows = valid.reshape(-1, *(1,) * self.mean.ndim)
        samples = samples.astype(jnp.float32)
        added = valid.sum(dtype=jnp.float32)
        mean = jnp.mean(samples, axis=0, where=rows)
        variance = jnp.mean(jnp.square(samples - mean), axis=0, where=rows)
        share = added / (self.count + added)
        shift = mean - self.mean
        merged = self.replace(
            count=self.count + added,
            mean=self.mean + share * shift,
            variance=(1 - share) * (self.variance + share * shift**2) + share * variance,
        )
        # No valid rows, or an overflow, leave the moments as they were.
        return trees.select(trees.all_finite(merged), merged, self)

    @property
    def std(self) -> jax.Array:
        """The standard deviation, kept away from zero."""
        return jnp.sqrt(self.variance + _MIN_VARIANCE)

    def normalize(self, x: jax.Array) -> jax.Array:
        """Standardises `x`."""
        return (x.astype(jnp.float32) - self.mean) / self.std

    def denormalize(self, x: jax.Array) -> jax.Array:
        """Undoes `normalize`."""
        return x * self.std + self.mean


class ObservationNormalizer(Record):
    """Picks the parts of an observation that a network may see, and standardises them.

    An array observation gives an array. Any other pytree gives a dict, keyed by dotted path.
    """

    moments: dict[str, Moments]
    enabled: bool = static()

    @classmethod
    def create(cls, observation: Any, keys: tuple[str, ...] | None, enabled: bool) -> Self:
        """A normaliser for the given entries of one observation, or for all of it."""
        parts = select_keys(observation, keys)
        moments = {name: Moments.create(part.shape) for name, part in parts.items()}
        return cls(moments=moments, enabled=enabled)

    def update(self, observations: Any, valid: jax.Array) -> Self:
        """Adds the valid rows of a batch to the statistics."""
        if not self.enabled:
            return self
        parts = trees.named_leaves(observations)
        moments = {name: old.update(parts[name], valid) for name, old in self.moments.items()}
        return self.replace(moments=moments)

    def emptied(self) -> Self:
        """The same normaliser before it saw anything."""
        blank = {name: Moments.create(old.mean.shape) for name, old in self.moments.items()}
        return self.replace(moments=blank)

    def __call__(self, observation: Any) -> Any:
        """The network's input, for one observation or a batch."""
        parts = trees.named_leaves(observation)
        inputs = {name: jnp.asarray(parts[name], jnp.float32) for name in self.moments}
        if self.enabled:
            inputs = {
                name: self.moments[name].normalize(x).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
                for name, x in inputs.items()
            }
        return inputs.get("", inputs)

    def example(self, dtype: Any = jnp.float32) -> Any:
        """Zeros in the shapes of the entries that it picks, by dotted path."""
        parts = {name: jnp.zeros(x.mean.shape, dtype) for name, x in self.moments.items()}
        return parts.get("", parts)

    def observed(self, observation: Any) -> Any:
        """An observation without the entries that are not picked."""
        return _only_entries(observation, self.moments)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        """The leading axes that `observation` has beyond one example's."""
        given = {name: part.shape for name, part in trees.named_leaves(observation).items()}
        expected = {name: moments.mean.shape for name, moments in self.moments.items()}
        first = next(iter(expected))
        shape = given.get(first, ())
        batch: tuple[int, ...] = shape[: len(shape) - len(expected[first])]
        if any(given.get(name) != batch + example for name, example in expected.items()):
            raise ConfigError(
                f"The policy expects observations of shape {expected.get('', expected)}, "
                f"after any batch axes, but got {given.get('', given)}."
            )
        return batch


def select_keys(observation: Any, keys: tuple[str, ...] | None) -> Mapping[str, Any]:
    """The leaves of an observation that lie under `keys`, by dotted path."""
    parts = trees.named_leaves(observation)
    if keys is None:
        return parts
    if "" in parts:
        raise ConfigError(f"Observation keys {keys} were given, but the observation is one array.")
    if not keys:
        raise ConfigError(f"No observation keys were given. Choose from {', '.join(parts)}.")
    selected = {}
    for key in keys:
        found = {name: part for name, part in parts.items() if f"{name}.".startswith(f"{key}.")}
        if not found:
            raise unknown_name("observation key", key, parts)
        selected.update(found)
    return selected


def _only_entries(observation: Any, names: Collection[str]) -> Any:
    """Keeps the leaves with these dotted paths. A dict loses the others, and a tuple has None."""
    if "" in names:
        return observation

    def kept(path: Any, part: Any) -> Any:
        prefix = f"{jax.tree_util.keystr(path, simple=True, separator='.')}."
        inside = [x[len(prefix) :] for x in names if f"{x}.".startswith(prefix)]
        return _only_entries(part, inside) if inside else None

    rest = jax.tree.map_with_path(kept, observation, is_leaf=lambda x: x is not observation)
    return {k: x for k, x in rest.items() if x is not None} if isinstance(rest, dict) else rest
