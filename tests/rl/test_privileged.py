"""Actors see no privileged entry unless they are told to, and critics see all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import extend
from jaxrl.core import trees
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.runner.compile.privileged import check_policy_is_unprivileged
from tests.control.ppo.test_ppo import SMALL
from tests.extend.ddpg import DDPG
from tests.toys import Aim, DiscreteAim

pytestmark = pytest.mark.usefixtures("unoptimized_programs")
BOTH = ["privileged", "state"]


class Hidden(Aim):
    privileged_keys = ("privileged",)


class DiscreteHidden(DiscreteAim):
    privileged_keys = ("privileged",)


class OwnOnPolicy(extend.OnPolicy):
    name = "own"

    def init(self, key, env):
        observation = extend.blank_observation(env)
        mine, critics = (
            self.normalizer(observation, x) for x in (self.actor_keys, self.critic_keys)
        )
        actor = extend.Actor.create(key, self.actor, mine, observation, env.action_space)
        return {"actor": actor, "critic": critics}

    def learn(self, key, state, rollout):
        return state, {}

    def policy(self, state):
        return state["actor"]


class AllSeeing(jaxrl.PPO):
    def normalizer(self, observation, keys):
        return super().normalizer(observation, None)


def entries(algorithm, env):
    """Those that the policy reads, and those that any network does."""
    algorithm.check(env)
    state = jax.eval_shape(lambda: algorithm.init(jax.random.key(0), env))
    policy = jax.eval_shape(algorithm.policy, state)
    read = sorted(policy.observed(extend.blank_observation(env)))
    names = trees.named_leaves(state)
    return read, [x for x in BOTH if any(f".moments.{x}." in name for name in names)]


@pytest.mark.parametrize(
    ("algorithm", "actor", "anyone"),
    [
        (jaxrl.PPO(), ["state"], BOTH),
        (jaxrl.PPO(actor_keys=("privileged",)), ["privileged"], BOTH),
        (jaxrl.RecurrentPPO(), ["state"], BOTH),
        (jaxrl.GoRL(learner=jaxrl.SAC()), ["state"], BOTH),
        (jaxrl.SHAC(), ["state"], BOTH),
        (DDPG(), ["state"], BOTH),
        (OwnOnPolicy(), ["state"], BOTH),
        (jaxrl.MFPO(), ["state"], ["state"]),
        (jaxrl.MFPO(eval_candidates=1), ["state"], BOTH),
        (jaxrl.MFPO(actor_keys=tuple(BOTH)), BOTH, BOTH),
        (jaxrl.DQN(), ["state"], ["state"]),
        (jaxrl.CVaRDQN(), ["state"], ["state"]),
    ],
)
def test_what_each_network_sees(algorithm, actor, anyone):
    env = DiscreteHidden() if isinstance(algorithm, jaxrl.DQN) else Hidden()
    assert entries(algorithm, env) == (actor, anyone)


def test_a_task_that_declares_nothing_hides_nothing():
    assert entries(jaxrl.PPO(), Aim()) == (BOTH, BOTH)


def test_mfpo_refuses_critics_that_would_show_it_to_the_policy():
    with pytest.raises(jaxrl.ConfigError, match="policy would see privileged"):
        jaxrl.MFPO(critic_keys=tuple(BOTH)).check(Hidden())


def test_a_policy_that_reads_it_unasked_is_refused():
    with pytest.raises(jaxrl.ConfigError, match="needs privileged, which Hidden keeps for critics"):
        jaxrl.train(AllSeeing(**vars(SMALL)), Hidden(), iterations=1, progress=False)


def test_the_default_trains_as_if_the_actors_keys_were_named():
    default, named = (
        jaxrl.train(algorithm, env, iterations=2, progress=False)
        for algorithm, env in ((SMALL, Hidden()), (SMALL.replace(actor_keys=("state",)), Aim()))
    )
    assert default.metrics == named.metrics
    state = jnp.array([100.01, 99.99])
    whole = {"state": state, "privileged": jnp.ones(1)}
    np.testing.assert_array_equal(default.policy()({"state": state}), named.policy()(whole))


def test_observed_keeps_the_nesting():
    one = np.zeros(1)
    observation = {"a": {"b": one, "c": one}, "ab": one, "pair": (one, one), "d.e": one}
    normalizer = ObservationNormalizer.create(observation, ("a.b", "pair.1", "d.e"), True)
    given = {"a": {"b": [1.0], "c": 2}, "ab": 3, "pair": (4, [5.0]), "d.e": [6.0]}
    assert normalizer.observed(given) == {"a": {"b": [1.0]}, "pair": (None, [5.0]), "d.e": [6.0]}


class Wrapper(jaxrl.Environment):
    def __init__(self, inner, **attributes):
        self._inner, self.action_space = inner, inner.action_space
        vars(self).update(episode_length=inner.episode_length, **attributes)

    def reset(self, key):
        return self._inner.reset(key)

    def step(self, key, state, action):
        return self._inner.step(key, state, action)


def test_a_wrapper_that_forgets_what_is_privileged_is_refused():
    with pytest.raises(jaxrl.ConfigError, match="Wrapper would show the actor privileged"):
        jaxrl.train(SMALL, Wrapper(Wrapper(Hidden())), iterations=1, progress=False)

    class Dropping(Wrapper):
        def reset(self, key):
            state, observation = super().reset(key)
            return state, {"state": observation["state"]}

    check_policy_is_unprivileged(SMALL, Dropping(Hidden()), None)
    check_policy_is_unprivileged(SMALL, Wrapper(Wrapper(Hidden(), privileged_keys=())), None)
    check_policy_is_unprivileged(SMALL.replace(actor_keys=("state",)), Wrapper(Hidden()), None)
