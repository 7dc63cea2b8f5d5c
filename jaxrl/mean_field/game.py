"""What defines a mean-field game. Both the exact and the sampled dynamics are derived from it."""

import abc
import dataclasses
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Config, ConfigError, Record, describe
from jaxrl.core.behaviour.reach import digest_of_value
from jaxrl.core.behaviour.traces import Traceable
from jaxrl.core.environment import abstract_key
from jaxrl.core.problem import public_data
from jaxrl.core.record import type_name

Outcomes = Any
"""The index of one state, or a pair of equally long vectors: indices and their probabilities."""


class Aggregate(Record):
    """The state of the whole game at one time, which no single agent can change."""

    time: jax.Array
    distribution: jax.Array
    """The population's share in each state."""
    noise: Any
    """This time's entry of the common noise."""
    summary: Any
    """What `summarize` made of the other three."""


class MeanFieldGame(Config, abc.ABC):
    """Very many interchangeable agents, with finitely many states and actions.

    Annotated attributes are options. The methods are pure JAX functions of one agent, whose state
    and action are indices. It moves, is disturbed, and is paid, `horizon` times.

    Attributes:
      num_states, num_actions, horizon: Every game sets these.
      gamma: The discount, which is 1 unless set.
      actions_are_shares: Whether the actions are the midpoints of equal parts of [0, 1].
    """

    if TYPE_CHECKING:  # Read-only, so that each may be an option, a constant or a property.

        @property
        def num_states(self) -> int: ...
        @property
        def num_actions(self) -> int: ...
        @property
        def horizon(self) -> int: ...
        @property
        def gamma(self) -> float: ...

    else:
        gamma = 1.0

    actions_are_shares = False
    _draws_other_paths = False

    def __init_subclass__(cls) -> None:
        inherited = {field.name for field in dataclasses.fields(cls)}
        for name in inherited.intersection(vars(cls)).difference(inspect.get_annotations(cls)):
            raise ConfigError(
                f"{cls.__name__}.{name} would be ignored, because it is an option of a parent "
                f"class. Annotate it, as in `{name}: int = ...`, to change the default."
            )
        super().__init_subclass__()

    @abc.abstractmethod
    def move(self, state: jax.Array, action: jax.Array, now: Aggregate) -> Outcomes:
        """Where an action leads."""

    @abc.abstractmethod
    def reward(
        self, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
    ) -> jax.Array:
        """The reward in the state before the move. `after` is the aggregate that follows it."""

    def terminal_reward(
        self, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
    ) -> jax.Array:
        """Replaces `reward` in the last step."""
        return self.reward(state, action, now, after)

    def disturb(self, state: jax.Array, now: Aggregate) -> Outcomes:
        """An agent's own noise after its move. Here it is paid for once, not for every action."""
        return state

    def initial_distribution(self, noise: Any) -> Any:
        """The shares at time 0, given that time's noise."""
        return jnp.full(self.num_states, 1 / self.num_states)

    def summarize(self, now: Aggregate) -> Any:
        """Means, prices or anything else that all agents need. It is computed once a step."""
        return ()

    def observe(self, now: Aggregate) -> Any:
        """The vector that all agents see, scaled for a network. By default, the time."""
        return jnp.array([now.time / self.horizon])

    def list_noise(self) -> Sequence[tuple[float, Any]] | None:
        """Every path of the common noise after its probability, or None if they are too many.

        A path is an array, or a dict of arrays, with an entry for each time from 0 to `horizon`.
        """
        draws_its_own = type(self).draw_noise is not MeanFieldGame.draw_noise
        return None if draws_its_own else [(1.0, np.zeros(self.horizon + 1))]

    def draw_noise(self, key: jax.Array) -> Any:
        """One random path. Only a game that does not list its paths needs it."""
        raise NotImplementedError(f"{self.name} needs either list_noise or draw_noise.")

    def state_features(self, state: jax.Array) -> Any:
        """A vector that describes a state to networks. With None, they learn one for each."""
        return None

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The grid whose flat indices the states are. Reports draw its first axis."""
        return (self.num_states,)

    @property
    def name(self) -> str:
        """The name shown in reports."""
        return type(self).__name__

    def describe(self) -> dict[str, Any]:
        """JSON data that identifies the game. A run refuses to continue if it changes."""
        options = {x.name: describe(getattr(self, x.name)) for x in dataclasses.fields(self)}
        sizes = ("num_states", "num_actions", "horizon", "gamma")
        constants = public_data(type(self)) | {x: describe(getattr(self, x, None)) for x in sizes}
        return {
            "name": self.name,
            "family": "mean_field",
            "type": type_name(type(self)),
            "options": options,
            "constants": {name: x for name, x in constants.items() if name not in options},
        }

    def _behaviour_trace(self) -> Traceable:
        return _traceable(self)


def aggregate_of(game: MeanFieldGame, time: Any, distribution: Any, noise: Any) -> Aggregate:
    """The aggregate state with its summary. No gradient flows into it."""
    now = Aggregate(
        time=time, distribution=jnp.asarray(distribution, float), noise=noise, summary=()
    )
    now = now.replace(summary=game.summarize(now))
    return jax.lax.stop_gradient(jax.tree.map(jnp.asarray, now))


def as_arrays(path: Any) -> Any:
    """A path with its lists and tuples of numbers turned into arrays."""

    def is_series(node: Any) -> bool:
        if isinstance(node, tuple):
            return all(isinstance(x, list | tuple) or np.isscalar(x) for x in node)
        return isinstance(node, list)

    return jax.tree.map(lambda x: jnp.asarray(x) if is_series(x) else x, path, is_leaf=is_series)


def _traceable(game: MeanFieldGame) -> Traceable:
    """Its methods, of any state, action, population and noise."""
    listed = None if (paths := game.list_noise()) is None else list(paths)
    listing = digest_of_value(listed)  # There may be thousands of paths.

    def one_path(key: jax.Array) -> Any:
        return as_arrays(game.draw_noise(key) if listed is None else listed[0][1])

    def results(key: jax.Array, state: jax.Array, action: jax.Array, *times: Any) -> dict[str, Any]:
        now, after = (aggregate_of(game, x.time, x.distribution, x.noise) for x in times)
        return {
            "noise": one_path(key) if listed is None else np.array(list(listing.encode())),
            "initial_distribution": jnp.asarray(game.initial_distribution(now.noise)),
            "move": game.move(state, action, now),
            "disturb": game.disturb(state, now),
            "reward": game.reward(state, action, now, after),
            "terminal_reward": game.terminal_reward(state, action, now, after),
            "observe": game.observe(now),
            "state_features": game.state_features(state),
        }

    index: Any = jax.ShapeDtypeStruct((), jnp.int32)
    key = abstract_key()
    noise = jax.eval_shape(lambda key: jax.tree.map(lambda x: x[0], one_path(key)), key)
    shares: Any = jax.ShapeDtypeStruct((game.num_states,), jnp.float32)
    time = Aggregate(time=index, distribution=shares, noise=noise, summary=())
    return results, (key, index, index, time, time)
