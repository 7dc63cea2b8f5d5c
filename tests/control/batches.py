import jax
import numpy as np

from jaxrl.rl.experience import Minibatch


def random_batch(rows=32, state_size=3, action_size=2, seed=0):
    rng = np.random.default_rng(seed)
    state, next_state = rng.normal(size=(2, rows, state_size))
    batch = Minibatch(
        actor_inputs=state,
        next_actor_inputs=next_state,
        critic_inputs=state,
        next_critic_inputs=next_state,
        action=rng.uniform(-1, 1, (rows, action_size)),
        reward=rng.normal(size=rows),
        discount=0.9 * (np.arange(rows) % 4 > 0),
    )
    return jax.tree.map(np.float32, batch)


def shaken(tree, seed, scale=0.3):
    """Weights far from their start, where outputs are small and targets equal the networks."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.float32(x + scale * rng.normal(size=x.shape)), tree)
