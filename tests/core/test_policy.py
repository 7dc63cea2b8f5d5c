import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.rl.actors import Actor
from tests.helpers import assert_trees_equal
from tests.toys import Clock, Constant

BOX = jaxrl.Box(low=(0.0, -4.0), high=(2.0, 4.0))


class Scale(jaxrl.Network):
    def init(self, key, inputs):
        return {0: [jnp.full(inputs.shape, 2, jnp.bfloat16)]}

    def apply(self, params, inputs):
        return params[0][0] * inputs


def make_actor(network):
    observation = jnp.zeros(2)
    normalizer = ObservationNormalizer.create(observation, None, True)
    normalizer = normalizer.update(jnp.array([[0.0, 10], [2, 30]]), jnp.ones(2, bool))
    options = {"initial_std": 0.5, "state_dependent_std": False}
    return Actor.create(jax.random.key(0), network, normalizer, observation, BOX, **options)


def test_an_action_is_the_squashed_output_on_the_standardised_observation():
    actor = make_actor(jaxrl.MLP(hidden_sizes=()))
    actor.params["output"]["kernel"] = jnp.eye(2)
    expected = [1 + np.tanh(0.5), 4 * np.tanh(-1)]
    np.testing.assert_allclose(actor([1.5, 10]), expected, rtol=1e-6)
    np.testing.assert_allclose(actor(np.tile([1.5, 10], (3, 4, 1)))[2, 3], expected, rtol=1e-6)
    sampled = actor(np.tile([1.5, 10], (4000, 1)), jax.random.key(0))
    before_squashing = np.arctanh((sampled - np.array([1, 0])) / np.array([1, 4]))
    np.testing.assert_allclose(before_squashing.mean(0), [0.5, -1], atol=0.03)
    np.testing.assert_allclose(before_squashing.std(0), 0.5, atol=0.03)


@pytest.mark.parametrize("network", [jaxrl.MLP(activation="elu"), Scale()])
def test_a_saved_policy_comes_back_whole(network, tmp_path):
    actor = make_actor(network)
    actor.save(tmp_path / "new" / "policy")
    loaded = jaxrl.load_policy(tmp_path / "new" / "policy")
    assert_trees_equal(loaded, actor)
    np.testing.assert_array_equal(loaded([1, 2]), actor([1, 2]))


@pytest.mark.parametrize(
    "observation", [np.zeros(1), np.zeros((2, 3)), {"state": np.zeros(2)}, 1.0]
)
def test_an_observation_of_another_shape_is_refused(observation):
    with pytest.raises(jaxrl.ConfigError, match=r"shape \(2,\)"):
        make_actor(jaxrl.MLP())(observation)


def test_a_policy_is_not_scored_on_another_task():
    with pytest.raises(jaxrl.ConfigError, match="not trained for actions"):
        jaxrl.evaluate(make_actor(jaxrl.MLP()), Clock())


def test_a_policy_with_memory_cannot_be_called_without_it():
    with pytest.raises(jaxrl.ConfigError, match="memory"):
        Constant(action=jnp.zeros(1))(np.zeros(2))


def _with_header(header):
    return lambda path: np.savez(path, header=np.array(json.dumps(header)))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "is a directory"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: np.savez(path, header=np.array([{}], object)), "damaged"),
        (_with_header({"format_version": 99}), "Upgrade jaxrl"),
        (_with_header({"format_version": 1, "root": 3}), "holds no policy"),
        (
            _with_header({"format_version": 1, "root": {"record": "Absent", "fields": {}}}),
            "needs the class Absent",
        ),
    ],
)
def test_other_files_are_refused(write, message, tmp_path):
    write(tmp_path / "policy.npz")
    with pytest.raises(jaxrl.StorageError, match=message):
        jaxrl.load_policy(tmp_path / "policy.npz")


def test_a_truncated_policy_is_refused_wherever_it_is_cut(tmp_path):
    path = tmp_path / "policy.npz"
    make_actor(jaxrl.MLP()).save(path)
    content = path.read_bytes()
    for size in np.random.default_rng(0).integers(len(content), size=20):
        path.write_bytes(content[:size])
        with pytest.raises(jaxrl.StorageError, match="damaged"):
            jaxrl.load_policy(path)
