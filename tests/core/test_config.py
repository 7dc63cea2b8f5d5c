import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.config import override


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 1.5}, "gamma=1.5 must be a finite number at least 0 and at most 1"),
        ({"learning_rate": -1}, "learning_rate=-1 .* at least 0"),
        ({"learning_rate": 1e39}, "learning_rate.* too large"),
        ({"learning_rate": "1e-3"}, "learning_rate='1e-3'"),
        ({"clip_epsilon": 0}, "clip_epsilon=0 .* above 0"),
        ({"num_envs": 2.5}, "num_envs=2.5 must be a whole number"),
        ({"num_envs": True}, "num_envs=True"),
        ({"num_envs": 2**40}, "num_envs.* too large"),
        ({"batch_size": 500}, "batch_size=500 must divide .* 4096. Try batch_size=512"),
        ({"stagger_resets": "no"}, "stagger_resets='no' must be a bool"),
        ({"actor": (64, 64)}, r"actor=\(64, 64\) must be a Network"),
        ({"actor_keys": "state"}, r"such as \('state',\)"),
        ({"gama": 0.9}, "Did you mean gamma"),
        ({"actor.hidden_sizes": [64, 0]}, "hidden_sizes=0"),
        ({"actor.activation": "rleu"}, "Did you mean relu"),
        ({"hidden_sizes": [8]}, "actor.hidden_sizes"),
    ],
)
def test_bad_options_are_named_with_a_valid_choice(options, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        override(jaxrl.PPO(), options)


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.raises(jaxrl.ConfigError, match="Did you mean learning_rate"):
        jaxrl.PPO(learning_rte=1)


def test_equal_values_of_other_types_give_the_same_config():
    given = jaxrl.PPO(num_envs=np.int64(16), gamma=1, actor=jaxrl.MLP(hidden_sizes=[8.0]))
    expected = jaxrl.PPO(num_envs=16, gamma=1.0, actor=jaxrl.MLP(hidden_sizes=(8,)))
    assert repr(given) == repr(expected)


def test_floats_are_leaves_and_sizes_are_structure():
    structure = jax.tree.structure(jaxrl.PPO())
    assert jax.tree.structure(jaxrl.PPO(gamma=0.5)) == structure
    assert jax.tree.structure(jaxrl.PPO(num_epochs=9)) != structure
    doubled = jax.vmap(lambda x: 2 * dataclasses.replace(jaxrl.PPO(), gamma=x).gamma)
    np.testing.assert_array_equal(doubled(jnp.array([0.25, 0.5])), [0.5, 1.0])


def test_options_that_are_valid_only_together_change_at_once():
    changed = override(jaxrl.PPO(), {"num_envs": 3, "batch_size": 48, "critic.activation": "elu"})
    assert changed == jaxrl.PPO(num_envs=3, batch_size=48, critic=jaxrl.MLP(activation="elu"))


@pytest.mark.parametrize("bounds", [((1,), (0,)), ((0, 0), (1,)), ((), ()), ((0,), (np.inf,))])
def test_impossible_boxes_are_refused(bounds):
    with pytest.raises(jaxrl.ConfigError, match="high"):
        jaxrl.Box(low=bounds[0], high=bounds[1])
