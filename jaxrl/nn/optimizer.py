"""Gradient steps by optax, whose rates may be traced, and which skip a non-finite gradient."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxrl.core import Record, hardware, static, trees
from jaxrl.nn.networks import Params
from jaxrl.nn.user_optimizers import UserOptimizer, UserSchedule

OptimizerName = Literal["adam", "adamw", "sgd", "rmsprop", "adafactor", "lion", "muon"]
WITH_WEIGHT_DECAY = ("adamw", "lion", "muon")

Model = TypeVar("Model", bound=Any)


class Optimizer(Record):
    """What `OptimizerOptions.make_optimizer` returns.

    Attributes:
      schedule: It takes the place of `learning_rate`.
      max_grad_norm: The whole gradient is clipped to it first, unless it is None.
      weight_decay: Of matrices, decoupled from the gradient. Only `per_leaf` Adam takes one.
      per_leaf: Keeps Adam's moments leaf by leaf, so that they are sharded as the weights are.
        Otherwise they are one vector: a few large kernels run and compile faster than many small.
      is_stacked: Whether the weights are those of several networks, along a first axis.
    """

    learning_rate: Any
    max_grad_norm: Any = None
    weight_decay: Any = 0.0
    rule: OptimizerName | UserOptimizer = static(default="adam")
    schedule: UserSchedule | None = static(default=None)
    betas: tuple[float, float] = static(default=(0.9, 0.999))
    epsilon: float = static(default=1e-8)
    per_leaf: bool = static(default=False)
    is_stacked: bool = static(default=False)

    def init(self, params: Params) -> Any:
        """The optimiser's state."""
        for given in (self.rule, self.schedule):
            if isinstance(given, UserOptimizer | UserSchedule):
                given.check()
        return trees.strongly_typed(self._transformation().init(self._packed(params)[0]))

    def update(
        self, params: Params, gradients: Params, state: Any
    ) -> tuple[Params, Any, jax.Array]:
        """One step. Returns the weights, the state and whether the step was skipped."""
        (weights, unpack), gradients = self._packed(params), self._packed(gradients)[0]
        norm = optax.tree.norm(gradients)
        finite = jnp.isfinite(norm)
        if self.max_grad_norm is not None:
            # By one factor: `optax.clip_by_global_norm` divides every entry, which is slower.
            gradients = optax.tree.scale(jnp.minimum(1.0, self.max_grad_norm / norm), gradients)
        steps, new_state = self._transformation().update(gradients, state, weights)
        moved = optax.apply_updates(weights, steps), trees.strongly_typed(new_state)
        # Not `optax.apply_if_finite`: it adds to stored states, and its `cond` stalls a GPU.
        weights, state = trees.select(finite, moved, (weights, state))
        if not self.per_leaf:  # Or each kernel that reads a weight would update and round it anew.
            weights = jax.tree.map(hardware.computed_once, weights)
        return unpack(weights), state, ~finite

    def descend(
        self, loss: Callable[[Model], tuple[jax.Array, Any]], model: Model, state: Any
    ) -> tuple[Model, Any, Any, jax.Array]:
        """One step on the `params` of a record.

        Returns the record, the state, the loss's second output and whether the step was skipped.
        """
        gradient_of = jax.grad(lambda params: loss(model.replace(params=params)), has_aux=True)
        gradients, parts = gradient_of(model.params)
        params, state, skipped = self.update(model.params, gradients, state)
        return model.replace(params=params), state, parts, skipped

    def _packed(self, tree: Params) -> tuple[Any, Callable[[Any], Params]]:
        if self.rule == "adam" and not self.per_leaf:
            return ravel_pytree(tree)
        if not self.is_stacked:  # Other optimisers may pick weights by name or by shape.
            return tree, lambda same: same
        count = len(jax.tree.leaves(tree)[0])
        networks = [jax.tree.map(operator.itemgetter(i), tree) for i in range(count)]
        return networks, lambda moved: jax.tree.map(lambda *x: jnp.stack(x), *moved)

    def _transformation(self) -> optax.GradientTransformation:
        rate = self.schedule or self.learning_rate
        if isinstance(self.rule, UserOptimizer):
            return self.rule(rate)
        decayed = {"weight_decay": self.weight_decay, "mask": _matrices}
        named: dict[str, Callable[[Any], optax.GradientTransformation]] = {
            "adam": self._adam,
            "adamw": lambda rate: optax.adamw(rate, *self.betas, self.epsilon, **decayed),
            "sgd": functools.partial(optax.sgd, momentum=0.9),
            "rmsprop": optax.rmsprop,
            "adafactor": optax.adafactor,
            "lion": functools.partial(optax.lion, **decayed),
            "muon": functools.partial(optax.contrib.muon, weight_decay=self.weight_decay),
        }
        return named[self.rule](rate)

    def _adam(self, rate: Any) -> optax.GradientTransformation:
        """Its state is Adam's alone, as checkpoints have it, and not that of a chain."""
        adam = optax.scale_by_adam(*self.betas, eps=self.epsilon)

        def update(gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
            direction, new_state = adam.update(gradients, state)
            if self.per_leaf:
                decay = optax.add_decayed_weights(self.weight_decay, _matrices)
                direction = decay.update(direction, decay.init(params), params)[0]
            size = rate(state.count) if callable(rate) else rate
            return optax.tree.scale(-size, direction), new_state

        return optax.GradientTransformation(adam.init, update)


def _matrices(params: Params) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)
