"""Which arrays of a state are learned, and how a new run gets those of another run or a policy."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Algorithm, Config, ConfigError, Policy, Record, describe, trees
from jaxrl.core.environment import abstract_key
from jaxrl.core.problem import StaticProblem
from jaxrl.core.record import type_name
from jaxrl.rl.collector import EnvSlot
from jaxrl.rl.frame_replay import FrameReplay
from jaxrl.rl.replay import Replay

Arrays = dict[str, Any]
"""By the dotted paths of a tree's leaves."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transfer:
    """Where an algorithm keeps its weights on a problem.

    Attributes:
      state: The shapes of its state.
      policy: Those of its policy.
      learned: The arrays of the state that it takes from a run.
      routes: The name in its policy of each array of the state that the policy holds, and of
        each that begins as a copy of one, as a target network does.
      computed: The learned arrays of the policy that are none of the state's.
    """

    state: Any
    policy: Policy
    learned: Arrays
    routes: dict[str, str]
    computed: list[str]

    def from_policy(self, algorithm: Algorithm, state: Any, policy: Policy) -> Arrays:
        """The arrays of a fresh state that a policy replaces."""
        given, fresh = trees.named_leaves(policy), trees.named_leaves(state)
        routed = with_arrays(state, {name: given[own] for name, own in self.routes.items()})
        loaded = trees.named_leaves(algorithm.with_policy(routed, policy))
        return {name: x for name, x in loaded.items() if x is not fresh[name]}

    def in_policy(self, algorithm: Algorithm) -> frozenset[str]:
        """The names of those."""
        if self.computed and type(algorithm).with_policy is Algorithm.with_policy:
            raise ConfigError(
                f"{algorithm.label} computes its policy's {self.computed[0]} from its state, so it "
                "cannot take that from a policy. Start from a run, or define its with_policy."
            )
        return frozenset(jax.eval_shape(self.from_policy, algorithm, self.state, self.policy))

    def has_critic(self, algorithm: Algorithm) -> bool:
        """Whether it learns any network that its policy does not hold."""
        others = self.learned.keys() - self.in_policy(algorithm)
        return any(self.learned[x].ndim > 1 and _is_float(self.learned[x]) for x in others)


@dataclasses.dataclass(frozen=True)
class Hold:
    """For so many iterations, these arrays of the state keep the values that they began with."""

    iterations: int
    names: frozenset[str]

    def of(self, state: Any) -> Arrays:
        """Those arrays."""
        return {name: x for name, x in trees.named_leaves(state).items() if name in self.names}

    def restored(self, before: Arrays, state: Any, iteration: Any) -> Any:
        """The state after an iteration, given what `of` was before it."""
        is_held = jnp.asarray(iteration < self.iterations)
        return with_arrays(state, trees.select(is_held, before, self.of(state)))


@functools.lru_cache(maxsize=64)
def transfer_of(structure: Any, problem: StaticProblem) -> Transfer:
    """For an algorithm's static options. It is traced, and not run."""
    algorithm = structure.unflatten([jax.ShapeDtypeStruct((), jnp.float32)] * structure.num_leaves)
    twins: dict[str, list[str]] = {}
    direct: dict[str, str] = {}
    computed: list[str] = []

    def init(algorithm: Algorithm, key: jax.Array) -> Any:
        state, groups = algorithm.init(key, problem.problem), dict[Any, list[str]]()
        for name, leaf in weights(state, algorithm).items():
            twins[name] = groups.setdefault((id(leaf), name.rpartition(".")[2]), [])
            twins[name].append(name)
        return trees.strongly_typed(state)

    def policy_of(algorithm: Algorithm, state: Any) -> Policy:
        names = {id(leaf): name for name, leaf in weights(state, algorithm).items()}
        for own, leaf in weights(policy := algorithm.policy(state)).items():
            if id(leaf) in names:
                direct[names[id(leaf)]] = own
            elif isinstance(leaf, jax.Array):
                computed.append(own)
        return policy

    state = jax.eval_shape(init, algorithm, abstract_key())
    policy, routes = jax.eval_shape(policy_of, algorithm, state), {}
    for name, group in twins.items():  # A target network starts as the very arrays that it follows.
        if held := [x for x in group if x in direct]:
            routes[name] = direct[max(held, key=functools.partial(_common_end, name))]
    learned = {
        name: x
        for name, x in weights(state, algorithm).items()
        if x.size and (x.ndim or _is_float(x) or name in routes)  # The others count something.
    }
    return Transfer(state=state, policy=policy, learned=learned, routes=routes, computed=computed)


def weights(tree: Any, owner: Any = None) -> Arrays:
    """The arrays but for optimisers, replay, environments, options and what `starts_afresh`."""
    return {name: x for name, x in _parts(tree, "", owner) if jax.tree_util.all_leaves([x])}


def with_arrays(tree: trees.Tree, arrays: Mapping[str, Any]) -> trees.Tree:
    """A tree with some of its leaves replaced."""
    leaves = [arrays.get(name, x) for name, x in trees.named_leaves(tree).items()]
    replaced: trees.Tree = jax.tree.unflatten(jax.tree.structure(tree), leaves)
    return replaced


def layout(policy: Policy) -> dict[str, str]:
    """All that must agree for one policy's weights to mean the same in another."""
    found = {}
    for name, part in _parts(policy, "policy", with_configs=True):
        if isinstance(part, Record):
            found[name] = type_name(type(part))
            own = vars(part).keys() - dict(_children(part)).keys() - _fresh_fields(part)
            for field in sorted(own & getattr(part, "__dataclass_fields__", {}).keys()):
                found[f"{name}.{field}"] = str(describe(getattr(part, field)))
        elif isinstance(part, Mapping):
            found[name] = f"the entries {sorted(map(str, part))}"
        elif hasattr(part, "dtype"):
            found[name] = f"{part.dtype}{list(part.shape)}"
    return found


def _parts(
    part: Any, name: str, owner: Any = None, *, with_configs: bool = False
) -> Iterator[tuple[str, Any]]:
    is_key = hasattr(part, "dtype") and jnp.issubdtype(part.dtype, jax.dtypes.prng_key)
    is_optax = type(part).__module__.partition(".")[0] == "optax"
    if is_key or is_optax or isinstance(part, EnvSlot | Replay | FrameReplay):
        return
    if isinstance(part, Config) and not with_configs:
        return
    yield name, part
    fresh = _fresh_fields(part) | _fresh_fields(owner)
    for key, child in _children(part):
        is_option = isinstance(part, Config) and not isinstance(child, Config)
        if not (key in fresh or key.endswith("optimizer_state") or is_option):
            yield from _parts(child, f"{name}.{key}" if name else key, with_configs=with_configs)


def _children(part: Any) -> list[tuple[str, Any]]:
    found = jax.tree.leaves_with_path(part, is_leaf=lambda x: x is not part)
    return [(jax.tree_util.keystr(path, simple=True), x) for path, x in found if path]


def _fresh_fields(part: Any) -> set[str]:
    return {name for base in type(part).__mro__ for name in vars(base).get("starts_afresh", ())}


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _common_end(first: str, second: str) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
